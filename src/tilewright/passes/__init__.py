"""Graph passes. `tilewright.pipeline` lists them in order."""
