"""The `ridge` and `kernel` heads, which solve least squares once for all columns."""
