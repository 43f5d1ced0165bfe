"""Operators that pick elements by their values. Most give a size that is bound during the run."""

from tilewright.frontends.common.selection import position_of, true_positions, true_ranks
from tilewright.frontends.common.shapes import natural_sizes
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import BOOL, FLOATS, I64
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import product


def _flat(b: Builder, x: Node) -> Node:
    return b.reshape(x, [x.type.count])


@operator("NonZero")
def non_zero(b: Builder, node: OnnxNode) -> Node:
    x = node[0]
    offsets = b.unsqueeze(true_positions(b, _flat(b, b.cast(x, BOOL))), [0])
    rows = []
    for axis, size in enumerate(x.shape):
        row = b.div(offsets, product(x.shape[axis + 1 :]))
        rows.append(b.apply(fn.REM, row, size) if axis else row)
    return b.concat(rows, 0) if rows else b.slice(offsets, 0, 0, 0)


@operator("Compress")
def compress(b: Builder, node: OnnxNode) -> Node:
    x, axis = (node[0], node.axis()) if "axis" in node.attributes else (_flat(b, node[0]), 0)
    expect(node[1].rank == 1, f"the condition is {node[1].type}, not a vector")
    return b.take(x, true_positions(b, b.cast(node[1], BOOL)), axis)


@operator("TopK")
def top_k(b: Builder, node: OnnxNode) -> list[Node]:
    x, axis, largest = node[0], node.axis(-1), node.flag("largest", True)
    (k,) = natural_sizes(b, [node.integer("k")] if node.opset < 10 else node.sizes(1))
    b.require_at_most(k, x.shape[axis], "k is <0>, and the axis has only <1> elements")
    if k == 1 and largest:
        indices = b.unsqueeze(position_of(b, Combiner.MAXIMUM, x, axis), [axis])
    else:
        indices = b.emit(ops.ArgSort(axis, largest, k), x)
    return [b.gather(x, b.indices_along(indices, axis)), indices]


def _differ(b: Builder, x: Node, y: Node) -> Node:
    """All NaNs count as one value."""
    same = b.apply(fn.EQ, x, y)
    if x.dtype in FLOATS:
        same = b.apply(fn.OR, same, b.apply(fn.AND, b.apply(fn.IS_NAN, x), b.apply(fn.IS_NAN, y)))
    return b.apply(fn.NOT, same)


def _sort_keys(b: Builder, x: Node, axis: int) -> Node:
    """A vector that sorts as the slices along `axis` do: how many come before each."""
    count, width = x.shape[axis], product(x.shape[:axis] + x.shape[axis + 1 :])
    if width == 1:
        return _flat(b, x)
    rows = b.reshape(b.move_axis(b.cast(x, I64) if x.dtype == BOOL else x, axis, 0), (count, width))
    other, own = b.broadcast_together(b.unsqueeze(rows, [0]), b.unsqueeze(rows, [1]))
    less = b.apply(fn.LT, other, own)
    if x.dtype in FLOATS:
        less = b.apply(fn.OR, less, b.apply(fn.IS_NAN, own))
    # The first place where two rows differ decides. Its lowest bit says which way.
    verdicts = b.add(b.mul(b.iota(own.shape, 2), 2), b.cast(less, I64))
    first = b.reduce(Combiner.MINIMUM, b.select(_differ(b, other, own), verdicts, 2 * width), [2])
    return b.sum(b.apply(fn.AND, first, 1), [1])


@operator("Unique")
def unique(b: Builder, node: OnnxNode) -> list[Node]:
    x, axis = (node[0], node.axis()) if "axis" in node.attributes else (_flat(b, node[0]), 0)
    keys, size = _sort_keys(b, x, axis), x.shape[axis]
    order = b.emit(ops.ArgSort(0, False), keys)
    ordered, position = b.take(keys, order, 0), b.iota([size], 0)
    previous = b.take(ordered, b.sub(position, 1), 0)
    is_start = b.apply(fn.OR, b.apply(fn.EQ, position, 0), _differ(b, ordered, previous))
    starts = true_positions(b, is_start)
    firsts = b.take(order, starts, 0)
    counts = b.sub(b.slice(b.pad(starts, [0], [1], size), 0, 1, starts.shape[0]), starts)
    inverse = b.scatter(position, [order], true_ranks(b, is_start))
    if not node.flag("sorted", True):
        arrival = b.emit(ops.ArgSort(0, False), firsts)
        firsts, counts = b.take(firsts, arrival, 0), b.take(counts, arrival, 0)
        inverse = b.take(b.emit(ops.ArgSort(0, False), arrival), inverse, 0)
    return [b.take(x, firsts, axis), firsts, inverse, counts]
