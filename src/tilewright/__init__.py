"""Tilewright compiles neural networks to native CPU code."""

from tilewright.errors import Error, InputError, UnsupportedError

__all__ = ["Error", "InputError", "UnsupportedError"]
