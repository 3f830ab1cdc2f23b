"""Hailo's Dataflow Compiler."""
