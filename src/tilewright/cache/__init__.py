"""The compile cache: `store` keeps files by a hash, and `models` keeps whole models there."""
