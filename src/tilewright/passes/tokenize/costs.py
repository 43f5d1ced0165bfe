"""Whether the gathers behind a node are faster in a loop nest of their own.

Fusion saves a store and a load, but a nest runs its vectors along an axis of its own choice. That
matters little to arithmetic, and much to a gather: it pays for every lane, used or not, unless the
lanes read neighbours.
"""

from collections.abc import Iterator

from tilewright.ir import ops
from tilewright.ir.access import operand_indices, through_views, variables
from tilewright.ir.dtypes import F32
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, coordinates
from tilewright.ir.sizes import Size, Symbol, estimate, product
from tilewright.passes.tokenize.partition import MOST_MEMBERS, Partition
from tilewright.targets import Target

GATHERED_LANE = 3
LOADED_VECTOR = 8
"""In cycles, with the checks of the indices."""

STORED_ELEMENT = 1
"""The cycles to write an element to memory and read it back."""


def last_variable(index: Index) -> Size:
    """The coordinate of the last long axis, along which a nest's vectors run."""
    return next((x for x in reversed(index) if x != 0), 0)


def gathers_faster_apart(
    partition: Partition, target: Target, node: Node, index: Index, lane: Size
) -> bool:
    """Than in a nest that needs `node` at `index`, and whose vectors run along `lane`."""
    if node not in partition.after_gathers:
        return False
    own = coordinates("i", node.shape)
    apart = _cycles(partition, target, node, own, last_variable(own))
    return apart + STORED_ELEMENT < _cycles(partition, target, node, index, lane)


def _cycles(partition: Partition, target: Target, node: Node, index: Index, lane: Size) -> float:
    """For each element of `node`. A short part of a concat fills only some of the lanes."""
    extent = estimate(lane.limit) if isinstance(lane, Symbol) and lane.limit is not None else 1
    width = min(1 << max(extent - 1, 0).bit_length(), target.lanes(F32))
    along = (size for size, x in zip(node.shape, index, strict=True) if lane in variables((x,)))
    used = max(min(estimate(product(along)), width), 1)
    prices = (
        LOADED_VECTOR if _reads_neighbours(gather, at, lane) else GATHERED_LANE * width
        for gather, at in _gathers_behind(partition, node, index)
    )
    return sum(prices) / used


def _reads_neighbours(gather: Node, index: Index, lane: Size) -> bool:
    *others, (last, at) = (through_views(x, index) for x in gather.operands[1:])
    if any(lane in variables(x) for _, x in others):
        return False
    return isinstance(last.op, ops.Iota) or lane not in variables(at)


def _gathers_behind(partition: Partition, node: Node, index: Index) -> Iterator[tuple[Node, Index]]:
    """Those that would follow `node` into its nest, by way of pointwise ops and views."""
    pending, seen = [(node, index)], {node}
    while pending and len(seen) <= MOST_MEMBERS:
        node, index = pending.pop()
        if isinstance(node.op, ops.Gather):
            yield node, index
        elif isinstance(node.op, ops.Pointwise | ops.View):
            for x, at in operand_indices(node, index):
                follows = partition.is_unassigned(x) and x.type.count == node.type.count
                if follows and at is not None and x not in seen:
                    seen.add(x)
                    pending.append((x, at))
