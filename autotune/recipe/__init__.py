"""What defines a build: the recipe, its knobs, and the model script that it gives."""
