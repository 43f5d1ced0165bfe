"""What the compiler did to a model, and whether it is right."""
