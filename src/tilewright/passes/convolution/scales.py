"""Folds what scales a convolution's channels, such as a batch norm, into its constant weights."""

import numpy as np

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Conv
from tilewright.ir.dtypes import F32, F64, Array
from tilewright.ir.graph import Node
from tilewright.rewrite.driver import RuleSet
from tilewright.rewrite.patterns import Pattern, apply, op, optional

rules = RuleSet()


def _by_channel(node: Node) -> Array | None:
    """The values of a finite constant that varies along its last axis only, if it is one."""
    if not isinstance(node.op, ops.Broadcast):
        return None
    (x,) = node.operands
    varying = {axis for axis, size in zip(node.op.axes, x.shape, strict=True) if size != 1}
    if not isinstance(x.op, ops.Constant) or varying - {node.rank - 1}:
        return None
    return x.op.value.ravel() if np.isfinite(x.op.value).all() else None


def _channel_constant(name: str) -> Pattern:
    return op(ops.Broadcast).where(lambda node, _: _by_channel(node) is not None).named(name)


# Narrow weights would be rounded a second time.
_CONV = (
    op(Conv)
    .single_use()
    .where(lambda node, _: isinstance(node.operands[1].op, ops.Constant))
    .where(lambda node, _: node.dtype == node.operands[1].dtype in (F32, F64))
    .named("conv")
)


def _with_bias(conv: Pattern) -> Pattern:
    return apply(fn.ADD, conv, _channel_constant("bias")).single_use()


_SCALED = apply(fn.MUL, optional(_with_bias, _CONV), _channel_constant("scale"))
_SHIFTED = apply(fn.ADD, _with_bias(_CONV), _channel_constant("shift"))


def _combined(combine: np.ufunc, x: Array | None, y: Array | None) -> Array | None:
    """None if the result overflows, where the model's own order of work might not."""
    with np.errstate(all="ignore"):
        result: Array = combine(x, y)
    return result if np.isfinite(result).all() else None


@rules.add
def scale_weights(b: Builder, node: Node, op: ops.Elementwise) -> Node | None:
    """`(conv(x, w) + bias) * s` → `conv(x, w*s) + bias*s`, which rounds differently"""
    found = _SCALED.match(node)
    # An output is a use too, and the convolution must not run twice.
    if not found or any(x in b.graph.outputs for x in (found["conv"], *node.operands)):
        return None
    conv, bias, scale = found["conv"], found.get("bias"), _by_channel(found["scale"])
    x, w = conv.operands
    assert isinstance(w.op, ops.Constant)
    weights = _combined(np.multiply, w.op.value, scale)
    shift = _combined(np.multiply, _by_channel(bias), scale) if bias else None
    if weights is None or (bias and shift is None):
        return None
    scaled = b.graph.add(conv.op, [x, b.constant(weights)], conv.sources)
    return b.add(scaled, b.constant(shift)) if bias else scaled


@rules.add
def merge_biases(b: Builder, node: Node, op: ops.Elementwise) -> Node | None:
    """`conv + bias + shift` → `conv + (bias + shift)`, which rounds differently"""
    if not (found := _SHIFTED.match(node)):
        return None
    total = _combined(np.add, _by_channel(found["bias"]), _by_channel(found["shift"]))
    return None if total is None else b.add(found["conv"], b.constant(total))
