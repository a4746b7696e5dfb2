"""The settings, batch loading and training loop shared by all heads that train by gradient descent."""
