"""ONNX Runtime's `Attention` and `MultiHeadAttention`, as the raised op."""

from dataclasses import replace

from tilewright.frontends.common.heads import (
    Scores,
    after_past,
    cut,
    merge_heads,
    rotate,
    split_heads,
)
from tilewright.frontends.common.shapes import natural_sizes
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.microsoft import add_all, microsoft, reordered
from tilewright.frontends.onnx.operators.quantization import multiply
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F64, I64
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import Size

_ROTARY_BASE = 10000


def _between_limits(b: Builder, limits: Node, batch: Size, keys: Size) -> Node:
    """`limits` has the items' ends, and then nothing, their starts, or offsets for a GPU."""
    (length,) = limits.shape
    misfit = (length - batch) * (length - 2 * batch) * (length - 3 * batch - 2)
    b.require_equal(misfit, 0, "the mask's length is none of batch, 2*batch and 3*batch+2")
    limits, item, key = b.cast(limits, I64), b.iota((batch, 1, 1, 1), 0), b.iota((keys,), 0)
    starts = b.take(limits, b.minimum(b.add(item, batch), length - 1), 0)
    starts = b.select(b.apply(fn.EQ, b.sizes(length), 2 * batch), starts, 0)
    return b.apply(
        fn.AND, b.apply(fn.LE, starts, key), b.apply(fn.LT, key, b.take(limits, item, 0))
    )


def _unmasked(b: Builder, mask: Node, scores: Scores) -> Node:
    """Which keys count. A mask of rank 4 is a square for the longest text that there may be."""
    batch, _, queries, keys = scores.shape
    if mask.rank == 1:
        return _between_limits(b, mask, batch, keys)
    expect(mask.rank in (2, 3, 4), f"{mask.type} is not a mask")
    if mask.rank == 4:
        b.require_at_most(queries, keys, "<0> queries have only <1> keys")
        for size in mask.shape[2:]:
            b.require_at_most(keys, size, "there are <0> keys, and the mask has <1>")
        mask = b.slice(b.slice(mask, 2, keys - queries, queries), 3, 0, keys)
    return b.unsqueeze(b.apply(fn.LT, 0, mask), range(1, 5 - mask.rank))


def _scores(b: Builder, node: OnnxNode, q: Node, k: Node, mask: Node | None, past: Size) -> Scores:
    scores = Scores(b, q, k, node.real("scale", 0) or None)
    if mask:
        penalty = b.constant(node.real("mask_filter_value", -10000), scores.dtype)
        scores.add(b.select(_unmasked(b, mask, scores), 0, penalty))
    # A lone query sees every key.
    if node.flag("unidirectional"):
        is_lone = b.apply(fn.EQ, b.sizes(q.shape[2]), 1)
        scores.keep_window(b.select(is_lone, b.sizes(k.shape[2]), past), after=0)
    return scores


def _projected_sizes(node: OnnxNode) -> list[Size]:
    return list(node.integers("qkv_hidden_sizes", [])) or [node[1].shape[-1] // 3] * 3


def _past_length(b: Builder, node: OnnxNode, position: int, past: Node | None) -> Size:
    """How many rows of the past are filled. An input says so if it is a buffer with room left."""
    if past is None or node.optional(position) is None:
        return past.shape[-2] if past else 0
    (length,) = natural_sizes(b, node.sizes(position))
    b.require_at_most(length, past.shape[-2], "the past has <0> rows, and its buffer only <1>")
    return length


def _in_buffer(b: Builder, buffer: Node, rows: Node) -> Node:
    """`buffer`, with `rows` in the place of its first rows."""
    used, room = rows.shape[2], buffer.shape[2]
    b.require_at_most(used, room, "<0> rows do not fit a buffer of <1>")
    return b.concat([rows, b.slice(buffer, 2, used, room - used)], 2)


def _rotated_from(b: Builder, node: OnnxNode, x: Node, first: Size) -> Node:
    """GPT-NeoX's rotation, whose angles are not inputs."""
    size = node.integer("rotary_embedding_dim", 0) or x.shape[3]
    shape = (1, x.shape[2], size // 2)
    position, pair = (b.cast(b.iota(shape, axis), F64) for axis in (1, 2))
    wavelength = b.apply(fn.POW, _ROTARY_BASE, b.div(b.mul(pair, 2), size))
    angles = b.div(b.add(position, first), wavelength)
    return rotate(b, x, b.apply(fn.COS, angles), b.apply(fn.SIN, angles), interleaved=False)


def _attend_to_self(b: Builder, node: OnnxNode, projections: list[Node]) -> list[Node | None]:
    """`node` has the inputs of `Attention`. Its past holds keys, then values."""
    shifts = cut(b, node.optional(2), _projected_sizes(node))
    q, k, v = (
        split_heads(b, add_all(b, x, shift), node.integer("num_heads"))
        for x, shift in zip(projections, shifts, strict=True)
    )
    both = node.optional(4)
    held = _past_length(b, node, 6, both)
    if node.flag("do_rotary"):
        q, k = (_rotated_from(b, node, x, held) for x in (q, k))
    present = [k, v]
    if both:
        pasts = [b.index(b.conform(both, (2, *both.shape[1:])), 0, i) for i in range(2)]
        k, v = present = [
            after_past(b, b.slice(past, 2, 0, held), x)
            for past, x in zip(pasts, present, strict=True)
        ]
        if node.flag("past_present_share_buffer"):
            present = [_in_buffer(b, *pair) for pair in zip(pasts, present, strict=True)]
    scores = _scores(b, node, q, k, node.optional(3), held)
    scores.add(node.optional(5))
    stacked = b.concat([b.unsqueeze(x, [0]) for x in present], 0) if node.wants(1) else None
    return [merge_heads(b, scores.weigh(v)), stacked]


@microsoft("Attention")
def attention(b: Builder, node: OnnxNode) -> list[Node | None]:
    weights = filter(None, cut(b, node[1], _projected_sizes(node)))
    return _attend_to_self(b, node, [b.matmul(node[0], w) for w in weights])


@microsoft("QAttention")
def quantized_attention(b: Builder, node: OnnxNode) -> list[Node | None]:
    weights = (cut(b, x, _projected_sizes(node)) for x in (node[1], node[4], node.optional(7)))
    projections = [
        b.cast(multiply(b, node[0], node.optional(6), w, zero, node[3], scale), scale.dtype)
        for w, scale, zero in zip(*weights, strict=True)
        if w and scale
    ]
    return _attend_to_self(b, reordered(node, 0, 1, 2, 5, 8), projections)


def _separate_heads(b: Builder, node: OnnxNode) -> list[Node]:
    """Q, K and V in heads. An operand of rank 5 packs several, and one of rank 4 is ready."""
    heads = node.integer("num_heads")
    operands: list[Node] = []
    for x in filter(None, node.inputs[:3]):
        if x.rank == 5:
            merged = (*x.shape[:2], x.shape[2] * x.shape[4])
            packed = range(3 - len(operands))
            x = b.conform(x, (*x.shape[:3], len(packed), x.shape[4]))
            operands += [b.reshape(b.index(x, 3, i), merged) for i in packed]
        else:
            operands.append(x)
    expect(len(operands) == 3, "it needs queries, keys and values")
    sizes = [x.shape[-1] * (heads if x.rank == 4 else 1) for x in operands]
    return [
        x if x.rank == 4 else split_heads(b, add_all(b, x, shift), heads)
        for x, shift in zip(operands, cut(b, node.optional(3), sizes), strict=True)
    ]


def _of_beams(b: Builder, past: Node, origins: Node) -> Node:
    """Row `t` of a beam comes from the beam `origins[item, beam, t]` of the same item."""
    expect(origins.rank == 3, f"the cache's indirection is {origins.type}, and must have rank 3")
    items, beams, longest = origins.shape
    b.require_at_most(past.shape[2], longest, "the past has <0> rows, and its indirection <1>")
    origins = b.cast(b.slice(origins, 2, 0, past.shape[2]), I64)
    rows = b.add(origins, b.mul(b.iota((items, 1, 1), 0), beams))
    rows = b.broadcast(b.reshape(rows, (items * beams, 1, past.shape[2], 1)), past.shape)
    return b.gather(past, b.indices_along(rows, 0))


@microsoft("MultiHeadAttention")
def multi_head_attention(b: Builder, node: OnnxNode) -> list[Node | None]:
    q, *new = _separate_heads(b, node)
    held, origins = _past_length(b, node, 8, node.optional(6)), node.optional(9)
    seen, present = [], []
    for past, x in zip((node.optional(6), node.optional(7)), new, strict=True):
        filled = b.slice(past, 2, 0, held) if past and node.optional(8) else past
        rows = after_past(b, filled, x)
        present.append(_in_buffer(b, past, rows) if past and node.optional(8) else rows)
        seen.append(after_past(b, _of_beams(b, filled, origins), x) if filled and origins else rows)
    scores = _scores(b, node, q, seen[0], node.optional(4), held)
    scores.add(node.optional(5))
    shown = b.cast(scores.tensor(), q.dtype) if node.wants(3) else None
    return [merge_heads(b, scores.weigh(seen[1])), *present, shown]


@microsoft("DecoderMaskedMultiHeadAttention")
def decoder_masked_attention(b: Builder, node: OnnxNode) -> list[Node | None]:
    """One step of `MultiHeadAttention`. The mask and the bias may be as long as the buffer."""
    node = reordered(node, 0, 1, 2, 10, 3, 4, 5, 6, 7, 9)
    inputs = list(node.inputs)
    if node.optional(6) and node.optional(8):
        keys = _past_length(b, node, 8, node[6]) + node[0].shape[1]
        for position in filter(node.optional, (4, 5)):
            b.require_at_most(keys, node[position].shape[-1], "<0> keys have a mask of <1>")
            inputs[position] = b.slice(node[position], -1, 0, keys)
    return multi_head_attention(b, replace(node, inputs=inputs))
