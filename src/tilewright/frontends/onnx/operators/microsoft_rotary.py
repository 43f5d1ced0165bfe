"""ONNX Runtime's rotary embeddings, whose angles are rows of a table."""

from collections.abc import Callable

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.frontends.common.heads import merge_heads, rotate, split_heads
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.microsoft import microsoft
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import I64
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import Size


def consecutive(b: Builder, first: Node, length: Size) -> Node:
    """`[batch, length]` positions, from the first of each item."""
    return b.add(b.reshape(b.cast(first, I64), (first.type.count, 1)), b.iota((1, length), 1))


def rows_at(b: Builder, table: Node, positions: Node, length: Size) -> Node:
    """`[batch, length, pairs]`, from every token's position or from that of the first."""
    if positions.type.count == 1 or positions.rank == 1:
        positions = consecutive(b, positions, length)
    return b.take(table, positions, 0)


def _embed(b: Builder, node: OnnxNode, look_up: Callable[[Node, Size], Node]) -> Node:
    """`look_up(table, length)` gives each token's cosines or sines."""
    x, rotated = node[0], node.integer("rotary_embedding_dim", 0)
    heads = x
    if x.rank != 4:
        count = node.integer("num_heads", 0) or x.shape[-1] // (2 * node[2].shape[-1])
        if not isinstance(count, int):
            raise UnsupportedError("its number of heads must be fixed")
        heads = split_heads(b, x, count)
    tables = [node[2], node[3]]
    if rotated:
        b.require_at_most(rotated // 2, node[2].shape[-1], "<0> pairs are rotated by <1> angles")
        tables = [b.slice(table, -1, 0, rotated // 2) for table in tables]
    cos, sin = (look_up(table, heads.shape[2]) for table in tables)
    y = rotate(b, heads, cos, sin, node.flag("interleaved"))
    return y if x.rank == 4 else merge_heads(b, y)


@microsoft("RotaryEmbedding")
def rotary_embedding(b: Builder, node: OnnxNode) -> Node:
    return _embed(b, node, lambda table, length: rows_at(b, table, node[1], length))


@microsoft("MRotaryEmbedding")
def multimodal_rotary_embedding(b: Builder, node: OnnxNode) -> Node:
    """A token has a time, a row and a column, and each pair is turned by one of the three."""
    sections = node.integers("mrope_section")
    expect(len(sections) == 3 and min(sections) >= 0, f"its sections are {sections}")
    streams = np.repeat(np.arange(3), sections)
    if node.flag("mrope_layout"):
        turn, stream = np.divmod(np.arange(len(streams)), 3)
        streams = np.where(turn < np.take(sections, stream), stream, 0)
    positions = b.move_axis(b.take(node[1], b.constant(streams, I64), 0), 0, -1)

    def look_up(table: Node, length: Size) -> Node:
        table = b.conform(table, (table.shape[0], len(streams)))
        rows = b.gather(table, [positions, b.iota(positions.shape, -1)])
        return b.mul(rows, node.real("scale", 1))

    return _embed(b, node, look_up)
