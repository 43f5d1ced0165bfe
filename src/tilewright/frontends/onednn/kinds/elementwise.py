"""The kinds that compute each element from those at the same position."""

from collections.abc import Callable, Sequence

from tilewright.frontends.common.activations import (
    elu,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    mish,
    soft_plus,
)
from tilewright.frontends.onednn.call import Call, kind
from tilewright.ir import composites
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.graph import Node

_UNARY = {
    "Abs": fn.ABS,
    "Exp": fn.EXP,
    "Log": fn.LOG,
    "Round": fn.ROUND,
    "Sigmoid": fn.SIGMOID,
    "Sqrt": fn.SQRT,
    "Tanh": fn.TANH,
}

_BINARY = {
    "Add": fn.ADD,
    "Subtract": fn.SUB,
    "Multiply": fn.MUL,
    "Divide": fn.DIV,
    "Maximum": fn.MAX,
    "Minimum": fn.MIN,
}

_FORMULAS: dict[str, Callable[[Builder, Node, Call], Node]] = {
    "Clamp": lambda b, x, call: b.clamp(x, call.real("min"), call.real("max")),
    "Elu": lambda b, x, call: elu(b, x, call.real("alpha")),
    "HardSigmoid": lambda b, x, call: hard_sigmoid(b, x, call.real("alpha"), call.real("beta")),
    "HardSwish": lambda b, x, _: hard_swish(b, x),
    "LeakyReLU": lambda b, x, call: leaky_relu(b, x, call.real("alpha")),
    "Mish": lambda b, x, _: mish(b, x),
    "Pow": lambda b, x, call: b.apply(fn.POW, x, call.real("beta")),
    "Reciprocal": lambda b, x, _: b.div(1, x),
    "Square": lambda b, x, _: b.mul(x, x),
}


@kind(*_UNARY)
def unary(b: Builder, call: Call) -> Node:
    return b.apply(_UNARY[call.op.kind], *call.alike(b, *call.floats()))


@kind(*_FORMULAS)
def formula(b: Builder, call: Call) -> Node:
    return _FORMULAS[call.op.kind](b, call.widened(b)[0], call)


@kind("ReLU")
def relu(b: Builder, call: Call) -> Node:
    return b.maximum(call.operands[0], 0)


@kind("GELU")
def gelu(b: Builder, call: Call) -> Node:
    approximate = call.choice("mode", ["gelu_erf", "gelu_tanh"]) == "gelu_tanh"
    return b.emit(composites.Gelu(approximate), *call.alike(b, *call.operands))


@kind("SoftPlus")
def softplus(b: Builder, call: Call) -> Node:
    beta = call.real("beta", 1)
    return b.div(soft_plus(b, b.mul(call.widened(b)[0], beta)), beta)


@kind("PReLU", inputs=2)
def parametric_relu(b: Builder, call: Call) -> Node:
    x, slope = call.widened(b)
    by_channel = slope.rank == 1 and x.rank > 1 and call.flag("per_channel_broadcast", True)
    spread = b.broadcast(slope, x.shape, [call.channel_axis()] if by_channel else None)
    return leaky_relu(b, x, spread)


@kind("TypeCast")
def type_cast(b: Builder, call: Call) -> Node:
    return b.cast(call.floats()[0], call.dtype)


def _broadcast(b: Builder, call: Call, operands: Sequence[Node]) -> list[Node]:
    if call.choice("auto_broadcast", ["numpy", "none"]) == "numpy":
        return b.broadcast_together(*operands)
    return [b.conform(x, operands[0].shape) for x in operands]


def _pair(b: Builder, call: Call) -> list[Node]:
    """The last two operands, with one type and one shape."""
    return _broadcast(b, call, call.alike(b, *call.operands[-2:]))


@kind(*_BINARY, inputs=2)
def binary(b: Builder, call: Call) -> Node:
    return b.apply(_BINARY[call.op.kind], *_pair(b, call))


@kind("GreaterEqual", inputs=2)
def greater_equal(b: Builder, call: Call) -> Node:
    return b.apply(fn.LE, *reversed(_pair(b, call)))


@kind("SquaredDifference", inputs=2)
def squared_difference(b: Builder, call: Call) -> Node:
    difference = b.sub(*_broadcast(b, call, call.widened(b)))
    return b.mul(difference, difference)


@kind("Select", inputs=3)
def select(b: Builder, call: Call) -> Node:
    return b.select(*_broadcast(b, call, [call.operands[0], *_pair(b, call)]))
