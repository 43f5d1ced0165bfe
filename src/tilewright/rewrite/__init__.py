"""The pattern library, and the driver that applies rules to a graph."""
