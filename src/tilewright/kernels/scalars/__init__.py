"""Code for one element: conversions, pointwise functions and their approximations."""
