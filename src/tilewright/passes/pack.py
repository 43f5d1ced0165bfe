"""Gives each matmul its plan, and lays out constant weights in the panels that the plan reads."""

from collections.abc import Sequence

import numpy as np

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, HALF_FLOATS, I8, I16, U8, Array, working_type
from tilewright.ir.folding import evaluate, rounded
from tilewright.ir.graph import Graph, Node
from tilewright.ir.layouts import Pack, Unpack
from tilewright.ir.sizes import ints, is_static, product
from tilewright.passes.context import Context
from tilewright.plans.products import Plan, Product
from tilewright.rewrite.driver import RuleSet, apply_rules
from tilewright.rewrite.patterns import Captures, op, optional
from tilewright.targets import Target

_OTHER_SIGN = {I8: (U8, 128), U8: (I8, -128)}


def _widens_float(node: Node, _: Captures) -> bool:
    return node.dtype == F32 and node.operands[0].dtype in HALF_FLOATS


_MATRIX = op(ops.Constant).where(lambda node, _: node.rank >= 2).named("weights")
_WEIGHTS = optional(
    lambda inner: op(ops.Broadcast, inner).named("shared"),
    optional(
        lambda inner: op(ops.Cast, inner).where(_widens_float),
        _MATRIX,
    ),
)


def known_value(node: Node) -> Array | None:
    """What `node` computes, if that takes only constants and was left unfolded for its size."""
    if isinstance(node.op, ops.Constant):
        return node.op.value
    if not isinstance(node.op, ops.View | ops.Elementwise | ops.Cast) or not is_static(node.shape):
        return None
    operands = [x for x in map(known_value, node.operands) if x is not None]
    if len(operands) < len(node.operands):
        return None
    return rounded(evaluate(node.op, operands), node.type)


def constant_weights(right: Node) -> tuple[Node, Sequence[int]] | None:
    """The constant matrices behind a product's B, and the axes of B that they span."""
    found = _WEIGHTS.match(right)
    if not found or found["weights"].shape[-2:] != right.shape[-2:]:
        return None
    shared = found.get("shared")
    axes = shared.op.axes if shared and isinstance(shared.op, ops.Broadcast) else range(right.rank)
    return (found["weights"], axes) if axes[-2] == right.rank - 2 else None


def target_of(matmul: Node, context: Context) -> Target:
    return context.target.for_rows(product(matmul.shape[:-1]))


def pack_weights(graph: Graph, context: Context) -> None:
    rules = RuleSet()

    @rules.add
    def match_signs(b: Builder, node: Node, op: ops.MatMul) -> Node | None:
        """`a @ w` → `a @ (w + 128) - 128 * sum(a)`, if a wider product takes that. It is exact."""
        a, right = node.operands
        if right.dtype not in _OTHER_SIGN or isinstance(op, Product):
            return None
        (other, shift), target = _OTHER_SIGN[right.dtype], target_of(node, context)
        old, new = (target.product(node.dtype, a.dtype, x) for x in (right.dtype, other))
        if new.ways <= old.ways:
            return None
        sums = b.sum(b.cast(a, node.dtype), [a.rank - 1], keep=True)
        return b.sub(b.emit(op, a, _with_other_sign(b, right)), b.mul(sums, shift))

    @rules.add
    def plan(b: Builder, node: Node, op: ops.MatMul) -> Node | None:
        """`a @ weights` → `product(a, unpack(pack(weights)))`, with narrow weights kept narrow"""
        if isinstance(op, Product):
            return None
        (a, right), dtype = node.operands, working_type(node.dtype)
        columns, found, target = right.shape[-1], constant_weights(right), target_of(node, context)
        if found:
            weights, axes = found
            instruction = target.product(dtype, a.dtype, weights.dtype, _pairs_fit(weights))
            if instruction.loads(weights.dtype):
                (depth, columns), ways = ints(weights.shape[-2:]), instruction.ways
                plan = Plan.of(instruction, columns, weights.dtype)
                plan = plan.shared_by(context.fleet, columns)
                packed = b.emit(Pack(plan.width, ways), weights)
                unpacked = b.emit(Unpack(columns, ways, -depth % ways), packed)
                return b.emit(Product(op.dtype, plan), a, b.broadcast(unpacked, right.shape, axes))
        plan = Plan.of(target.product(dtype, a.dtype, right.dtype), columns)
        return b.emit(Product(op.dtype, plan), a, right)

    apply_rules(graph, rules)


def _pairs_fit(weights: Node) -> bool:
    """Whether any two bytes, times two neighbours along K, add up within 16 bits."""
    if weights.dtype != I8 or (values := known_value(weights)) is None:
        return False
    sums = values[..., :-1:2, :].astype(I16) + values[..., 1::2, :]
    return bool(np.abs(sums).max(initial=0) <= 128)


def _with_other_sign(b: Builder, x: Node) -> Node:
    """Flipping the top bit of a byte moves it by 128 into the range of the other type."""
    dtype, shift = _OTHER_SIGN[x.dtype]
    match x.op:
        case ops.View():
            return b.emit(x.op, _with_other_sign(b, x.operands[0]))
        case ops.Constant():
            return b.constant((x.op.value.view(U8) ^ 0x80).view(dtype))
    return b.cast(b.add(x, -shift), dtype)
