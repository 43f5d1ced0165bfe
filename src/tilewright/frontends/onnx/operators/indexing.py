"""Gathers and scatters."""

from collections.abc import Sequence

from tilewright.frontends.common.shapes import natural_sizes
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder, normal_axis
from tilewright.ir.dtypes import F64, FLOATS, I64, U64
from tilewright.ir.folding import scalar_of
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import Shape

_COMBINERS = {
    "none": None,
    "add": Combiner.SUM,
    "mul": Combiner.PRODUCT,
    "max": Combiner.MAXIMUM,
    "min": Combiner.MINIMUM,
    "mean": Combiner.SUM,
}


def _scatter(b: Builder, node: OnnxNode, indices: Sequence[Node], shape: Shape) -> Node:
    x, updates, reduction = node[0], b.conform(node[2], shape), node.choice("reduction", _COMBINERS)
    if reduction != "mean":
        return b.scatter(x, indices, updates, _COMBINERS[reduction])
    wide = F64 if x.dtype in FLOATS else U64 if x.dtype == U64 else I64
    total = b.scatter(b.cast(x, wide), indices, b.cast(updates, wide), Combiner.SUM)
    count = b.scatter(b.full(x.shape, 1, wide), indices, b.full(shape, 1, wide), Combiner.SUM)
    if wide == I64:  # The mean rounds down.
        total = b.select(b.apply(fn.LT, total, 0), b.sub(total, b.sub(count, 1)), total)
    return b.cast(b.div(total, count), x.dtype)


@operator("Gather")
def gather(b: Builder, node: OnnxNode) -> Node:
    x, indices, axis = node[0], node[1], node.axis(0)
    position, size = scalar_of(indices), x.shape[axis]
    if indices.rank or not isinstance(position, int):
        return b.take(x, indices, axis)
    needed = position + 1 if position >= 0 else -position
    b.require_at_most(needed, size, f"index {position} is out of range for size <1>")
    return b.index(x, axis, position if position >= 0 else size + position)


@operator("GatherElements")
def gather_elements(b: Builder, node: OnnxNode) -> Node:
    return b.gather(node[0], b.indices_along(node[1], node.axis(0)))


@operator("ScatterElements", "Scatter")
def scatter_elements(b: Builder, node: OnnxNode) -> Node:
    return _scatter(b, node, b.indices_along(node[1], node.axis(0)), node[1].shape)


def _tuple_indices(b: Builder, x: Node, tuples: Node, batch: int) -> tuple[Shape, list[Node]]:
    """The shape that the index tuples along the last axis select, and an index for each axis."""
    depth, outer = tuples.shape[-1], tuples.rank - 1
    fits = isinstance(depth, int) and batch + depth <= x.rank and 0 <= batch <= outer
    expect(fits, f"{x.type} cannot be indexed by the tuples of {tuples.type}")
    assert isinstance(depth, int)
    shape = (*tuples.shape[:-1], *x.shape[batch + depth :])
    chosen = [b.broadcast(b.index(tuples, -1, i), shape, range(outer)) for i in range(depth)]
    leading = [b.iota(shape, axis) for axis in range(batch)]
    return shape, [*leading, *chosen, *(b.iota(shape, axis) for axis in range(outer, len(shape)))]


@operator("GatherND")
def gather_nd(b: Builder, node: OnnxNode) -> Node:
    return b.gather(node[0], _tuple_indices(b, node[0], node[1], node.integer("batch_dims", 0))[1])


@operator("ScatterND")
def scatter_nd(b: Builder, node: OnnxNode) -> Node:
    shape, indices = _tuple_indices(b, node[0], node[1], 0)
    return _scatter(b, node, indices, shape)


@operator("TensorScatter")
def tensor_scatter(b: Builder, node: OnnxNode) -> Node:
    cache, update, axis = node[0], node[1], node.axis(-2)
    positions = b.iota(update.shape, axis)
    if starts := node.optional(2):
        positions = b.add(positions, b.broadcast(starts, update.shape, [0]))
    if node.choice("mode", ["linear", "circular"]) == "circular":
        positions = b.apply(fn.REM, positions, cache.shape[axis])
    return b.scatter(cache, b.indices_along(positions, axis), update)


@operator("ReverseSequence")
def reverse_sequence(b: Builder, node: OnnxNode) -> Node:
    x, time = node[0], node.integer("time_axis", 0)
    lengths = b.broadcast(node[1], x.shape, [node.integer("batch_axis", 1)])
    step = b.iota(x.shape, time)
    source = b.select(b.apply(fn.LT, step, lengths), b.sub(b.sub(lengths, 1), step), step)
    return b.gather(x, b.indices_along(source, time))


@operator("OneHot")
def one_hot(b: Builder, node: OnnxNode) -> Node:
    indices, values = b.cast(node[0], I64), b.conform(node[2], [2])
    (depth,) = natural_sizes(b, b.read_sizes(b.cast(node[1], I64)))
    axis = normal_axis(node.integer("axis", -1), indices.rank + 1)
    wrapped = b.select(b.apply(fn.LT, indices, 0), b.add(indices, depth), indices)
    classes = b.iota((*indices.shape[:axis], depth, *indices.shape[axis:]), axis)
    hot = b.apply(fn.EQ, b.unsqueeze(wrapped, [axis]), classes)
    return b.select(hot, b.index(values, 0, 1), b.index(values, 0, 0))
