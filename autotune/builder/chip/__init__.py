"""Checking a build on the chip."""
