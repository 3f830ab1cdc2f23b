"""The steps of a build, and the cache that keeps their results."""
