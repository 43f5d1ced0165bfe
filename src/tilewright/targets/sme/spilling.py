"""Tiles for which ZA has no room live on the stack, and borrow tile 0 for each instruction."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.ir.dtypes import BOOL, I32
from tilewright.targets.sme.slices import GRANULE, LONGEST_VECTOR, slice_instruction
from tilewright.vector.builder import Builder
from tilewright.vector.ir import Type, Value


def most_bytes(piece: Type) -> int:
    """Of one tile, at the longest vector length."""
    return LONGEST_VECTOR**2 // piece.dtype.itemsize


@contextmanager
def borrowed(b: Builder, piece: Type, home: Value, refuge: Value) -> Iterator[None]:
    """Meanwhile tile 0 holds what is at `home`, and its own contents wait at `refuge`."""
    _exchange(b, piece, to=refuge, out_of=home)
    yield
    _exchange(b, piece, to=home, out_of=refuge)


def _exchange(b: Builder, piece: Type, to: Value, out_of: Value) -> None:
    side = piece.shape[0]
    every, tile = b.constant(True, Type(BOOL, (side,), scalable=True)), b.constant(0, Type(I32))
    with b.loop(0, b.scaled(side)) as i:
        for verb, base in (("st1", to), ("ld1", out_of)):
            address = b.offset(base, i * b.scaled(GRANULE))
            b.perform(slice_instruction(verb, piece), [every, address, tile, b.convert(i, I32)])
