"""ONNX Runtime's mixtures of experts, and their routers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.common.experts import by_expert
from tilewright.frontends.common.quantization import spread, unpacked
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.microsoft import add_all, microsoft, refuse_options
from tilewright.ir import composites, ops
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import BOOL, F32
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, expect
from tilewright.ir.regions import Region
from tilewright.ir.sizes import Size, minimum, product

Projection: TypeAlias = Callable[[Region, Size, int, Node], Node | None]
"""`(b, expert, layer, x)` applies layer 0, 1 or 2 of an expert, if the node has that layer."""

_JITTER = 0.01
"""Fixed in ONNX Runtime, at the value that Phi-3.5-MoE was trained with."""


def _best(b: Builder, scores: Node, count: Size) -> Node:
    b.require_at_most(count, scores.shape[-1], "<0> are to be chosen among <1>")
    return b.emit(ops.ArgSort(scores.rank - 1, True, count), scores)


def _at(b: Builder, x: Node, chosen: Node) -> Node:
    return b.gather(x, b.indices_along(chosen, -1))


def _mixed_sparsely(b: Builder, logits: Node, chosen: Node) -> Node:
    """Each choice competes only with the later ones whose logits are nearly as high."""
    peaks, others = b.unsqueeze(_at(b, logits, chosen), [2]), b.unsqueeze(logits, [1])
    gaps = b.sub(peaks, others)
    is_far = b.apply(fn.LT, 2 * _JITTER, b.div(gaps, b.maximum(b.apply(fn.ABS, others), peaks)))
    is_choice = b.apply(fn.EQ, b.iota(gaps.shape, 2), b.unsqueeze(chosen, [2]))
    is_taken = b.apply(fn.XOR, b.emit(ops.Scan(Combiner.MAXIMUM, 1), is_choice), is_choice)
    terms = b.select(b.apply(fn.OR, is_far, is_taken), 0, b.apply(fn.EXP, b.apply(fn.NEG, gaps)))
    return b.div(1, b.sum(terms, [2]))


def _route(b: Builder, node: OnnxNode, given: Node | None) -> tuple[Node, Node]:
    """The experts of each token and their weights, both `[tokens, k]`."""
    logits = b.cast(node[1], F32)
    logits = b.reshape(logits, (product(logits.shape[:-1]), logits.shape[-1]))
    chosen = _best(b, logits, node.integer("k", 1))
    if node.flag("use_sparse_mixer"):
        return chosen, _mixed_sparsely(b, logits, chosen)
    weights = _at(
        b, b.cast(given, F32) if given else b.emit(composites.Softmax((1,)), logits), chosen
    )
    # On a CPU, ONNX Runtime's QMoE normalises the weights that it computes, whatever it is told.
    if node.flag("normalize_routing_weights") or (node.op_type == "QMoE" and given is None):
        total = b.sum(weights, [1], keep=True)
        weights = b.div(weights, b.select(b.apply(fn.EQ, total, 0), 1, total))
    return chosen, weights


def _gated(b: Builder, node: OnnxNode, kind: str, gate: Node, linear: Node) -> Node:
    if kind == "geglu":
        return b.mul(b.emit(composites.Gelu(approximate=True), gate), linear)
    limit, is_late = node.real("swiglu_limit", math.inf), node.flag("swiglu_limit_after_activation")
    gate = gate if is_late else b.minimum(gate, limit)
    gate = b.mul(gate, b.apply(fn.SIGMOID, b.mul(gate, node.real("activation_alpha", 1))))
    linear = b.add(b.clamp(linear, -limit, limit), node.real("activation_beta", 0))
    return b.mul(b.minimum(gate, limit) if is_late else gate, linear)


def _activated(b: Builder, node: OnnxNode, x: Node, linear: Node | None) -> Node:
    """A gated kind takes its linear part from the third layer, or else from `x` too."""
    kinds = ["relu", "relu2", "gelu", "silu", "identity", "swiglu", "geglu"]
    kind, half = node.choice("activation_type", kinds), x.shape[1] // 2
    if kind.endswith("glu"):
        if linear:
            return _gated(b, node, kind, x, linear)
        second, step = (half, 1) if node.integer("swiglu_fusion", 0) == 2 else (1, 2)
        return _gated(b, node, kind, *(b.slice(x, 1, i, half, step) for i in (0, second)))
    if kind.startswith("relu"):
        x = b.maximum(x, 0)
        x = b.mul(x, x) if kind == "relu2" else x
    elif kind != "identity":
        x = b.emit(composites.Gelu(approximate=True) if kind == "gelu" else composites.Silu(), x)
    return b.mul(x, linear) if linear else x


def _mix(b: Builder, node: OnnxNode, project: Projection, given: Node | None = None) -> Node:
    chosen, weights = _route(b, node, given)
    (tokens, k), experts, width = chosen.shape, node[1].shape[-1], node[0].shape[-1]
    x, pairs = b.cast(b.reshape(node[0], (tokens, width)), F32), tokens * k
    flat = b.reshape(chosen, [pairs])
    order = b.emit(ops.ArgSort(0, False), flat)

    def apply(b: Region, expert: Size, start: Size, count: Size) -> Node:
        rows = b.take(b.capture(x), b.div(b.slice(b.capture(order), 0, start, count), k), 0)
        inner = project(b, expert, 0, rows)
        y = inner and project(b, expert, 1, _activated(b, node, inner, project(b, expert, 2, rows)))
        if y is None:
            raise Error("its experts lack a layer")
        return y

    results, slots = by_expert(b, b.take(flat, order, 0), experts, width, apply)
    slots = b.reshape(b.scatter(b.iota([pairs], 0), [order], slots), chosen.shape)
    results = b.take(results, slots, 0)
    mixed = b.sum(b.mul(results, b.unsqueeze(weights, [2])), [1])
    return b.cast(b.reshape(mixed, node[0].shape), node[0].dtype)


def _in_new_shapes(b: Builder, node: OnnxNode, bits: Mapping[int, int]) -> OnnxNode:
    """`bits` has the bits of a weight for the position of each layer, or 0 if it is not packed.

    Older files declare `[experts, inputs, outputs]` for the bytes of `[experts, outputs, inputs]`.
    """
    per_byte = {i: 8 // n if n else 1 for i, n in bits.items()}
    first, second, _ = bits
    expect(node[first].rank == node[second].rank == 3, "its weights do not have three axes")
    width, (_, rows, columns) = node[0].shape[-1], node[second].shape
    inner = columns * per_byte[second]
    if rows == inner:  # Only a first layer that is twice as wide can tell.
        is_old = node[first].shape[1] * 2 == node[first].shape[2] * per_byte[first]
    else:
        is_old = inner == width
    inputs = list(node.inputs)
    for i, n in per_byte.items():
        if is_old and (w := node.optional(i)):
            inputs[i] = b.reshape(w, (w.shape[0], w.shape[2] * n, w.shape[1] // n))
    return replace(node, inputs=inputs)


def _of_expert(b: Region, node: OnnxNode, expert: Size, position: int) -> Node | None:
    """An expert's part of an operand. A matrix is turned, to make a row of outputs one load."""
    if node.optional(position) is None:
        return None
    whole = b.capture(node[position])
    whole = b.conform(whole, (node[1].shape[-1], *whole.shape[1:]))
    return b.index(b.transpose(whole, (0, 2, 1)) if whole.rank == 3 else whole, 0, expert)


@microsoft("MoE")
def mixture_of_experts(b: Builder, node: OnnxNode) -> Node:
    node = _in_new_shapes(b, node, dict.fromkeys((2, 4, 6), 0))

    def project(b: Region, expert: Size, layer: int, x: Node) -> Node | None:
        w, bias = (_of_expert(b, node, expert, 2 * layer + i) for i in (2, 3))
        return w and add_all(b, b.matmul(x, w, F32), bias and b.cast(bias, F32))

    return _mix(b, node, project)


def _dequantized(b: Builder, packed: Node, bits: int, scale: Node, zero: Node | None) -> Node:
    """`[inputs, outputs]`, under a scale for each output, or for each block of its inputs."""
    values = b.cast(unpacked(b, packed, 0, bits), F32)
    zero = unpacked(b, zero, 0, bits, scale.shape[0]) if zero else b.constant(1 << bits - 1)
    zero, scale = (_for_each_weight(b, x, values) for x in (zero, scale))
    return b.mul(b.sub(values, zero), scale)


def _for_each_weight(b: Builder, parameter: Node, weights: Node) -> Node:
    if parameter.rank < 2:
        return b.cast(parameter, F32)
    block = weights.shape[0] // parameter.shape[0]
    if not isinstance(block, int):
        raise UnsupportedError("the sizes of its weights must be fixed")
    return spread(b, b.cast(parameter, F32), weights, 0, block)


@microsoft("QMoE")
def quantized_mixture_of_experts(b: Builder, node: OnnxNode) -> Node:
    kind = node.text("quant_type", "int")
    if kind != "int":
        raise UnsupportedError(f"weights of the type '{kind}' cannot be compiled")
    refuse_options(node, {}, ["weights_prepacked"])
    usual = node.integer("expert_weight_bits", 4)
    bits = [node.integer(f"fc{layer}_expert_weight_bits", usual) for layer in (1, 2, 3)]
    if odd := {*bits} - {2, 4, 8}:
        raise UnsupportedError(f"its weights have {min(odd)} bits, not 2, 4 or 8")
    node = _in_new_shapes(b, node, dict(zip((2, 5, 8), bits, strict=True)))

    def project(b: Region, expert: Size, layer: int, x: Node) -> Node | None:
        part = partial(_of_expert, b, node, expert)
        packed, scale, bias = (part(3 * layer + i) for i in (2, 3, 4))
        if packed is None or scale is None:
            return None
        w = _dequantized(b, packed, bits[layer], scale, part(11 + layer))
        return add_all(b, b.matmul(x, w), bias and b.cast(bias, F32))

    return _mix(b, node, project, node.optional(14))


@microsoft("MoEGroupRouter")
def route_by_groups(b: Builder, node: OnnxNode) -> list[Node | None]:
    """DeepSeek's router, which chooses the best groups and then the best experts within them."""
    logits = b.matmul(node[0], b.transpose(node[2], (1, 0)), F32) if node.optional(2) else node[0]
    tokens, experts, groups = (
        product(logits.shape[:-1]),
        logits.shape[-1],
        node.integer("n_group", 1),
    )
    weights = b.apply(fn.SIGMOID, b.cast(b.reshape(logits, (tokens, experts)), F32))
    scores = b.add(weights, node[1])
    if not node.wants(0):
        return [None, scores, weights]

    def among_best(x: Node, count: int) -> Node:
        chosen = _best(b, x, count)
        flags = b.full(chosen.shape, True, BOOL)
        return b.scatter(b.full(x.shape, False, BOOL), b.indices_along(chosen, -1), flags)

    grouped = b.reshape(scores, (tokens, groups, experts // groups))
    leaders = _best(b, grouped, minimum(node.integer("group_topk", 2), experts // groups))
    is_open = among_best(b.sum(_at(b, grouped, leaders), [2]), node.integer("topk_group", 1))
    eligible = b.reshape(b.select(b.unsqueeze(is_open, [2]), grouped, -math.inf), scores.shape)
    logarithms = b.apply(fn.LOG, b.maximum(weights, 1e-20))
    is_chosen = among_best(eligible, node.integer("top_k"))
    return [
        b.cast(b.select(is_chosen, logarithms, node.real("router_sentinel", -1e4)), node[0].dtype)
    ]
