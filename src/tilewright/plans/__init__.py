"""Products with all that a pass decides about how a target runs them."""
