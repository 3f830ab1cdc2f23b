"""What one build is made from, and the model script that follows from it."""
