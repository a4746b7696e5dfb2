"""The declaration, parsing and validation of settings."""
