"""Products, softmax and the normalisations, as raised ops wherever there is one."""

from collections.abc import Iterable
from typing import Any

import torch

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.operators.indexing import as_vector
from tilewright.frontends.torch.registry import Call, lowers, typed
from tilewright.ir import composites
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder, Operand, normal_axis
from tilewright.ir.dtypes import working_type
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Size, product


@lowers("mm.default", "bmm.default", "_int_mm")
def matmul(b: Builder, call: Call, x: Node, y: Node) -> Node:
    return b.matmul(x, y, call.dtype)


@lowers("addmm.default", "addmv.default")
def add_matmul(
    b: Builder, call: Call, bias: Node, x: Node, y: Node, beta: Operand, alpha: Operand
) -> Node:
    dtype = call.working_type
    result = b.mul(b.matmul(x, y, dtype), typed(b, alpha, dtype))
    if beta == 0:
        return result
    bias = b.mul(b.cast(bias, dtype), typed(b, beta, dtype))
    return b.add(result, b.broadcast(bias, result.shape))


def affine(
    b: Builder, x: Node, scale: Node | None, bias: Node | None, axes: Iterable[int] | None = None
) -> Node:
    """`x * scale + bias` in the working type. Either may be absent, and they lie along `axes`."""
    x = b.cast(x, working_type(x.dtype))
    for function, y in (fn.MUL, scale), (fn.ADD, bias):
        if y:
            x = b.apply(function, x, b.broadcast(b.cast(y, x.dtype), x.shape, axes))
    return x


def linear(b: Builder, x: Node, weight: Node, bias: Node | None) -> Node:
    y = b.matmul(x, b.transpose(weight, (1, 0)), working_type(x.dtype))
    return b.cast(affine(b, y, None, bias), x.dtype)


@lowers("tilewright.linear")
def whole_linear(b: Builder, call: Call, x: Node, weight: Node, bias: Node | None) -> Node:
    rows = b.reshape(x, (product(x.shape[:-1]), x.shape[-1]))
    y = b.reshape(b.matmul(rows, b.transpose(weight, (1, 0)), call.working_type), call.shape)
    return affine(b, y, None, bias)


@lowers("_softmax", "_log_softmax")
def softmax(b: Builder, call: Call, x: Node, axis: int, *_: Any) -> Node:
    kind = composites.Softmax if call.name == "_softmax" else composites.LogSoftmax
    x = as_vector(b, b.cast(x, call.dtype))
    return b.reshape(b.emit(kind((normal_axis(axis, x.rank),)), x), call.shape)


def layer_normalized(b: Builder, x: Node, last: int, epsilon: float) -> Node:
    """Over the `last` axes, in the working type."""
    op = composites.LayerNorm(tuple(range(x.rank - last, x.rank)), epsilon)
    return b.emit(op, b.cast(x, working_type(x.dtype)))


@lowers("native_layer_norm")
def layer_norm(
    b: Builder, call: Call, x: Node, shape: list[Size], scale: Node, bias: Node, epsilon: float
) -> list[Node]:
    return [affine(b, layer_normalized(b, x, len(shape), epsilon), scale, bias)]


@lowers("_fused_rms_norm")
def rms_norm(
    b: Builder, call: Call, x: Node, shape: list[Size], scale: Node, epsilon: float | None
) -> list[Node]:
    if epsilon is None:
        epsilon = torch.finfo(getattr(torch, call.working_type.name)).eps
    op = composites.RmsNorm(tuple(range(x.rank - len(shape), x.rank)), epsilon)
    return [affine(b, b.emit(op, b.cast(x, call.working_type)), scale, None)]


@lowers("native_group_norm")
def group_norm(b: Builder, call: Call, x: Node, scale: Node, bias: Node, *rest: Any) -> list[Node]:
    *_, groups, epsilon = rest
    grouped = b.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    normal = b.reshape(layer_normalized(b, grouped, x.rank - 1, epsilon), x.shape)
    return [affine(b, normal, scale, bias, [1])]


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(
    b: Builder, call: Call, x: Node, scale: Node, bias: Node, mean: Node, variance: Node, *rest: Any
) -> list[Node]:
    *_, epsilon = rest
    deviation = b.apply(fn.SQRT, b.add(b.cast(variance, call.working_type), epsilon))
    factor = affine(b, b.div(1, deviation), scale, None)
    shift = affine(b, b.apply(fn.NEG, mean), factor, bias)
    return [affine(b, x, factor, shift, [1])]


@lowers("_native_batch_norm_legit.no_stats")
def batch_statistics_norm(
    b: Builder, call: Call, x: Node, scale: Node, bias: Node, *rest: Any
) -> list[Node]:
    """Instance norm arrives as this, with the batch folded into the channels."""
    op = composites.LayerNorm((0, *range(2, x.rank)), rest[-1])
    return [affine(b, b.emit(op, b.cast(x, call.working_type)), scale, bias, [1])]


@lowers("native_dropout", "_native_batch_norm_legit_functional")
def training_only(b: Builder, call: Call, *_: Any) -> None:
    raise UnsupportedError(f"{call.name} is for training: call the model's eval() first")
