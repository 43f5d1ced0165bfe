"""Scaled dot-product attention, and the fused layers that `torch.nn` uses in eval mode."""

import math
from dataclasses import replace
from typing import Any

from tilewright.frontends.torch.operators.layers import affine, layer_normalized, linear
from tilewright.frontends.torch.registry import Call, lowers, typed
from tilewright.ir import composites
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import BOOL, F64, working_type
from tilewright.ir.folding import scalar_of
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Shape, Size

_HEADS = (0, 2, 1, 3)
_PADDING_MASK = 1
"""The `mask_type` of a `[batch, keys]` mask. The others line up with the last axes."""


def _attention(
    b: Builder, q: Node, k: Node, masks: list[Node], scale: float | None = None
) -> tuple[composites.Attention, list[Node]]:
    """The op and its extra operands. A float mask is added, and a boolean one keeps the true."""
    dtype, s = working_type(q.dtype), Builder()
    root = b.apply(fn.SQRT, typed(b, q.shape[-1], F64))
    factor = typed(b, b.div(1, root) if scale is None else scale, dtype)
    known = scalar_of(factor)
    score = s.mul(s.input(dtype, ()), s.input(dtype, ()) if known is None else known)
    for mask in masks:
        value = s.input(mask.dtype, ())
        is_boolean = mask.dtype == BOOL
        score = (
            s.select(value, score, -math.inf) if is_boolean else s.add(score, s.cast(value, dtype))
        )
    extras = [factor, *masks] if known is None else masks
    op = composites.Attention(s.finish(score), q.dtype)
    return op, [b.broadcast(x, _score_shape(q, k)) for x in extras]


def _score_shape(q: Node, k: Node) -> Shape:
    return (*q.shape[:-1], k.shape[-2])


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def scaled_dot_product(
    b: Builder,
    call: Call,
    q: Node,
    k: Node,
    v: Node,
    dropout: float,
    is_causal: bool,
    mask: Node | None,
    scale: float | None,
) -> list[Node]:
    # Tracing leaves apart some sizes that must be equal, such as the lengths of two caches.
    k = b.conform(k, (q.shape[0], *k.shape[1:3], q.shape[3]))
    v = b.conform(v, (*k.shape[:3], v.shape[3]))
    scores = _score_shape(q, k)
    masks = [b.broadcast(mask, scores)] if mask else []
    if is_causal:
        masks.append(b.apply(fn.LE, b.iota(scores[2:], 1), b.iota(scores[2:], 0)))
    if q.shape[1] != k.shape[1]:
        groups = (q.shape[0], k.shape[1], q.shape[1] // k.shape[1])
        q = b.reshape(q, (*groups, *q.shape[2:]))
        k, v = (b.broadcast(x, (*groups, *x.shape[2:]), (0, 1, 3, 4)) for x in (k, v))
        masks = [b.reshape(b.broadcast(x, scores), _score_shape(q, k)) for x in masks]
    op, extras = _attention(b, q, k, masks, scale)
    op = replace(op, guarded=composites.Zeroing.MASKED_ROW) if mask else op
    return [b.reshape(b.emit(op, q, k, v, *extras), call.shape)]


def _multi_head(
    b: Builder,
    inputs: list[Node],
    heads: int,
    weights: list[Node],
    mask: Node | None,
    mask_type: int | None,
) -> tuple[Node, Node]:
    """The result, and each head's probabilities. Any mask hides the keys where it is not zero."""
    in_weight, in_bias, out_weight, out_bias = weights
    width = in_weight.shape[0] // 3

    def project(x: Node, part: int) -> Node:
        y = linear(b, x, *(b.slice(w, 0, part * width, width) for w in (in_weight, in_bias)))
        return b.transpose(b.reshape(y, (*y.shape[:2], heads, width // heads)), _HEADS)

    q, k, v = (project(x, part) for part, x in enumerate(inputs))
    if mask and mask_type == _PADDING_MASK and mask.rank == 2:
        mask = b.unsqueeze(mask, [1, 2])
    op, extras = _attention(b, q, k, [b.apply(fn.NOT, b.cast(mask, BOOL))] if mask else [])
    joined = b.transpose(b.emit(op, q, k, v, *extras), _HEADS)
    result = linear(b, b.reshape(joined, (*joined.shape[:2], width)), out_weight, out_bias)
    scores = op.adjusted(b, b.matmul(q, b.move_axis(k, -1, -2), working_type(q.dtype)), *extras)
    return result, b.emit(composites.Softmax((3,)), scores)


@lowers("_native_multi_head_attention")
def multi_head_attention(
    b: Builder, call: Call, q: Node, k: Node, v: Node, width: Size, heads: int, *rest: Any
) -> list[Node]:
    *weights, mask, wants_probabilities, averaged, mask_type = rest
    result, probabilities = _multi_head(b, [q, k, v], heads, weights, mask, mask_type)
    if not wants_probabilities:
        return [result, b.full([0], 0, q.dtype)]
    return [result, b.mean(probabilities, [1]) if averaged else probabilities]


@lowers("_transformer_encoder_layer_fwd")
def encoder_layer(b: Builder, call: Call, x: Node, width: Size, heads: int, *rest: Any) -> Node:
    projections, (uses_gelu, norm_first, epsilon) = list(rest[:4]), rest[4:7]
    first_norm, second_norm, widening, narrowing, masking = (
        rest[start : start + 2] for start in range(7, 17, 2)
    )

    def attend(x: Node) -> Node:
        return _multi_head(b, [x] * 3, heads, projections, *masking)[0]

    def feed_forward(x: Node) -> Node:
        x = linear(b, x, *widening)
        return linear(b, b.emit(composites.Gelu(), x) if uses_gelu else b.maximum(x, 0), *narrowing)

    def normalize(x: Node, scale: Node, bias: Node) -> Node:
        return b.cast(affine(b, layer_normalized(b, x, 1, epsilon), scale, bias), x.dtype)

    x = b.conform(x, (*x.shape[:-1], width))
    for block, norm in (attend, first_norm), (feed_forward, second_norm):
        x = (
            b.add(x, block(normalize(x, *norm)))
            if norm_first
            else normalize(b.add(x, block(x)), *norm)
        )
    return x
