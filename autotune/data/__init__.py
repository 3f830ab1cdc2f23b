"""The user's samples and labels, and the metrics on them."""
