"""Kernels for what is neither a loop nest nor a product."""
