"""The label formats."""
