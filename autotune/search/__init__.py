"""Choosing variants, running their builds and measurements, and keeping the results."""
