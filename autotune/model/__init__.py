"""Reading, cutting, resizing and quantizing a model."""
