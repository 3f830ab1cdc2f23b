"""Accuracy against labels, and its estimate without them."""
