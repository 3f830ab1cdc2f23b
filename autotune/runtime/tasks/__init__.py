"""How each kind of model's outputs are decoded and compared."""
