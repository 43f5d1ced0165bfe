"""Writes the graph of any `Decoder`. Nodes are named after Transformers' modules."""

import math
from itertools import accumulate

import numpy as np

from tilewright.frontends.checkpoints.decoder import Decoder, Layer, Rotation
from tilewright.frontends.checkpoints.weights import Matrix, Weights
from tilewright.frontends.common.heads import Scores, merge_heads, rotate
from tilewright.frontends.signature import Declared, input_types
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.composites import RmsNorm
from tilewright.ir.dtypes import F32, I64, Array, DType
from tilewright.ir.graph import Graph, Node, expect
from tilewright.ir.program import Program
from tilewright.ir.sizes import ints, maximum
from tilewright.options import Shapes

_CACHES = ("key", "value")


def write_graph(decoder: Decoder, weights: Weights, shapes: Shapes) -> Program:
    """From `input_ids` and each layer's past keys and values, to `logits` and the present ones."""
    heads, shared = decoder.heads, decoder.key_heads
    expect(heads % shared == 0, f"its {heads} heads cannot share {shared} heads of keys evenly")
    caches = [f"{i}.{part}" for i in range(len(decoder.layers)) for part in _CACHES]
    cache = F32, ("batch", shared, "past", decoder.head_size)
    declared: dict[str, tuple[DType, Declared]] = {"input_ids": (I64, ("batch", "length"))}
    inputs = input_types(declared | {f"past_key_values.{x}": cache for x in caches}, shapes)
    b = Builder()
    ids, *past = (b.input(x.dtype, x.shape) for x in inputs.values())
    writer = _Writer(b.graph, decoder, weights, ids, past)
    b.finish(writer.logits(), *writer.present)
    weights.refuse_unused()
    metadata = {"architecture": decoder.family.architecture, "context": str(decoder.context)}
    return Program(b.graph, inputs, ["logits", *(f"present.{x}" for x in caches)], metadata)


class _Writer:
    def __init__(
        self, graph: Graph, decoder: Decoder, weights: Weights, ids: Node, past: list[Node]
    ) -> None:
        self._graph, self._weights, self._ids = graph, weights, ids
        self._decoder, self._family = decoder, decoder.family
        self._past, self._held = iter(past), past[0].shape[2]
        self._angles: dict[Rotation, tuple[Node, Node]] = {}
        self.present: list[Node] = []

    def logits(self) -> Node:
        decoder, total = self._decoder, self._held + self._ids.shape[1]
        problem = "the context is full: it holds <1> tokens, and this call needs <0>"
        Builder(self._graph).require_at_most(total, decoder.context, problem)
        table = self._weights.matrix("model.embed_tokens.weight", None, decoder.width)
        b = self._at("model.embed_tokens")
        x = table.rows(b, self._ids)
        if self._family.scales_embedding:
            x = b.mul(x, math.sqrt(decoder.width))
        for number, layer in enumerate(decoder.layers):
            x = self._layer(f"model.layers.{number}", layer, x)
        if "lm_head.weight" in self._weights or not decoder.may_tie:
            table = self._weights.matrix("lm_head.weight", len(table.data), decoder.width)
        b = self._at("lm_head")
        x = table.product(b, self._norm("model.norm", x))
        cap = decoder.logit_cap
        return b.mul(b.apply(fn.TANH, b.div(x, cap)), cap) if cap else x

    def _at(self, module: str) -> Builder:
        return Builder(self._graph, (module,))

    def _layer(self, name: str, layer: Layer, x: Node) -> Node:
        b, after_attention = self._at(name), f"{name}.post_attention_layernorm"
        y = self._attention(f"{name}.self_attn", layer, self._norm(f"{name}.input_layernorm", x))
        if not self._family.norms_results:
            x = b.add(x, y)
            return b.add(x, self._mlp(f"{name}.mlp", self._norm(after_attention, x)))
        x = b.add(x, self._norm(after_attention, y))
        y = self._mlp(f"{name}.mlp", self._norm(f"{name}.pre_feedforward_layernorm", x))
        return b.add(x, self._norm(f"{name}.post_feedforward_layernorm", y))

    def _mlp(self, name: str, x: Node) -> Node:
        b, width = self._at(name), self._decoder.mlp_width
        if self._family.fuses_products:
            gate, up = self._fused(f"{name}.gate_up_proj", x, [width, width])
        else:
            gate, up = (self._linear(f"{name}.{part}_proj", x, width) for part in ("gate", "up"))
        gated = b.mul(b.emit(self._family.activation, gate), up)
        return self._linear(f"{name}.down_proj", gated, self._decoder.width)

    def _attention(self, name: str, layer: Layer, x: Node) -> Node:
        b, decoder = self._at(name), self._decoder
        q, k, v = self._heads(name, layer, x)
        if self._family.norms_heads:
            q, k = self._norm(f"{name}.q_norm", q), self._norm(f"{name}.k_norm", k)
        q, k = (rotate(b, y, *self._cos_and_sin(layer.rotation), False, 1) for y in (q, k))
        q, k, v = (b.move_axis(y, 2, 1) for y in (q, k, v))
        k, v = (b.concat([next(self._past), y], 2) for y in (k, v))
        self.present += k, v
        reach = layer.window - 1 if layer.window and layer.window < decoder.context else -1
        unseen = maximum(self._held - reach, 0) if reach >= 0 else 0
        k, v = (b.slice(y, 2, unseen, y.shape[2] - unseen) for y in (k, v))
        scores = Scores(b, q, k, decoder.score_scale)
        scores.keep_window(self._held - unseen, reach, 0)
        return self._linear(f"{name}.o_proj", merge_heads(b, scores.weigh(v)), decoder.width)

    def _heads(self, name: str, layer: Layer, x: Node) -> list[Node]:
        """Q, K and V, as `[batch, length, heads, size]`."""
        decoder, pairs = self._decoder, len(layer.rotation.frequencies)
        counts, size = [decoder.heads, decoder.key_heads, decoder.key_heads], decoder.head_size
        expect(0 < 2 * pairs <= size, f"{2 * pairs} elements of a head of {size} cannot be rotated")
        if self._family.fuses_products:
            parts = self._fused(f"{name}.qkv_proj", x, [n * size for n in counts])
        else:
            order = np.r_[0 : 2 * pairs : 2, 1 : 2 * pairs : 2, 2 * pairs : size]
            orders = [order if self._family.interleaves_pairs else None] * 2 + [None]
            parts = [
                self._linear(f"{name}.{part}_proj", x, n * size, order)
                for part, n, order in zip("qkv", counts, orders, strict=True)
            ]
        b, tokens = self._at(name), x.shape[:2]
        return [b.reshape(y, (*tokens, n, size)) for y, n in zip(parts, counts, strict=True)]

    def _cos_and_sin(self, rotation: Rotation) -> tuple[Node, Node]:
        if rotation not in self._angles:
            turns, b = rotation.frequencies, self._at("model.rotary_emb")
            expect(bool(np.isfinite(turns).all()), "its rotary frequencies are not finite")
            positions = b.cast(b.add(b.iota((1, self._ids.shape[1], 1), 1), self._held), F32)
            angles = b.mul(positions, b.constant(turns, F32))
            cos, sin = (b.mul(b.apply(f, angles), rotation.magnitude) for f in (fn.COS, fn.SIN))
            self._angles[rotation] = cos, sin
        return self._angles[rotation]

    def _norm(self, name: str, x: Node) -> Node:
        b, (size,) = self._at(name), ints(x.shape[-1:])
        scale = self._weights.vector(f"{name}.weight", size) + F32.type(self._family.norm_offset)
        return b.mul(b.emit(RmsNorm((x.rank - 1,), self._decoder.epsilon), x), b.constant(scale))

    def _linear(self, name: str, x: Node, width: int, order: Array | None = None) -> Node:
        """With `order`, the results are in groups of that length, and each is put in that order."""
        b, matrix = self._at(name), self._matrix(name, x, width)
        rows: slice | Array = slice(None)
        if order is not None:
            rows = np.arange(width).reshape(-1, len(order))[:, order].ravel()
        y = matrix.part(rows).product(b, x)
        if f"{name}.bias" not in self._weights:
            return y
        return b.add(y, b.constant(self._weights.vector(f"{name}.bias", width)[rows]))

    def _fused(self, name: str, x: Node, widths: list[int]) -> list[Node]:
        """Products whose matrices are stored one below another."""
        matrix, ends = self._matrix(name, x, sum(widths)), accumulate(widths)
        parts = (matrix.part(slice(end - n, end)) for n, end in zip(widths, ends, strict=True))
        return [part.product(self._at(name), x) for part in parts]

    def _matrix(self, name: str, x: Node, width: int) -> Matrix:
        (depth,) = ints(x.shape[-1:])
        return self._weights.matrix(f"{name}.weight", width, depth)
