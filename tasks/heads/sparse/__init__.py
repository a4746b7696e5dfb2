"""The `svm`, `arow` and `perceptron` heads: linear classifiers on sparse features, in Numba and without torch."""
