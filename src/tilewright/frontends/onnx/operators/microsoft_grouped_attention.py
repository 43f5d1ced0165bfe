"""ONNX Runtime's `GroupQueryAttention`, in which each item of a batch has a length of its own."""

import math
from dataclasses import replace

from tilewright.frontends.common.heads import (
    Scores,
    cut,
    merge_heads,
    rotate,
    split_heads,
)
from tilewright.frontends.common.norms import scale_and_shift
from tilewright.frontends.common.quantization import convert, unpacked
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.microsoft import microsoft, reordered
from tilewright.frontends.onnx.operators.microsoft_rotary import consecutive, rows_at
from tilewright.ir import composites
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder, Operand
from tilewright.ir.caches import WriteRows, take_rows
from tilewright.ir.dtypes import F32, FLOATS, I8, I32, I64, U8, DType
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import Size, maximum
from tilewright.records import record


def _grouped_heads(b: Builder, node: OnnxNode) -> list[Node]:
    heads, shared = node.integer("num_heads"), node.integer("kv_num_heads")
    counts, operands = [heads, shared, shared], node.inputs[:3]
    if node.optional(1) is None:
        operands = cut(b, node[0], [node[0].shape[-1] // sum(counts) * n for n in counts])
    q, k, v = (split_heads(b, x, n) for x, n in zip(filter(None, operands), counts, strict=True))

    def normalised(x: Node, weight: Node | None, name: str) -> Node:
        epsilon = node.real(f"{name}_norm_epsilon", node.real("qk_norm_epsilon", 1e-6))
        op = composites.RmsNorm((3,), epsilon)
        return scale_and_shift(b, b.emit(op, x), weight, None) if weight else x

    return [normalised(q, node.optional(14), "q"), normalised(k, node.optional(15), "k"), v]


def _positions(b: Builder, node: OnnxNode, length: Size) -> Node:
    """On a first prompt, which is all the tokens so far, every item counts up from the first."""
    given = b.cast(node[9], I64)
    if given.rank != 2 or given.type.count == 1:
        return given
    first = b.slice(b.reshape(given, [given.type.count]), 0, 0, 1)
    is_first_prompt = b.apply(fn.EQ, b.reshape(b.cast(node[6], I64), ()), length)
    return b.select(is_first_prompt, consecutive(b, first, given.shape[1]), given)


def _rotated(b: Builder, node: OnnxNode, x: Node, positions: Node) -> Node:
    """Keys may be fewer than the queries that `positions` are for: there may be none."""
    length = x.shape[2]
    if positions.rank == 2 and positions.type.count != 1:
        b.require_at_most(length, positions.shape[1], "<0> tokens have <1> positions")
        positions = b.slice(positions, 1, 0, length)
    cos, sin = (rows_at(b, node[i], positions, length) for i in (7, 8))
    return rotate(b, x, cos, sin, node.flag("rotary_interleaved"))


@record
class _Storage:
    """How a cache holds its rows: as they are, or over a scale in 8 bits or in pairs of 4."""

    b: Builder
    dtype: DType
    scale: Node | None
    bits: int

    def encode(self, x: Node) -> Node:
        b, half = self.b, 1 << self.bits - 1
        if self.scale is None:
            return x
        x = b.div(b.cast(x, F32), self.scale)
        if self.dtype in FLOATS:
            return convert(b, x, self.dtype)
        x = b.cast(b.clamp(b.apply(fn.ROUND, x), -half, half - 1), I32)
        if self.bits == 4:
            low, high = (b.add(b.slice(x, 3, i, x.shape[3] // 2, 2), half) for i in range(2))
            x = b.add(low, b.mul(high, 16))
        return b.cast(x, self.dtype)

    def decode(self, x: Node, dtype: DType) -> Node:
        b = self.b
        if self.scale is None:
            return x
        if self.bits == 4:
            x = b.sub(unpacked(b, x, 3, 4), 8)
        return b.cast(b.mul(b.cast(x, F32), self.scale), dtype)


def _storage(
    b: Builder, node: OnnxNode, x: Node, past: Node | None, scale: Node | None
) -> _Storage:
    bits = node.integer("kv_cache_bit_width", 0) or 8
    expect(bits in (4, 8), f"its cache has {bits} bits, not 4 or 8")
    if scale:
        scale = b.reshape(scale, () if scale.type.count == 1 else (x.shape[1], 1, x.shape[3]))
    return _Storage(b, past.dtype if past else U8 if bits == 4 else I8, scale, bits)


def _written_at(b: Builder, past: Node | None, x: Node, start: Node, length: Size) -> Node:
    past = past or b.slice(x, 2, 0, 0)
    expect(past.rank == 4, f"its cache is {past.type}, not [batch, heads, length, size]")
    new = b.conform(x, (*past.shape[:2], x.shape[2], past.shape[3]))
    starts = b.conform(b.reshape(start, start.shape[:1]), past.shape[:1])
    return b.emit(WriteRows(length), past, new, starts)


def _first_in_window(b: Builder, start: Node, window: int, total: Size) -> Size:
    """The earliest key that any query sees."""
    earliest = b.sub(b.reduce(Combiner.MINIMUM, start, range(start.rank)), window - 1)
    return b.read_sizes(b.clamp(earliest, 0, total), signed=False)[0]


def _evicted(b: Builder, tokens: Node, capacity: Size, window: int) -> Node:
    """How many tokens a sliding cache has dropped. It drops all that it can once it is full."""
    b.require_at_most(window, capacity, "a window of <0> does not fit a cache of <1>")
    step = capacity - window + 1
    return b.mul(b.div(b.maximum(b.sub(tokens, window), 0), step), step)


def _add_bias(b: Builder, scores: Scores, bias: Node, first: Operand, spare: int) -> None:
    """The bias has a column for every token so far, of which the keys start at `first`."""
    if isinstance(first, Node):
        shape = (scores.shape[0], *bias.shape[1:3], scores.shape[3])
        columns = b.minimum(b.add(b.iota(shape, 3), first), bias.shape[3] - 1)
        bias = b.broadcast(bias, (*shape[:3], bias.shape[3]))
        scores.add(b.gather(bias, b.indices_along(columns, 3)))
    else:
        keys = scores.shape[3] - spare
        b.require_at_most(keys, bias.shape[3], "there are <0> keys, and the bias has <1>")
        scores.add(b.pad(b.slice(bias, 3, 0, keys), (0, 0, 0, 0), (0, 0, 0, spare)))


def _attend(
    b: Builder, node: OnnxNode, q: Node, k: Node, v: Node, start: Node, end: Node, first: Operand
) -> tuple[Node, Node | None]:
    """The result, and the scores if they are asked for.

    Among all tokens so far, the keys start at `first`, and the queries go from `start` to `end`.
    A sink is one more key, whose score is given and whose value is 0.
    """
    keys, sink = k.shape[2], node.optional(11)
    spare = int(sink is not None or node.integer("smooth_softmax", 0) == 1)
    k, v = (b.pad(x, (0, 0, 0, 0), (0, 0, spare, 0)) for x in (k, v))
    scores = Scores(b, q, k, node.real("scale", 0) or None)
    scores.guard = composites.Zeroing.MASKED_ROW
    scores.cap(node.real("softcap", 0))
    if bias := node.optional(10):
        _add_bias(b, scores, bias, first, spare)
    scores.keep_keys(last=b.sub(b.sub(end, 1), first))
    if node.flag("causal", True):
        scores.keep_window(b.sub(start, first), node.integer("local_window_size", -1) - 1, 0)
    if spare:
        level = b.reshape(sink, (q.shape[1], 1, 1)) if sink else b.constant(0, scores.dtype)
        scores.overrule(b.apply(fn.EQ, b.iota((keys + 1,), 0), keys), level)
    shown = None
    if mode := node.wants(3) and node.integer("qk_output", 0):
        shown = scores.tensor() if mode == 1 else scores.probabilities()
        shown = b.select(b.apply(fn.EQ, shown, -math.inf), 0, shown)
        shown = b.cast(b.slice(shown, 3, 0, keys), q.dtype)
    return merge_heads(b, scores.weigh(v)), shown


@microsoft("GroupQueryAttention")
def group_query_attention(b: Builder, node: OnnxNode) -> list[Node | None]:
    """A prompt may be padded at its end. With no new keys, it only reads another layer's cache."""
    q, *new = _grouped_heads(b, node)
    (batch, _, length, _), added = q.shape, new[0].shape[2]

    def for_each_item(counts: Node) -> Node:
        return b.reshape(b.cast(counts, I64), (batch, 1, 1, 1))

    end = b.add(for_each_item(node[5]), 1)
    start = written = b.maximum(b.sub(end, length), 0)
    if node.optional(16):
        start = written = b.sub(end, b.clamp(for_each_item(node[16]), 0, end))
    elif added != length:
        written = b.maximum(b.sub(end, added), 0)
    if node.flag("do_rotary"):
        positions = (
            _positions(b, node, length) if node.optional(9) else consecutive(b, start, length)
        )
        q, new[0] = (_rotated(b, node, x, positions) for x in (q, new[0]))

    total, held = maximum(node.sizes(6)[0], 0), node[3].shape[2] if node.optional(3) else 0
    first: Operand = 0
    unseen: Size = 0
    room = maximum(held, total)
    window, slides = node.integer("local_window_size", -1), node.flag("sliding_window_cache")
    expect(window > 0 or not slides, "a sliding cache needs a window")
    # The caller chooses the capacity. A stream's always suffices, so no row ever has to move.
    if slides and node.optional(3) in node.scope.model.state and not isinstance(held, int):
        slides = False
        unseen = _first_in_window(b, start, window, total) if node.flag("causal", True) else 0
    if slides:
        first, dropped = (_evicted(b, tokens, held, window) for tokens in (written, end))
        room = total = held + added
    seen, present = [], []
    for i, x in enumerate(new):
        past = node.optional(3 + i)
        storage = _storage(b, node, x, past, node.optional(12 + i))
        cache = _written_at(b, past, storage.encode(x), b.sub(written, first), room)
        seen.append(storage.decode(b.slice(cache, 2, unseen, total - unseen), x.dtype))
        if slides:
            kept = b.add(b.iota((1, 1, held, 1), 2), b.sub(dropped, first))
            cache = take_rows(b, cache, b.minimum(kept, room - 1))
        present.append(cache)
    first = first if unseen == 0 else b.sizes(unseen)
    y, shown = _attend(b, node, q, seen[0], seen[1], start, end, first)
    return [y, *present, shown]


@microsoft("SparseAttention")
def sparse_attention(b: Builder, node: OnnxNode) -> list[Node | None]:
    """Grouped attention under a mask of blocks, which heads take in turn from a few layouts."""
    row_starts, columns, block = b.cast(node[5], I64), node[6], node.integer("sparse_block_size")
    layouts, blocks, entry = row_starts.shape[0], row_starts.shape[1] - 1, b.iota(columns.shape, 1)
    passed = b.apply(fn.LE, b.unsqueeze(row_starts, [1]), b.unsqueeze(entry, [2]))
    rows = b.sub(b.sum(b.cast(passed, I64), [2]), 1)  # Padding falls into a spare row.
    closed = b.full((layouts, blocks + 1, blocks), -math.inf, node[0].dtype)
    opened = b.full(columns.shape, 0, closed.dtype)
    table = b.scatter(closed, [b.iota(columns.shape, 0), rows, columns], opened)

    batch, length, _ = node[0].shape
    shape = (batch, node.integer("num_heads"), length, maximum(node.sizes(7)[0], 0))
    start = b.maximum(b.sub(b.reshape(b.cast(node[8], I64), (batch, 1, 1, 1)), length), 0)
    query, key = b.add(b.iota(shape, 2), start), b.iota(shape, 3)
    layout = b.apply(fn.REM, b.iota(shape, 1), layouts)
    bias = b.gather(table, [layout, b.div(query, block), b.div(key, block)])
    inputs = [*reordered(node, 0, 1, 2, 3, 4).inputs, b.sub(node[8], 1), node[7]]
    inputs += [node.optional(9), node.optional(10), None, bias]
    return group_query_attention(b, replace(node, inputs=inputs))
