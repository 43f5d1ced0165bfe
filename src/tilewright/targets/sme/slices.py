"""A slice is one row or column of a tile, and is one vector long."""

from tilewright.vector import ir
from tilewright.vector.ir import Type

GRANULE = 16
"""The bytes of the shortest vector."""

LONGEST_VECTOR = 256

_SIZE_LETTERS = {1: "b", 2: "h", 4: "w", 8: "d", 16: "q"}


def slice_instruction(verb: str, tile: Type, vertical: bool = False) -> ir.OnTile:
    letter, direction = _SIZE_LETTERS[tile.dtype.itemsize], "vert" if vertical else "horiz"
    return ir.OnTile(f"llvm.aarch64.sme.{verb}{letter}.{direction}")
