"""oneDNN's op kinds as decompositions, a family to a file."""

from tilewright.frontends.onednn.kinds import elementwise, layers, quantization, shapes, windows

__all__ = ["elementwise", "layers", "quantization", "shapes", "windows"]
