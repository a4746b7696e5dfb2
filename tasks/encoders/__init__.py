"""Frozen image and text backbones behind one `Encoder` interface, and the cache of their features."""
