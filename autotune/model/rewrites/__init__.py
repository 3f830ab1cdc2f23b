"""Rewrites that turn nodes that the DFC refuses into equal ones that it accepts."""
