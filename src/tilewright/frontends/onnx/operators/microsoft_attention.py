"""ONNX Runtime's attention and rotary operators, as the raised ops."""

from itertools import accumulate

from tilewright.errors import UnsupportedError
from tilewright.frontends.common.norms import scale_and_shift
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.heads import (
    Scores,
    after_past,
    merge_heads,
    rotate,
    split_heads,
)
from tilewright.frontends.onnx.operators.microsoft import add_all, microsoft, refuse_options
from tilewright.frontends.onnx.operators.quantization import multiply
from tilewright.ir import composites
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import I64
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import Size, maximum


def _parts(b: Builder, x: Node | None, sizes: list[Size]) -> list[Node | None]:
    """Consecutive pieces of the last axis. Weights and biases may hold several side by side."""
    if x is None or x.type.count == 1:
        return [x] * len(sizes)
    b.require_equal(x.shape[-1], sum(sizes), "<0> features cannot be cut into <1>")
    return [b.slice(x, -1, end - n, n) for n, end in zip(sizes, accumulate(sizes), strict=True)]


def _unmasked(b: Builder, mask: Node, scores: Scores) -> Node:
    """Which keys count, from flags for each key or from where each item ends and starts."""
    batch, _, _, keys = scores.shape
    if mask.rank in (2, 3):
        return b.unsqueeze(b.apply(fn.LT, 0, mask), range(1, 5 - mask.rank))
    if mask.rank != 1:
        raise UnsupportedError(f"a mask of {mask.type} cannot be compiled")
    has_starts = mask.shape[0] == 2 * batch
    limits = b.reshape(b.cast(mask, I64), (1 + has_starts, batch, 1, 1, 1))
    key = b.iota((keys,), 0)
    inside = b.apply(fn.LT, key, b.index(limits, 0, 0))
    if has_starts:
        return b.apply(fn.AND, inside, b.apply(fn.LE, b.index(limits, 0, 1), key))
    return inside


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


def _attend_to_self(
    b: Builder, node: OnnxNode, projections: list[Node], mask: int, past: int, bias: Node | None
) -> list[Node | None]:
    """`mask` and `past` are positions among the inputs. The past holds keys, then values."""
    refuse_options(node, {}, ["do_rotary", "past_present_share_buffer"])
    shifts = _parts(b, node.optional(2), _projected_sizes(node))
    q, k, v = (
        split_heads(b, add_all(b, x, shift), node.integer("num_heads"))
        for x, shift in zip(projections, shifts, strict=True)
    )
    if both := node.optional(past):
        both = b.conform(both, (2, *both.shape[1:]))
        k, v = (after_past(b, b.index(both, 0, i), x) for i, x in enumerate((k, v)))
    scores = _scores(b, node, q, k, node.optional(mask), k.shape[2] - q.shape[2])
    scores.add(bias)
    present = b.concat([b.unsqueeze(x, [0]) for x in (k, v)], 0) if node.wants(1) else None
    return [merge_heads(b, scores.weigh(v)), present]


@microsoft("Attention")
def attention(b: Builder, node: OnnxNode) -> list[Node | None]:
    weights = filter(None, _parts(b, node[1], _projected_sizes(node)))
    projections = [b.matmul(node[0], w) for w in weights]
    return _attend_to_self(b, node, projections, 3, 4, node.optional(5))


@microsoft("QAttention")
def quantized_attention(b: Builder, node: OnnxNode) -> list[Node | None]:
    weights = (_parts(b, x, _projected_sizes(node)) for x in (node[1], node[4], node.optional(7)))
    projections = [
        b.cast(multiply(b, node[0], node.optional(6), w, zero, node[3], scale), scale.dtype)
        for w, scale, zero in zip(*weights, strict=True)
        if w and scale
    ]
    return _attend_to_self(b, node, projections, 5, 8, None)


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
        for x, shift in zip(operands, _parts(b, node.optional(3), sizes), strict=True)
    ]


@microsoft("MultiHeadAttention")
def multi_head_attention(b: Builder, node: OnnxNode) -> list[Node | None]:
    refuse_options(node, {8: "past_sequence_length", 9: "cache_indirection"})
    q, new_keys, v = _separate_heads(b, node)
    k, v = after_past(b, node.optional(6), new_keys), after_past(b, node.optional(7), v)
    scores = _scores(b, node, q, k, node.optional(4), k.shape[2] - new_keys.shape[2])
    scores.add(node.optional(5))
    shown = b.cast(scores.tensor(), q.dtype) if node.wants(3) else None
    return [merge_heads(b, scores.weigh(v)), k, v, shown]


def _consecutive(b: Builder, first: Node, length: Size) -> Node:
    """`[batch, length]` positions, from the first of each item."""
    return b.add(b.reshape(b.cast(first, I64), (first.type.count, 1)), b.iota((1, length), 1))


def _rotate_at(b: Builder, x: Node, positions: Node, tables: list[Node], interleaved: bool) -> Node:
    if positions.type.count == 1 or positions.rank == 1:
        positions = _consecutive(b, positions, x.shape[2])
    cos, sin = (b.take(table, positions, 0) for table in tables)
    return rotate(b, x, cos, sin, interleaved)


@microsoft("RotaryEmbedding")
def rotary_embedding(b: Builder, node: OnnxNode) -> Node:
    refuse_options(node, {}, ["is_packed_batching"])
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
    y = _rotate_at(b, heads, node[1], tables, node.flag("interleaved"))
    return y if x.rank == 4 else merge_heads(b, y)


def _grouped_heads(b: Builder, node: OnnxNode) -> list[Node]:
    heads, shared = node.integer("num_heads"), node.integer("kv_num_heads")
    counts, operands = [heads, shared, shared], node.inputs[:3]
    if node.optional(1) is None:
        operands = _parts(b, node[0], [node[0].shape[-1] // sum(counts) * n for n in counts])
    q, k, v = (split_heads(b, x, n) for x, n in zip(filter(None, operands), counts, strict=True))

    def normalised(x: Node, weight: Node | None, name: str) -> Node:
        epsilon = node.real(f"{name}_norm_epsilon", node.real("qk_norm_epsilon", 1e-6))
        op = composites.RmsNorm((3,), epsilon)
        return scale_and_shift(b, b.emit(op, x), weight, None) if weight else x

    return [normalised(q, node.optional(14), "q"), normalised(k, node.optional(15), "k"), v]


def _written_at(b: Builder, past: Node | None, x: Node, start: Node, total: Size) -> Node:
    """A cache in which each item has `start` rows of the past, then `x`, and then zeros."""
    rows = b.pad(after_past(b, past, x), (0, 0, 0, 0), (0, 0, 1, 0))
    held, new = past.shape[2] if past else 0, x.shape[2]
    shape = (*x.shape[:2], maximum(held, total), x.shape[3])
    row = b.iota((1, 1, shape[2], 1), 2)
    fresh = b.add(b.minimum(b.sub(row, start), new), held)
    source = b.select(b.apply(fn.LT, row, start), row, fresh)
    # Lengths that do not fit the cache become an index out of range, which is an error.
    fits = b.apply(fn.LE, start, b.minimum(b.sizes(held), shape[2] - new))
    source = b.select(fits, source, rows.shape[2])
    return b.gather(rows, b.indices_along(b.broadcast(source, shape), 2))


@microsoft("GroupQueryAttention")
def group_query_attention(b: Builder, node: OnnxNode) -> list[Node]:
    unsupported = {11: "head_sink", 12: "k_scale", 13: "v_scale", 16: "query_seqlens"}
    refuse_options(node, unsupported, ["smooth_softmax", "sliding_window_cache", "qk_output"])
    q, k, v = _grouped_heads(b, node)
    batch, _, length, _ = q.shape
    last = b.reshape(b.cast(node[5], I64), (batch, 1, 1, 1))
    start = b.maximum(b.sub(last, length - 1), 0)  # A prompt may be padded at its end.
    if node.flag("do_rotary"):
        positions = node.optional(9) or _consecutive(b, start, length)
        tables, interleaved = [node[7], node[8]], node.flag("rotary_interleaved")
        q, k = (_rotate_at(b, x, positions, tables, interleaved) for x in (q, k))
    total = maximum(node.sizes(6)[0], 0)
    k, v = (_written_at(b, node.optional(i), x, start, total) for i, x in ((3, k), (4, v)))

    scores = Scores(b, q, b.slice(k, 2, 0, total), node.real("scale", 0) or None)
    scores.cap(node.real("softcap", 0))
    scores.add(node.optional(10))
    scores.keep_keys(last=last)
    if node.flag("causal", True):
        scores.keep_window(start, node.integer("local_window_size", -1) - 1, 0)
    scores.guard = composites.Guard.MASKED_ROW
    return [merge_heads(b, scores.weigh(b.slice(v, 2, 0, total))), k, v]
