"""Places tiles in SME's ZA array.

Tiles of different element sizes are views of the same array, so they conflict wherever they cover
the same 128-bit tile. If ZA is full, the last to end is spilled.
"""

from contextlib import ExitStack

from tilewright.ir.dtypes import I8, I32
from tilewright.targets.sme.spilling import borrowed, most_bytes
from tilewright.vector import ir
from tilewright.vector.allocation import Allocator, Family
from tilewright.vector.ir import Instruction, Type, Value

_SMALLEST_TILES = 16


def covered(tile: Type, number: int) -> frozenset[int]:
    """The 128-bit tiles that a tile overlaps. A type has as many tiles as an element has bytes."""
    return frozenset(range(number, _SMALLEST_TILES, tile.dtype.itemsize))


class ZaAllocator(Allocator):
    unit, number_type = "SME", Type(I32)
    refuge: Value | None = None

    def place(self, family: Family, live: list[Family]) -> None:
        taken = frozenset().union(*(covered(other.type, other.number) for other in live))
        type = family.type
        free = [n for n in range(type.dtype.itemsize) if taken.isdisjoint(covered(type, n))]
        live.append(family)
        if free:
            family.number = free[0]
            return
        alike = (x for x in live if x.type.dtype.itemsize == type.dtype.itemsize)
        spilled = max(alike, key=lambda x: x.end)
        family.number, spilled.number = spilled.number, 0
        live.remove(spilled)
        spilled.home = self.b.reserve(most_bytes(type))
        self.refuge = self.refuge or self.b.reserve(most_bytes(Type(I8)))

    def zero(self, family: Family) -> None:
        # Of the eight 64-bit tiles.
        mask = sum(1 << n for n in covered(family.type, family.number) if n < 8)
        self.b.perform(ir.OnTile("llvm.aarch64.sme.zero"), [self.b.constant(mask, Type(I32))])

    def on_tile(self, instruction: Instruction, family: Family) -> None:
        with ExitStack() as stack:
            if family.home and self.refuge:
                stack.enter_context(borrowed(self.b, family.type, family.home, self.refuge))
            super().on_tile(instruction, family)
