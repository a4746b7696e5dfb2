"""Trained models: their files, prediction, and export to ONNX."""
