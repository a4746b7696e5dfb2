"""Datasets: the labels, splits, schema and stored features that are derived from the raw columns of an input."""
