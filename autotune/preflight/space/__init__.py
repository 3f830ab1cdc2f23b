"""The variants that a search may try."""
