"""Ops that stand for a whole algorithm, and have a kernel of their own."""
