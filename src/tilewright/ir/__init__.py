"""The graph IR: a typed SSA graph of a few tensor primitives, with symbolic sizes."""
