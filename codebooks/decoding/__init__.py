"""Decoders, which turn margins into ranked classes with calibrated probabilities."""
