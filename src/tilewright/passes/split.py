"""Splits a reduction of few, long rows into two stages, so that threads can share a row.

Summing partial sums also loses less to rounding. The split depends on sizes alone, and so results
do not depend on the number of threads. It runs after the last `simplify`, which would undo it.
"""

from typing import TypeAlias

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import FLOATS, working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Graph, Node
from tilewright.ir.sizes import ceil_div, estimate, known_le, product
from tilewright.passes.context import Context

Axes: TypeAlias = tuple[int, ...]

FEW_ROWS = 8
LONG_ROW = 1 << 14
"""With few rows, one that may be longer than this is split."""

VERY_LONG_ROW = 1 << 17
"""One that is typically longer than this is split however many there are, for its accuracy."""

SHORTEST_PART = 256
PART = 2048


def split_reductions(graph: Graph, context: Context) -> None:
    first_stages = []
    for node in graph.nodes():
        if isinstance(node.op, ops.Reduce) and _is_worth_splitting(node, node.op.axes):
            b, combiner = Builder(graph, node.sources), node.op.combiner
            x = b.cast(node.operands[0], working_type(node.dtype))
            parts, within, across = _in_parts(b, x, node.op.axes, combiner)
            first = b.reduce(combiner, parts, within)
            graph.replace(node, b.cast(b.reduce(combiner, first, across), node.dtype))
            first_stages.append(first)
    for node in first_stages:
        _pair_extremes(graph, node)
    graph.sweep()


def _is_worth_splitting(node: Node, axes: Axes) -> bool:
    length = product(node.operands[0].shape[axis] for axis in axes)
    if known_le(node.type.count, FEW_ROWS):
        return not known_le(length, LONG_ROW)
    return estimate(length) > VERY_LONG_ROW


def _in_parts(b: Builder, x: Node, axes: Axes, combiner: Combiner) -> tuple[Node, Axes, Axes]:
    """A view of `x`, its axes within a part, and those that remain to be reduced after them."""

    def length(chosen: Axes) -> int:
        return estimate(product(x.shape[axis] for axis in chosen))

    cut = len(axes) - 1
    while cut and length(axes[cut:]) < SHORTEST_PART:
        cut -= 1
    outer, inner = axes[:cut], axes[cut:]
    if length(outer) > 1 and length(inner) <= LONG_ROW:
        return x, inner, outer
    # The axes as they are give no parts of a good size, so one is cut in two.
    axis, step = inner[0], max(PART // max(length(inner[1:]), 1), 1)
    count = ceil_div(x.shape[axis], step)
    shape = (*x.shape[:axis], count, step, *x.shape[axis + 1 :])
    after = tuple(count * step - size if i == axis else 0 for i, size in enumerate(x.shape))
    if set(after) != {0}:
        x = b.emit(
            ops.Pad((0,) * x.rank, after), x, b.constant(combiner.identity(x.dtype), x.dtype)
        )
    return b.emit(ops.Reshape(shape), x), tuple(i + 1 for i in inner), (*outer, axis)


def _pair_extremes(graph: Graph, low: Node) -> None:
    """`min(x), max(x)` → `max([-x, x])`, which reads each part again while it is in the cache."""
    match low.op:
        case ops.Reduce(Combiner.MINIMUM, axes) if low.dtype in FLOATS and low in graph:
            b, (x,), axis = Builder(graph, low.sources), low.operands, axes[0]
            for high in [user for user in x.users if user.op == ops.Reduce(Combiner.MAXIMUM, axes)]:
                shape = (*x.shape[:axis], 2, *x.shape[axis:])
                signs = b.broadcast(b.constant([-1, 1], x.dtype), shape, [axis])
                signed = b.mul(b.unsqueeze(x, [axis]), signs)
                both = b.reduce(Combiner.MAXIMUM, signed, [i + 1 for i in axes])
                graph.replace(low, b.apply(fn.NEG, b.index(both, axis, 0)))
                graph.replace(high, b.index(both, axis, 1))
