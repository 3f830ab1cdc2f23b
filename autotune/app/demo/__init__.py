"""`autotune demo`: a whole search on a trained model."""
