"""What the user reads and takes away."""
