"""The DFC, and the preview that needs none."""
