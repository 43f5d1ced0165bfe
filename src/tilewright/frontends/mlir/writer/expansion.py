"""Rewrites a graph into the ops that linalg has.

A structured op cannot carry a value from one element to the next, so scans, sorts and scatters
compare every pair of positions. They are right, but take quadratic time.
"""

from dataclasses import replace

from tilewright.frontends.mlir.writer.nodes import CONVOLUTIONS
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Composite, Conv, Softmax
from tilewright.ir.dtypes import BOOL, FLOATS, I64, UNSIGNED, DType, working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Graph, Node
from tilewright.ir.sizes import product
from tilewright.rewrite.driver import RuleSet, apply_rules

rules = RuleSet()


def expanded(graph: Graph) -> Graph:
    """A copy: `graph` stays as it is."""
    b = Builder()
    copy = b.finish(*b.inline(graph, [b.input(x.dtype, x.shape) for x in graph.inputs]))
    apply_rules(copy, rules)
    return copy


@rules.add
def inline_kernel(b: Builder, node: Node, op: ops.Result) -> Node | None:
    """A kernel → its body"""
    (kernel,) = node.operands
    if not isinstance(kernel.op, ops.Kernel):
        return None
    return b.inline(kernel.op.body, kernel.operands)[op.position]


@rules.add
def decompose(b: Builder, node: Node, op: Composite) -> Node | None:
    """A composite that has no named op → its decomposition"""
    match op:
        case Softmax(axes=[_]):
            return None
        case Conv(groups=1) if node.rank in CONVOLUTIONS:
            return None
    return b.conform(op.decompose(b, *node.operands), node.shape)


@rules.add
def pad_first(b: Builder, node: Node, op: Conv) -> Node | None:
    """`conv(x, w)` with padding → `conv(pad(x), w)`"""
    x, w = node.operands
    none = (0,) * len(op.before)
    padded = b.pad(x, (0, *op.before, 0), (0, *op.after, 0))
    return b.emit(replace(op, before=none, after=none), padded, w)


def _accumulator(node: Node) -> DType:
    dtypes = [working_type(x.dtype) for x in (node, *node.operands)]
    return max(dtypes, key=lambda dtype: dtype.itemsize) if node.dtype in FLOATS else node.dtype


@rules.add
def widen_product(b: Builder, node: Node, op: ops.MatMul | Conv) -> Node | None:
    """A product that accumulates in a wider type → one that says so, and a cast

    A named op extends the sign of its operands, so unsigned ones are converted beforehand.
    """
    if type(op) not in (ops.MatMul, Conv):  # One with a plan is refused by its name.
        return None
    wide = _accumulator(node)
    operands = (b.cast(x, wide) if x.dtype in UNSIGNED else x for x in node.operands)
    return b.cast(b.emit(replace(op, dtype=wide), *operands), node.dtype)


@rules.add
def widen_reduction(b: Builder, node: Node, op: ops.Reduce) -> Node | None:
    """A sum or product of narrow floats → one of f32, between casts"""
    if node.dtype not in FLOATS or op.combiner not in (Combiner.SUM, Combiner.PRODUCT):
        return None
    return b.in_working_type(node.operands[0], lambda x: b.emit(op, x))


@rules.add
def merge_batches(b: Builder, node: Node, op: ops.MatMul) -> Node | None:
    """A matmul with several batch axes → one with a single batch axis, between reshapes"""
    if node.rank <= 3:
        return None
    operands = (b.reshape(x, (product(x.shape[:-2]), *x.shape[-2:])) for x in node.operands)
    return b.reshape(b.emit(op, *operands), node.shape)


def _pairs(b: Builder, x: Node, axis: int) -> tuple[Node, Node]:
    """`x[…, i, …]` and `x[…, j, …]`, with an axis for `j` after that for `i`."""
    this, other = b.broadcast_together(b.unsqueeze(x, [axis + 1]), b.unsqueeze(x, [axis]))
    return this, other


@rules.add
def scan_by_masking(b: Builder, node: Node, op: ops.Scan) -> Node | None:
    """`scan(x)[i]` → the reduction of `x[j]` where `j <= i`"""
    axis, combiner, (x,) = op.axis, op.combiner, node.operands
    i, j = _pairs(b, b.iota(x.shape, axis), axis)
    terms = b.select(b.apply(fn.LE, j, i), _pairs(b, x, axis)[1], combiner.identity(x.dtype))
    return b.reduce(combiner, terms, [axis + 1])


def _below(b: Builder, x: Node, y: Node) -> Node:
    """`x < y`, where NaN is the highest."""
    if x.dtype == BOOL:
        return b.apply(fn.AND, b.apply(fn.NOT, x), y)
    if x.dtype not in FLOATS:
        return b.apply(fn.LT, x, y)
    return b.apply(fn.NOT, b.apply(fn.OR, b.apply(fn.LE, y, x), b.apply(fn.IS_NAN, x)))


@rules.add
def sort_by_counting(b: Builder, node: Node, op: ops.ArgSort) -> Node | None:
    """`arg_sort(x)[p]` → the `i` that has `p` elements before it"""
    axis, (x,) = op.axis, node.operands
    if op.count is not None:
        return b.slice(b.emit(ops.ArgSort(axis, op.descending), x), axis, 0, op.count)
    (this, other), (i, j) = _pairs(b, x, axis), _pairs(b, b.iota(x.shape, axis), axis)
    if op.descending:
        this, other = other, this
    tie_break = b.apply(fn.AND, b.apply(fn.NOT, _below(b, this, other)), b.apply(fn.LT, j, i))
    ranks = b.sum(b.cast(b.apply(fn.OR, _below(b, other, this), tie_break), I64), [axis + 1])
    return b.sum(b.select(b.apply(fn.EQ, _pairs(b, ranks, axis)[1], i), j, 0), [axis + 1])


@rules.add
def positions_by_sorting(b: Builder, node: Node, op: ops.TruePositions) -> Node | None:
    """`true_positions(mask)` → the first few of `arg_sort(mask)`, descending"""
    return b.emit(ops.ArgSort(0, True, op.count), *node.operands)


@rules.add
def scatter_by_matching(b: Builder, node: Node, op: ops.Scatter) -> Node | None:
    """`scatter(data, updates, indices)[p]` → `data[p]`, merged with the updates that go to `p`"""
    data, updates, *indices = node.operands
    combiner, count = op.combiner, updates.type.count
    # Gathering each element's own offset wraps negative indices, and refuses bad ones.
    offsets = b.reshape(b.iota([data.type.count], 0), data.shape)
    targets = b.reshape(b.gather(offsets, indices), [count])
    hits = b.apply(fn.EQ, b.unsqueeze(offsets, [-1]), targets)
    flat = b.reshape(updates, [count])
    if combiner:
        merged = b.reduce(combiner, b.select(hits, flat, combiner.identity(data.dtype)), [-1])
        return b.apply(combiner.value, data, merged)
    last = b.reduce(Combiner.MAXIMUM, b.select(hits, b.iota([count], 0), -1), [-1])
    chosen = b.take(b.pad(flat, [0], [1]), b.maximum(last, 0), 0)
    return b.select(b.apply(fn.LT, last, 0), data, chosen)
