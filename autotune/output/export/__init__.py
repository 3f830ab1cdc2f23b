"""The folder that `autotune export` writes."""
