"""Accuracy in the metric of each task: measured with labels, and estimated without them."""
