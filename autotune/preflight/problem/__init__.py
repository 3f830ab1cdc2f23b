"""What the model takes and gives, and how its accuracy is scored."""
