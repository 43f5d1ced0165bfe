"""ONNX's activation operators."""

from collections.abc import Callable
from functools import wraps
from typing import TypeAlias

from tilewright.frontends.common.activations import (
    elu,
    hard_sigmoid,
    hard_swish,
    if_negative,
    leaky_relu,
    mish,
    soft_plus,
)
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import composites
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F64, FLOATS, working_type
from tilewright.ir.graph import Node

Formula: TypeAlias = Callable[[Builder, Node, OnnxNode], Node]


def activation(name: str) -> Callable[[Formula], Formula]:
    """Registers a formula, which sees its operand as f32 or f64 and is rounded once."""

    def register(formula: Formula) -> Formula:
        @operator(name)
        @wraps(formula)
        def apply(b: Builder, node: OnnxNode) -> Node:
            x = node[0]
            wide = b.cast(x, working_type(x.dtype) if x.dtype in FLOATS else F64)
            return b.cast(formula(b, wide, node), x.dtype)

        return formula

    return register


@operator("Relu")
def relu(b: Builder, node: OnnxNode) -> Node:
    return b.maximum(node[0], 0)


@operator("PRelu")
def parametric_relu(b: Builder, node: OnnxNode) -> Node:
    x = node[0]
    return leaky_relu(b, x, b.broadcast(node[1], x.shape))


@operator("Gelu")
def gelu(b: Builder, node: OnnxNode) -> Node:
    approximate = node.choice("approximate", ["none", "tanh"]) == "tanh"
    return b.emit(composites.Gelu(approximate), node[0])


@operator("Swish")
def swish(b: Builder, node: OnnxNode) -> Node:
    alpha = node.real("alpha", 1)
    if alpha == 1:
        return b.emit(composites.Silu(), node[0])
    return b.in_working_type(node[0], lambda x: b.mul(x, b.apply(fn.SIGMOID, b.mul(x, alpha))))


@activation("LeakyRelu")
def _leaky_relu(b: Builder, x: Node, node: OnnxNode) -> Node:
    return leaky_relu(b, x, node.real("alpha", 0.01))


@activation("ThresholdedRelu")
def _thresholded_relu(b: Builder, x: Node, node: OnnxNode) -> Node:
    return b.select(b.apply(fn.LT, node.real("alpha", 1), x), x, 0)


@activation("Elu")
def _elu(b: Builder, x: Node, node: OnnxNode) -> Node:
    return elu(b, x, node.real("alpha", 1))


@activation("Selu")
def _selu(b: Builder, x: Node, node: OnnxNode) -> Node:
    unscaled = elu(b, x, node.real("alpha", 1.67326319217681884765625))
    return b.mul(unscaled, node.real("gamma", 1.05070102214813232421875))


@activation("Celu")
def _celu(b: Builder, x: Node, node: OnnxNode) -> Node:
    alpha = node.real("alpha", 1)
    return if_negative(b, x, b.mul(b.apply(fn.EXPM1, b.div(x, alpha)), alpha))


@activation("HardSigmoid")
def _hard_sigmoid(b: Builder, x: Node, node: OnnxNode) -> Node:
    return hard_sigmoid(b, x, node.real("alpha", 0.2), node.real("beta", 0.5))


@activation("HardSwish")
def _hard_swish(b: Builder, x: Node, node: OnnxNode) -> Node:
    return hard_swish(b, x)


@activation("Softplus")
def _softplus(b: Builder, x: Node, node: OnnxNode) -> Node:
    return soft_plus(b, x)


@activation("Softsign")
def _softsign(b: Builder, x: Node, node: OnnxNode) -> Node:
    return b.div(x, b.add(b.apply(fn.ABS, x), 1))


@activation("Mish")
def _mish(b: Builder, x: Node, node: OnnxNode) -> Node:
    return mish(b, x)


@activation("Shrink")
def _shrink(b: Builder, x: Node, node: OnnxNode) -> Node:
    limit, bias = node.real("lambd", 0.5), node.real("bias", 0)
    upper = b.select(b.apply(fn.LT, limit, x), b.sub(x, bias), 0)
    return b.select(b.apply(fn.LT, x, -limit), b.add(x, bias), upper)
