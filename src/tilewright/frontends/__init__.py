"""Readers that turn a model into the graph IR."""
