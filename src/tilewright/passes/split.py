"""Splits a reduction of few, long rows into two stages, so that threads can share a row.

Summing partial sums also loses less to rounding. The split depends on sizes alone, and so results
do not depend on the number of threads. It runs after the last `simplify`, which would undo it.
"""

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Graph, Node
from tilewright.ir.sizes import ceil_div, estimate, known_le, product
from tilewright.passes.context import Context

FEW_ROWS = 8
LONG_ROW = 1 << 14
"""With few rows, one that may be longer than this is split."""

VERY_LONG_ROW = 1 << 17
"""One that is typically longer than this is split however many there are, for its accuracy."""

SHORTEST_PART = 256
PART = 2048


def split_reductions(graph: Graph, context: Context) -> None:
    families: dict[tuple[Node, tuple[int, ...]], list[tuple[Node, Combiner]]] = {}
    for node in reversed(graph.nodes()):
        if isinstance(node.op, ops.Reduce) and _is_worth_splitting(node, node.op.axes):
            family = families.setdefault((node.operands[0], node.op.axes), [])
            family.append((node, node.op.combiner))
    for (_, axes), family in families.items():
        first = family[0][0]
        b = Builder(graph, first.sources)
        x = b.cast(first.operands[0], working_type(first.dtype))
        partials = [_first_stage(b, x, axes, combiner) for _, combiner in family]
        shared = _in_one_pass(b, [partial for partial, _ in partials])
        for (node, combiner), partial, (_, rest) in zip(family, shared, partials, strict=True):
            graph.replace(node, b.cast(b.reduce(combiner, partial, rest), node.dtype))
    graph.sweep()


def _is_worth_splitting(node: Node, axes: tuple[int, ...]) -> bool:
    length = product(node.operands[0].shape[axis] for axis in axes)
    if known_le(node.type.count, FEW_ROWS):
        return not known_le(length, LONG_ROW)
    return estimate(length) > VERY_LONG_ROW


def _first_stage(
    b: Builder, x: Node, axes: tuple[int, ...], combiner: Combiner
) -> tuple[Node, tuple[int, ...]]:
    """Partial results, and their axes that are still to be reduced."""
    cut = len(axes) - 1
    while cut and estimate(product(x.shape[axis] for axis in axes[cut:])) < SHORTEST_PART:
        cut -= 1
    outer, (axis, *inner) = axes[:cut], axes[cut:]
    rest = product(x.shape[i] for i in inner)
    if not known_le(product(x.shape[i] for i in outer), 1) and (
        estimate(x.shape[axis] * rest) <= LONG_ROW
    ):
        return b.reduce(combiner, x, axes[cut:]), outer
    # No axes between the parts are to be had, so one is cut in two.
    step = max(PART // max(estimate(rest), 1), 1)
    parts, none = ceil_div(x.shape[axis], step), [0] * x.rank
    after = [*none[:axis], parts * step - x.shape[axis], *none[axis + 1 :]]
    padded = x
    if set(after) != {0}:
        fill = b.constant(combiner.identity(x.dtype), x.dtype)
        padded = b.emit(ops.Pad(tuple(none), tuple(after)), x, fill)
    pieces = b.emit(ops.Reshape((*x.shape[:axis], parts, step, *x.shape[axis + 1 :])), padded)
    return b.reduce(combiner, pieces, [i + 1 for i in axes[cut:]]), (*outer, axis)


def _in_one_pass(b: Builder, partials: list[Node]) -> list[Node]:
    """The same tensors by way of one that holds them all, which makes one kernel compute them."""
    if len(partials) == 1:
        return partials
    shape = (*partials[0].shape, len(partials))
    stacked, *others = (b.broadcast(x, shape, range(x.rank)) for x in partials)
    for position, other in enumerate(others, 1):
        stacked = b.select(b.apply(fn.EQ, b.iota(shape, -1), position), other, stacked)
    return [b.index(stacked, -1, position) for position in range(len(partials))]
