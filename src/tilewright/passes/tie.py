"""Stores a tied embedding once.

A language model often has one matrix both to look up its tokens and to score the next. The product
needs it in panels, and perhaps narrowed, so the lookup reads its rows from those.
"""

import numpy as np

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, U32, Array
from tilewright.ir.graph import Graph, Node
from tilewright.ir.layouts import Pack, Unpack
from tilewright.ir.number_formats import WORD_BITS, NumberFormat
from tilewright.ir.scaled import NarrowAndPack
from tilewright.passes.context import Context, Remark
from tilewright.rewrite.driver import RuleSet, apply_rules

_ROWS_AT_ONCE = 256


def tie_embeddings(graph: Graph, context: Context) -> None:
    rules = RuleSet()
    matrices = [x for x in graph.nodes() if isinstance(x.op, Unpack) and x.rank == 2]

    @rules.add
    def look_up_in_panels(b: Builder, node: Node, op: ops.Gather) -> Node | None:
        """`table[ids]` → `transpose(unpack(pack(tableᵀ)))[ids]`, if a product has that pack"""
        table, axis = node.operands[0], _axis_of_rows(node)
        if axis is None or any(_axis_of_rows(x) is None for x in table.users):
            return None
        matrix = next((x for x in matrices if _is_packed_from(x.operands[0], table)), None)
        if matrix is None:
            return None
        rows = b.take(b.transpose(matrix, (1, 0)), b.index(node.operands[1], axis, 0), 0)
        if isinstance(pack := matrix.operands[0].op, NarrowAndPack):
            padded = _decoded(b, rows, pack.format)
            rows = b.cast(b.slice(padded, node.rank - 1, 0, table.shape[1]), table.dtype)
        message = "it reads the weights of a product, which are stored once"
        context.remarks.append(Remark("tie", "applied", node.sources, message))
        return b.move_axis(rows, node.rank - 1, axis)

    apply_rules(graph, rules)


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


def _is_packed_from(packed: Node, table: Node) -> bool:
    """Whether each of its columns holds the table's row of that number, and nothing else."""
    match packed.op, [x.op for x in packed.operands], table.op:
        case NarrowAndPack(runs=1), [ops.Constant(weights)], ops.Constant(rows):
            return _are_same(weights.T, rows)
        case op, [ops.Constant(weights)], ops.Constant(rows) if type(op) is Pack:
            return _are_same(weights.T, rows)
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


def _decoded(b: Builder, words: Node, format: NumberFormat) -> Node:
    """The weights in f32, from the words of whole blocks along the last axis."""
    *batch, length = words.shape
    count, inner = length // format.right_words, words.rank
    blocks = b.reshape(words, (*batch, count, format.right_words))
    scales = b.emit(ops.Bitcast(F32), b.slice(blocks, inner, 0, 1))
    payload = b.slice(blocks, inner, format.right_header, format.right_words - format.right_header)
    shifts = b.constant(range(0, WORD_BITS, format.bits), U32)
    fields = b.apply(fn.SHIFT_RIGHT, b.unsqueeze(payload, [inner + 1]), shifts)
    codes = b.apply(fn.AND, fields, (1 << format.bits) - 1)
    if format.is_signed:
        stored = b.cast(codes, np.dtype(f"u{format.right.itemsize}"))
        values = b.cast(b.emit(ops.Bitcast(format.right), stored), F32)
    else:
        values = b.sub(b.cast(codes, F32), format.zero)
    weights = b.mul(values, b.unsqueeze(scales, [inner + 1]))
    return b.reshape(weights, (*batch, count * format.block))
