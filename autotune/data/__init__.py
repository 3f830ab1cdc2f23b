"""Calibration and held-out samples."""
