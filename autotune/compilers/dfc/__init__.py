"""Hailo's Dataflow Compiler (DFC)."""
