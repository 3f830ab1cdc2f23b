"""Optuna samplers and their mathematics. Nothing here knows about Hailo."""
