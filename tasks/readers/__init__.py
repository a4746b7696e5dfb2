"""Format readers: each yields raw columns and its format's metadata, and knows nothing of labels, splits or caches."""
