"""From one recipe to its HEFs and its score."""
