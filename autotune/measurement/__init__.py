"""Measuring a study's HEFs on a device."""
