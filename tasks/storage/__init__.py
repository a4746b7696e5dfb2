"""Atomic file storage on a local file system or on S3."""
