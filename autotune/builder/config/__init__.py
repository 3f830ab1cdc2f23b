"""The search file, the recipe file and the flags."""
