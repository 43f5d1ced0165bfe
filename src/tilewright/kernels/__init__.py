"""Kernels, each written once against the vector IR. `plans.kernels` lists them."""
