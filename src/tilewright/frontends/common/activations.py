"""Activation functions. Each keeps NaN, and is accurate in both tails."""

from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder, Operand
from tilewright.ir.graph import Node


def if_negative(b: Builder, x: Node, negative: Operand) -> Node:
    return b.select(b.apply(fn.LT, x, 0), negative, x)


def soft_plus(b: Builder, x: Node) -> Node:
    tail = b.apply(fn.EXP, b.apply(fn.NEG, b.apply(fn.ABS, x)))
    return b.add(b.maximum(x, 0), b.apply(fn.LOG1P, tail))


def hard_sigmoid(b: Builder, x: Node, alpha: float, beta: float) -> Node:
    return b.clamp(b.add(b.mul(x, alpha), beta), 0, 1)


def hard_swish(b: Builder, x: Node) -> Node:
    return b.mul(x, hard_sigmoid(b, x, 1 / 6, 0.5))


def mish(b: Builder, x: Node) -> Node:
    return b.mul(x, b.apply(fn.TANH, soft_plus(b, x)))


def leaky_relu(b: Builder, x: Node, slope: Operand) -> Node:
    return if_negative(b, x, b.mul(x, slope))


def elu(b: Builder, x: Node, alpha: Operand) -> Node:
    return if_negative(b, x, b.mul(b.apply(fn.EXPM1, x), alpha))
