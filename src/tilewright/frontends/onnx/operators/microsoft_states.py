"""The layers of decoders that keep a state of a fixed size, in the place of a growing cache."""

from tilewright.errors import UnsupportedError
from tilewright.frontends.common.activations import soft_plus
from tilewright.frontends.common.convolution import as_filters, convolve, with_bias
from tilewright.frontends.common.heads import cut
from tilewright.frontends.common.shapes import repeat
from tilewright.frontends.common.sliding import Slide, channels_first, channels_last
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.microsoft import (
    add_all,
    microsoft,
    refuse_options,
    reordered,
    standard,
)
from tilewright.frontends.onnx.operators.ragged import Ragged, latest
from tilewright.ir import composites
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, I64
from tilewright.ir.graph import Node, expect
from tilewright.ir.regions import Region, Trip, loop
from tilewright.ir.sizes import Size, Symbol, maximum, product

_SPECULATION = ["state_window", "state_update_capacity"]
_RULES = ["gated_delta", "linear", "gated", "delta"]


def _convolve_causally(
    b: Builder, node: OnnxNode, x: Node, bias: Node | None, past: Node | None, ragged: Ragged | None
) -> list[Node]:
    """The input, the past and both results are `[batch, length, channels]`."""
    refuse_options(node, {}, [*_SPECULATION, "state_length", "input_channels"])
    w, dilation, (batch, _, channels) = node[1], node.integer("dilation", 1), x.shape
    groups = w.shape[0]
    if w.rank != 3 or not isinstance(groups, int):
        raise UnsupportedError("its filters must have one spatial axis and a fixed number")
    held = (w.shape[2] - 1) * dilation
    shape = (batch, held, channels)
    history = b.concat([b.conform(past, shape) if past else b.full(shape, 0, x.dtype), x], 1)
    slide = Slide(history.shape[1], w.shape[2], 1, dilation, 0, 0)
    y = with_bias(b, convolve(b, history, as_filters(b, w), [slide], groups, F32), bias, F32)
    if node.choice("activation", ["none", "silu", "swish"]) != "none":
        y = b.emit(composites.Silu(), y)
    return [b.cast(b.conform(y, x.shape), x.dtype), latest(b, history, held, ragged)]


@microsoft("CausalConvWithState")
def causal_conv(b: Builder, node: OnnxNode) -> list[Node]:
    is_last = node.flag("channels_last")

    def by_rows(x: Node) -> Node:
        return (
            b.reshape(x, (*x.shape[:2], product(x.shape[2:]))) if is_last else channels_last(b, x)
        )

    def as_given(x: Node) -> Node:
        return b.reshape(x, (*x.shape[:2], *node[0].shape[2:])) if is_last else channels_first(b, x)

    past = node.optional(3) and by_rows(node[3])
    return [
        *map(as_given, _convolve_causally(b, node, by_rows(node[0]), node.optional(2), past, None))
    ]


@microsoft("VarlenCausalConvWithState")
def ragged_causal_conv(b: Builder, node: OnnxNode) -> list[Node]:
    refuse_options(node, {6: "kernel_delta"})
    ragged, past = Ragged(b, node[2]), channels_last(b, node[4])
    y, state = _convolve_causally(b, node, ragged.padded(node[0]), node.optional(3), past, ragged)
    return [ragged.packed(y, node[0]), channels_first(b, state)]


def _recur(
    b: Builder, node: OnnxNode, qkv: list[Node], decay: Node | None, beta: Node | None, state: Node
) -> list[Node]:
    """The results and the last state, which is `[batch, heads, key size, value size]`.

    Operands are `[batch, length, heads, size]`. Neighbouring heads share those of which there are
    fewer. A token whose key and decay are 0 leaves the state as it is.
    """
    refuse_options(node, {}, _SPECULATION)
    rule, (batch, heads, depth, width) = node.choice("update_rule", _RULES), state.shape
    decay, beta = (x if part in rule else None for x, part in ((decay, "gated"), (beta, "delta")))
    expect(bool(decay) + bool(beta) == ("gated" in rule) + ("delta" in rule), "it lacks a gate")
    length, readers = qkv[0].shape[1], maximum(qkv[0].shape[2], heads)
    scale = node.real("scale", 0) or b.div(1, b.apply(fn.SQRT, b.sizes(depth, F32)))

    def advance(b: Region, time: Symbol, carried: list[Node]) -> Trip:
        def now(x: Node, count: Size = heads) -> Node:
            x = b.cast(b.index(b.capture(x), 1, time), F32)
            return repeat(b, x, 1, count // x.shape[1])

        (state,), k, v = carried, b.unsqueeze(now(qkv[1]), [3]), b.unsqueeze(now(qkv[2]), [2])
        if decay:
            state = b.mul(state, b.unsqueeze(b.apply(fn.EXP, now(decay)), [3]))
        if beta:
            v = b.mul(b.sub(v, b.sum(b.mul(state, k), [2], keep=True)), b.unsqueeze(now(beta), [3]))
        state = b.conform(b.add(state, b.mul(k, v)), carried[0].shape)
        q = b.reshape(now(qkv[0], readers), (batch, heads, readers // heads, depth, 1))
        y = b.sum(b.mul(q, b.unsqueeze(state, [2])), [3])
        return Trip([state], [b.reshape(y, (batch, readers, width))])

    last, ys = loop(b, length, [b.cast(state, F32)], advance)
    return [b.cast(b.mul(b.move_axis(ys, 0, 1), scale), node[0].dtype), b.cast(last, state.dtype)]


def _in_heads(b: Builder, x: Node, heads: Size) -> Node:
    return b.reshape(x, (*x.shape[:-1], heads, x.shape[-1] // heads))


@microsoft("LinearAttention")
def linear_attention(b: Builder, node: OnnxNode) -> list[Node]:
    heads, q = node.integer("kv_num_heads"), _in_heads(b, node[0], node.integer("q_num_heads"))
    k, v = _in_heads(b, node[1], node[1].shape[-1] // q.shape[3]), _in_heads(b, node[2], heads)
    shape = (q.shape[0], heads, q.shape[3], v.shape[3])
    state = b.conform(node.optional(3) or b.full(shape, 0, q.dtype), shape)
    decay = node.optional(4) and _in_heads(b, node[4], heads)
    beta = node.optional(5) and b.unsqueeze(node[5], [3])
    y, last = _recur(b, node, [q, k, v], decay, beta, state)
    return [b.reshape(y, (*y.shape[:2], y.shape[2] * y.shape[3])), last]


def _decay(b: Builder, node: OnnxNode, x: Node) -> Node:
    """The logarithm of the decay, from an operand that is `[…, heads, 1 or key size]`."""
    kind = node.choice("gate_activation", ["none", "softplus", "qwen", "sigmoid", "kda"])
    if kind == "none":
        return x
    heads = x.shape[-2]
    rate = b.apply(fn.EXP, b.reshape(node[7], (heads, 1)))
    x = b.add(b.cast(x, F32), b.reshape(node[8], (heads, node[8].type.count // heads)))
    if kind in ("softplus", "qwen"):
        return b.apply(fn.NEG, b.mul(rate, soft_plus(b, x)))
    return b.mul(b.apply(fn.SIGMOID, b.mul(rate, x)), node.real("gate_lower_bound", -5))


def _unit_length(b: Builder, x: Node) -> Node:
    x = b.cast(x, F32)
    return b.div(x, b.apply(fn.SQRT, b.add(b.sum(b.mul(x, x), [-1], keep=True), 1e-12)))


@microsoft("GatedDeltaNet")
def gated_delta_net(b: Builder, node: OnnxNode) -> list[Node]:
    """Its tokens are on one axis or two, and its state has the values' axis first."""
    if node.optional(1):
        q, k, v = node[0], node[1], node[2]
    else:
        _, heads, width, depth = node[6].shape
        shared = (node[0].shape[-1] - heads * width) // 2
        q, k, v = filter(None, cut(b, node[0], [shared, shared, heads * width]))
        q, k, v = *(_in_heads(b, x, shared // depth) for x in (q, k)), _in_heads(b, v, heads)
    if node.flag("qk_l2_norm"):
        q, k = _unit_length(b, q), _unit_length(b, k)
    decay, beta = (x and b.unsqueeze(x, range(x.rank, q.rank)) for x in map(node.optional, (4, 5)))
    if beta and node.choice("beta_activation", ["none", "sigmoid"]) == "sigmoid":
        beta = b.apply(fn.SIGMOID, b.cast(beta, F32))
    ragged = Ragged(b, node[3]) if node.optional(3) else None
    batch = ragged.batch if ragged else q.shape[0] if q.rank == 4 else node[6].shape[0]

    def by_items(x: Node) -> Node:
        if ragged or x.rank == 4:
            return ragged.padded(x) if ragged else x
        return b.reshape(x, (batch, x.shape[0] // batch, *x.shape[1:]))

    shape = (batch, *v.shape[-2:], q.shape[-1])
    state = b.move_axis(b.conform(node.optional(6) or b.full(shape, 0, F32), shape), 3, 2)
    decay, beta = decay and by_items(_decay(b, node, decay)), beta and by_items(beta)
    y, last = _recur(b, node, [*map(by_items, (q, k, v))], decay, beta, state)
    return [ragged.packed(y, v) if ragged else b.reshape(y, v.shape), b.move_axis(last, 3, 2)]


@microsoft("LinearAttentionGate")
def linear_attention_gate(b: Builder, node: OnnxNode) -> list[Node | None]:
    decay = b.mul(soft_plus(b, b.add(b.cast(node[0], F32), node[1])), node[2])
    return [b.cast(decay, node[0].dtype), node.optional(3) and b.apply(fn.SIGMOID, node[3])]


def _hash_ngrams(
    b: Builder, node: OnnxNode, ids: Node, segments: Node | None, ragged: Ragged | None
) -> list[Node]:
    """The hashes, and the last ids. `node` has the inputs of `NGramHashMapping`.

    `segments` has an id for each place of the past too. A run of tokens does not reach back into
    another segment, nor past the end of a text.
    """
    refuse_options(node, {}, _SPECULATION)
    size, (batch, length) = node.integer("max_ngram_size"), ids.shape
    held, end = size - 1, node.optional(5) and b.reshape(node[5], ())
    filler = end or b.constant(node.integer("pad_id"), ids.dtype)
    history = b.concat([node.optional(3) or b.broadcast(filler, (batch, held)), ids], 1)
    is_cut, mixes = b.constant(False), [b.mul(ids, b.take(node[1], b.sizes(0), 0))]
    for back in range(1, size):
        earlier = b.slice(history, 1, held - back, length)
        if end and node.flag("reset_on_eos"):
            is_cut = b.apply(fn.OR, is_cut, b.apply(fn.EQ, earlier, end))
        if segments:
            same = b.apply(fn.EQ, *(b.slice(segments, 1, held - back + i, length) for i in (0, 1)))
            is_cut = b.apply(fn.OR, is_cut, b.apply(fn.NOT, same))
        term = b.mul(b.select(is_cut, filler, earlier), b.take(node[1], b.sizes(back), 0))
        mixes.append(b.apply(fn.XOR, mixes[-1], term))
    mixed = b.concat([b.unsqueeze(x, [2]) for x in mixes[1:]], 2)
    mixed = repeat(b, mixed, 2, node.integer("n_head_per_ngram"))
    hashes = add_all(b, standard(b, node, "Mod", mixed, node[2]), node.optional(4))
    return [hashes, latest(b, history, held, ragged)]


def _with_past(b: Builder, node: OnnxNode, segments: Node, past: Node | None) -> Node:
    """With no ids for the past, it belongs to the first segment."""
    shape = (segments.shape[0], node.integer("max_ngram_size") - 1)
    first = b.gather(segments, b.indices_along(b.full(shape, 0, I64), 1))
    return b.concat([past or first, segments], 1)


@microsoft("NGramHashMapping")
def ngram_hashes(b: Builder, node: OnnxNode) -> list[Node]:
    segments = node.optional(6) and _with_past(b, node, node[6], None)
    return _hash_ngrams(b, node, node[0], segments, None)


@microsoft("VarlenNGramHashMapping")
def ragged_ngram_hashes(b: Builder, node: OnnxNode) -> list[Node | None]:
    ragged, held = Ragged(b, node[3]), node.integer("max_ngram_size") - 1
    segments = node.optional(7) and _with_past(b, node, ragged.padded(node[7]), node.optional(8))
    plain = reordered(node, 0, 1, 2, 4, 5, 6)
    hashes, ids = _hash_ngrams(b, plain, ragged.padded(node[0]), segments, ragged)
    return [ragged.packed(hashes, node[0]), ids, segments and latest(b, segments, held, ragged)]
