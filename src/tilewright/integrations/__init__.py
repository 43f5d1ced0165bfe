"""Adapters that let other libraries run their models on Tilewright."""
