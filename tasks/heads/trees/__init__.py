"""The `trees` head: gradient-boosted trees that LightGBM trains and Numba evaluates."""
