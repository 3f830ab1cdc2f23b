"""The cached steps of a build."""
