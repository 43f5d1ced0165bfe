"""Measures models, their peers and the machine."""
