"""Reranks the shortlist of sparse heads, with class means, label frequencies and label names."""
