"""Stores a tied embedding once.

A language model often has one matrix both to look up its tokens and to score the next. The product
needs it in panels, and perhaps narrowed, so the lookup reads its rows from those. Coded rows
are decoded by primitives, once it is known which words they come from.
"""

import numpy as np

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import Array
from tilewright.ir.formats import GRANULE
from tilewright.ir.formats.codings import Coding
from tilewright.ir.formats.rotation import hadamard, left_factors
from tilewright.ir.graph import Graph, Node
from tilewright.ir.layouts import Pack, Unpack
from tilewright.ir.scaled import Decode, NarrowAndPack
from tilewright.ir.sizes import ints
from tilewright.passes.context import Context, Remark
from tilewright.passes.decompose import decompose_where
from tilewright.rewrite.driver import RuleSet, apply_rules

_ROWS_AT_ONCE = 256


def tie_embeddings(graph: Graph, context: Context) -> None:
    rules = RuleSet()
    matrices = [x for x in graph.nodes() if isinstance(x.op, Unpack) and x.rank == 2]

    def packed_rows(b: Builder, node: Node, coding: Coding | None) -> Node | None:
        """What `node` gathers from a table in that coding, as floats along the last axis."""
        axis = _axis_of_rows(node)
        if axis is None or any(_axis_of_rows(x) is None for x in node.operands[0].users):
            return None
        table = node.operands[0]
        matrix = next((x for x in matrices if _is_packed_from(x.operands[0], table, coding)), None)
        if matrix is None:
            return None
        message = "it reads the weights of a product, which are stored once"
        context.remarks.append(Remark("tie", "applied", node.sources, message))
        rows = b.take(b.transpose(matrix, (1, 0)), b.index(node.operands[1], axis, 0), 0)
        pack = matrix.operands[0].op
        if not isinstance(pack, NarrowAndPack):
            return rows
        return _unrotated(b, b.emit(Decode(pack.format.coding), rows), pack.format.rotation)

    @rules.add
    def look_up_in_panels(b: Builder, node: Node, op: ops.Gather) -> Node | None:
        """`table[ids]` → `transpose(unpack(pack(tableᵀ)))[ids]`, if a product has that pack"""
        axis, last = _axis_of_rows(node), node.rank - 1
        if axis is None or (rows := packed_rows(b, node, None)) is None:
            return None
        rows = b.cast(b.slice(rows, last, 0, node.shape[axis]), node.dtype)
        return b.move_axis(rows, last, axis)

    @rules.add
    def decode_from_panels(b: Builder, node: Node, op: Decode) -> Node | None:
        """`decode(words[ids])` → the same, with the words that a product has made of those"""
        (words,), last = node.operands, node.rank - 1
        rows = packed_rows(b, words, op.coding) if _axis_of_rows(words) == last else None
        return rows and b.slice(rows, last, 0, node.shape[last])

    apply_rules(graph, rules)
    decompose_where(graph, lambda node: isinstance(node.op, Decode))


def _unrotated(b: Builder, rows: Node, length: int) -> Node:
    if not length:
        return rows
    outer, shape = rows.shape[:-1], rows.shape
    for side, rest in (GRANULE, 1), (length // GRANULE, GRANULE):  # Two small sums, not one large.
        runs = b.reshape(rows, (*outer, shape[-1] // (side * rest), side, 1, rest))
        rows = b.sum(b.mul(runs, b.constant(hadamard(side)[..., None])), [len(outer) + 1])
    factors = np.tile(left_factors(length), ints(shape[-1:])[0] // length)
    return b.mul(b.reshape(rows, shape), b.constant(factors))


def _axis_of_rows(node: Node) -> int | None:
    """If the node gathers whole rows of a matrix: the axis along which they lie in its result."""
    if not isinstance(node.op, ops.Gather) or len(node.operands) != 3:
        return None
    table, rows, columns = node.operands
    counter = columns.operands[0] if isinstance(columns.op, ops.Broadcast) else columns
    if counter.op != ops.Iota(table.shape[1]):
        return None
    return next((x for x in _varying_axes(columns) if x not in _varying_axes(rows)), None)


def _varying_axes(x: Node) -> list[int]:
    if isinstance(x.op, ops.Broadcast):
        return [i for i, size in zip(x.op.axes, x.operands[0].shape, strict=True) if size != 1]
    return list(range(x.rank))


def _is_packed_from(packed: Node, table: Node, coding: Coding | None) -> bool:
    """Whether each of its columns holds the table's row of that number, and nothing else."""
    match packed.op, [x.op for x in packed.operands], table.op:
        case NarrowAndPack(runs=1, channels=None) as op, [ops.Constant(weights)], ops.Constant(
            rows
        ):
            return op.source == coding and _are_same(weights.T, rows)
        case op, [ops.Constant(weights)], ops.Constant(rows) if type(op) is Pack:
            return not coding and _are_same(weights.T, rows)
    return False


def _are_same(first: Array, second: Array) -> bool:
    """Bit for bit. An exporter may have written the matrix out twice."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if (first.ctypes.data, first.strides) == (second.ctypes.data, second.strides):
        return True
    first, second = (x.view(f"u{x.itemsize}") for x in (first, second))
    parts = (slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(first), _ROWS_AT_ONCE))
    return all(np.array_equal(first[part], second[part]) for part in parts)
