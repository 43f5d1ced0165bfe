"""Rules that remove arithmetic. Only `expand_power` can change a result, by its rounding."""

import math

import numpy as np

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import BOOL, F16, F32, F64, FLOATS, INTEGERS, DType, extremes
from tilewright.ir.folding import may_fold, scalar_of
from tilewright.ir.graph import Node, Op
from tilewright.ir.sizes import is_static
from tilewright.rewrite.driver import RuleSet
from tilewright.rewrite.patterns import applies, apply, capture, scalar

rules = RuleSet()
X = capture("x")


@rules.add
def fold_constants(b: Builder, node: Node, op: Op) -> Node | None:
    """`add(1, 2)` → `3`"""
    if isinstance(op, ops.Sizes) and is_static(op.values):
        return b.constant(op.evaluate())
    return b.emit(op, *node.operands) if may_fold(op, node.operands) else None


@rules.add
def drop_empty(b: Builder, node: Node, op: Op) -> Node | None:
    """Anything without elements → a broadcast zero"""
    if 0 in node.shape and not isinstance(op, ops.Input | ops.MultiResult | ops.BindSize):
        return b.full(node.shape, 0, node.dtype)
    return None


def _is_neutral_addend(node: Node, sign: int) -> bool:
    """Adding -0.0 changes nothing, while adding 0.0 changes -0.0."""
    value = scalar_of(node)
    return value == 0 and (node.dtype not in FLOATS or math.copysign(1, value) == sign)


_NEUTRAL = (
    apply(fn.MUL, X, scalar(1))
    | apply(fn.DIV, X, scalar(1))
    | apply(fn.POW, X, scalar(1))
    | apply(fn.ADD, X, scalar().where(lambda node, _: _is_neutral_addend(node, -1)))
    | apply(fn.SUB, X, scalar().where(lambda node, _: _is_neutral_addend(node, 1)))
    | apply(fn.AND, X, scalar(True).where(lambda node, _: node.dtype == BOOL))
    | apply(fn.OR, X, scalar(0))
)


@rules.add
def drop_neutral_operand(b: Builder, node: Node, op: ops.Elementwise) -> Node | None:
    """`x * 1` → `x`"""
    if any(scalar_of(x) in (0, 1) for x in node.operands):
        return _NEUTRAL.match(node).get("x")
    return None


@rules.add
def cancel_involution(b: Builder, node: Node, op: ops.Elementwise) -> Node | None:
    """`neg(neg(x))` → `x`"""
    inner = node.operands[0]
    if inner.op == op and (applies(node, fn.NEG) or applies(node, fn.NOT)):
        return inner.operands[0]
    return None


@rules.add
def decide_select(b: Builder, node: Node, op: ops.Elementwise) -> Node | None:
    """`select(true, x, y)` → `x`, and `select(not(c), x, y)` → `select(c, y, x)`"""
    if not applies(node, fn.SELECT):
        return None
    condition, if_true, if_false = node.operands
    if applies(condition, fn.NOT):
        return b.select(condition.operands[0], if_false, if_true)
    value = scalar_of(condition)
    return None if value is None else if_true if value else if_false


@rules.add
def no_position_is_negative(b: Builder, node: Node, op: ops.Elementwise) -> Node | None:
    """`0 <= iota` → `true`, which is how Transformers says that any query may see any key"""
    if not applies(node, fn.LE) or scalar_of(node.operands[0]) != 0:
        return None
    x = node.operands[1]
    while isinstance(x.op, ops.View):
        (x,) = x.operands
    return b.full(node.shape, True, BOOL) if isinstance(x.op, ops.Iota) else None


@rules.add
def expand_power(b: Builder, node: Node, op: ops.Elementwise) -> Node | None:
    """`pow(x, 3)` → `x * x * x`"""
    if not applies(node, fn.POW):
        return None
    x, exponent = node.operands
    match scalar_of(exponent):
        case 2:
            return b.mul(x, x)
        case 3:
            return b.mul(b.mul(x, x), x)
        case -1 if x.dtype in FLOATS:
            return b.div(1, x)
    return None


_SQUARED_MAGNITUDE = apply(fn.MUL, apply(fn.ABS, X), apply(fn.ABS, X))


@rules.add
def square_without_abs(b: Builder, node: Node, op: ops.Elementwise) -> Node | None:
    """`abs(x) * abs(x)` → `x * x`"""
    if applies(node.operands[0], fn.ABS) and (found := _SQUARED_MAGNITUDE.match(node)):
        return b.mul(found["x"], found["x"])
    return None


def holds_exactly(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is a value of `wide`."""
    if narrow == BOOL or wide == narrow:
        return True
    if narrow in INTEGERS and wide in INTEGERS:
        (low, high), (least, most) = extremes(wide), extremes(narrow)
        return low <= least and most <= high
    fits = wide in (F16, F32, F64) and narrow.itemsize < wide.itemsize
    return fits and bool(np.can_cast(narrow, wide))


@rules.add
def skip_exact_cast(b: Builder, node: Node, op: ops.Cast) -> Node | None:
    """`cast(cast(x))` → `cast(x)`, if the inner cast loses nothing"""
    (inner,) = node.operands
    if inner.dtype == node.dtype:
        return inner
    if not isinstance(inner.op, ops.Cast):
        return None
    (x,) = inner.operands
    # By way of a float, an integer saturates where it would otherwise wrap.
    saturates = x.dtype in INTEGERS and inner.dtype in FLOATS and node.dtype in INTEGERS
    return b.cast(x, node.dtype) if holds_exactly(inner.dtype, x.dtype) and not saturates else None


@rules.add
def drop_empty_product(b: Builder, node: Node, op: ops.MatMul) -> Node | None:
    """`[m, 0] @ [0, n]` → zeros"""
    return b.full(node.shape, 0, node.dtype) if node.operands[0].shape[-1] == 0 else None
