"""Training and held-out subsets of a dataset, and the binary targets that heads learn on them."""
