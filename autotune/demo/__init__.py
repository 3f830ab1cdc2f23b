"""The demo's model and photos."""
