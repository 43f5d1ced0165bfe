"""The vector IR: loops over scalars, vectors and tiles, which kernels are written in."""
