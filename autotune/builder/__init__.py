"""Building one recipe, with no study."""
