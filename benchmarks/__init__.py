"""Scripts that fetch real models and time them."""
