"""Decompositions that several front ends share, a family to a file.

They take a builder, nodes and plain values, and know no file format. A front end reads its own
attributes and calls these. It never imports another front end.
"""
