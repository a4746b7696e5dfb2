"""Transforms that are fitted on the training rows and stored in the model, with a module for each column type."""
