"""Mixtures of experts. Rows are sorted by expert, and a loop visits only the experts in use."""

from collections.abc import Callable
from typing import TypeAlias

from tilewright.frontends.common.selection import true_positions, true_ranks
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node
from tilewright.ir.regions import Region, Trip, loop
from tilewright.ir.sizes import Size, Symbol, ceil_div, maximum, minimum

Expert: TypeAlias = Callable[[Region, Size, Size, Size], Node]
"""`(b, expert, start, count)` gives an expert's results for `count` of the rows, from `start`."""


def by_expert(
    b: Builder, owners: Node, experts: Size, width: Size, apply: Expert
) -> tuple[Node, Node]:
    """A matrix of results, and the place in it of each row's. `owners` is each row's expert.

    A trip serves one tile of an expert's rows. Tiles stack, as they are padded to one size.
    """
    (rows,) = owners.shape
    tile, position = maximum(ceil_div(2 * rows, experts), 1), b.iota([rows], 0)
    is_new = b.apply(fn.NOT, b.apply(fn.EQ, owners, b.take(owners, b.sub(position, 1), 0)))
    first = b.emit(ops.Scan(Combiner.MAXIMUM, 0), b.select(is_new, position, 0))
    row = b.apply(fn.REM, b.sub(position, first), tile)
    opens_tile = b.apply(fn.EQ, row, 0)
    limits = b.pad(true_positions(b, opens_tile), [0], [1], rows)

    def serve(b: Region, number: Symbol, _: list[Node]) -> Trip:
        start, end = b.read_sizes(b.slice(b.capture(limits), 0, number, 2), signed=False)
        count = minimum(maximum(end - start, 1), tile)  # So for one token it is known to be 1.
        (expert,) = b.read_sizes(b.slice(b.capture(owners), 0, start, 1), signed=False)
        y = apply(b, expert, start, count)
        return Trip([], [b.conform(b.pad(y, (0, 0), (tile - count, 0)), (tile, width))])

    (tiles,) = loop(b, limits.shape[0] - 1, [], serve)
    slots = b.add(b.mul(true_ranks(b, opens_tile), tile), row)
    return b.reshape(tiles, (tiles.shape[0] * tile, width)), slots
