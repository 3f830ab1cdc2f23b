"""Everything that is checked and decided before a search starts."""
