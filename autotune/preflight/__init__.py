"""The checks behind `check` and `run`, and the spec that they produce."""
