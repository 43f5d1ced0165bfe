"""Puts the channels of a sampled image last.

With channels first, each lane of a vector reads another pixel, which takes a gather instruction.
With channels last, a pixel is one plain load, and its position is checked once.
"""

from tilewright.ir import ops
from tilewright.ir.access import through_views, variables
from tilewright.ir.axes import permute, places
from tilewright.ir.builder import Builder
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import coordinates
from tilewright.ir.sizes import estimate, known_le
from tilewright.passes.context import Context
from tilewright.passes.transposes.orders import operand_order
from tilewright.rewrite.driver import RuleSet, apply_rules

FEWEST_CHANNELS = 8

SPARSEST = 4
"""An image with more pixels than this for each sample does not repay its transpose."""

rules = RuleSet()


def gather_pixels(graph: Graph, context: Context) -> bool:
    return apply_rules(graph, rules) > 0


def channel_axes(gather: Node) -> tuple[int, int] | None:
    """If it picks pixels by two or more indices: the axis that it takes whole, and the result's."""
    data, *indices = gather.operands
    at = coordinates("i", gather.shape)
    roots = [through_views(x, at) for x in indices]
    picks = [index for root, index in roots if not isinstance(root.op, ops.Iota)]
    if sum(bool(variables(index)) for index in picks) < 2:
        return None
    for axis, (root, index) in reversed(list(enumerate(roots))):
        others = (variables(x) for i, (_, x) in enumerate(roots) if i != axis)
        is_whole = root.op == ops.Iota(data.shape[axis]) and index[0] in at
        is_long = known_le(FEWEST_CHANNELS, data.shape[axis])
        if is_whole and is_long and not any(index[0] in x for x in others):
            return axis, at.index(index[0])
    return None


def _with_axis_last(b: Builder, x: Node, axis: int) -> Node:
    """A broadcast stays one. The builder would fold a small iota's into a table."""
    if not isinstance(x.op, ops.Broadcast):
        return b.move_axis(x, axis, -1)
    order = (*range(axis), *range(axis + 1, x.rank), axis)
    source = b.transpose(x.operands[0], operand_order(x, order))
    return b.broadcast(source, permute(x.shape, order), sorted(places(x.op.axes, order)))


@rules.add
def gather_whole_pixels(b: Builder, node: Node, op: ops.Gather) -> Node | None:
    """`x[n, :, i, j]` → `transpose(transpose(x)[n, i, j, :])`"""
    data, *indices = node.operands
    axes = channel_axes(node)
    if axes is None or estimate(data.type.count) > SPARSEST * estimate(node.type.count):
        return None
    channel, place = axes
    if set(data.shape[channel + 1 :]) <= {1}:
        return None
    indices.append(indices.pop(channel))
    moved = (_with_axis_last(b, x, place) for x in indices)
    return b.move_axis(b.emit(op, b.move_axis(data, channel, -1), *moved), -1, place)
