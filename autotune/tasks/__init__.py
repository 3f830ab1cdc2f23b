"""What a model's outputs mean, and how they are scored. This package needs only numpy."""
