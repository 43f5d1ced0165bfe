"""Gives each matmul its plan, and lays out constant weights in the panels that the plan reads."""

from dataclasses import replace

import numpy as np

from tilewright.ir import ops
from tilewright.ir.access import through_views, variables
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, FLOATS, HALF_FLOATS, I8, I16, U8, Array, working_type
from tilewright.ir.folding import evaluate, rounded
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import coordinates, flatten
from tilewright.ir.layouts import Pack, Unpack
from tilewright.ir.sizes import ints, is_static, known_le, product
from tilewright.passes.context import Context
from tilewright.plans.products import Plan, Product
from tilewright.records import record
from tilewright.rewrite.driver import RuleSet, apply_rules
from tilewright.targets import Target

SHORTEST_DOT = 64
"""A shorter dot product would spend its time on adding up its lanes."""

_OTHER_SIGN = {I8: (U8, 128), U8: (I8, -128)}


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


@record
class Weights:
    """The constant matrices behind a product's B, and the views that pick or repeat them.

    A mixture of experts picks one of a stack during the run, so all of the stack is packed.
    """

    matrices: Node
    views: tuple[Node, ...]
    """Innermost first."""

    def viewed(self, b: Builder, x: Node) -> Node:
        """B, made of `x` in place of the matrices. Those of `x` may have another size."""
        for view in self.views:
            shape = (*view.shape[:-2], *x.shape[-2:])
            match view.op:
                case ops.Broadcast():
                    x = b.broadcast(x, shape, view.op.axes)
                case ops.Slice():
                    x = b.emit(replace(view.op, shape=shape), x)
                case ops.Reshape():
                    x = b.reshape(x, shape)
        return x


def constant_weights(right: Node) -> Weights | None:
    views: list[Node] = []
    while _keeps_matrices(right):
        views.insert(0, right)
        (right,) = right.operands
    return Weights(right, tuple(views)) if isinstance(right.op, ops.Constant) else None


def _keeps_matrices(x: Node) -> bool:
    if len(x.operands) != 1 or x.operands[0].shape[-2:] != x.shape[-2:]:
        return False
    match x.op:
        case ops.Cast():
            return x.dtype == F32 and x.operands[0].dtype in HALF_FLOATS
        case ops.Broadcast():
            return x.op.axes[-2] == x.rank - 2
        case ops.Slice():
            return x.op.steps[-2:] == (1, 1)
    return isinstance(x.op, ops.Reshape)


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
    def take_dot_products(b: Builder, node: Node, op: ops.MatMul) -> Node | None:
        """`w @ x` → `sum(w * xᵀ)`, for an input and a vector, which fills one lane of a panel"""
        (a, right), depth = node.operands, node.operands[0].shape[-1]
        if type(op) is not ops.MatMul or node.dtype not in FLOATS or not context.optimize:
            return None
        vector, matrix, axis = (a, right, -2) if a.type.count == depth else (right, a, -1)
        if vector.type.count != depth or not known_le(SHORTEST_DOT, depth):
            return None
        if constant_weights(right) or not (rows := _rows_of_input(b, matrix, axis)):
            return None
        x, w = (b.cast(y, working_type(node.dtype)) for y in (b.reshape(vector, [depth]), rows))
        return b.cast(b.reshape(b.sum(b.mul(w, x), [1]), node.shape), node.dtype)

    @rules.add
    def plan(b: Builder, node: Node, op: ops.MatMul) -> Node | None:
        """`a @ weights` → `product(a, unpack(pack(weights)))`, with narrow weights kept narrow"""
        if isinstance(op, Product):
            return None
        (a, right), dtype = node.operands, working_type(node.dtype)
        columns, found, target = right.shape[-1], constant_weights(right), target_of(node, context)
        if found:
            weights = found.matrices
            instruction = target.product(dtype, a.dtype, weights.dtype, _pairs_fit(weights))
            if instruction.loads(weights.dtype):
                (depth, columns), ways = ints(weights.shape[-2:]), instruction.ways
                plan = Plan.of(instruction, columns, weights.dtype)
                plan = plan.shared_by(context.fleet, columns)
                packed = b.emit(Pack(plan.width, ways), weights)
                unpacked = b.emit(Unpack(columns, ways, -depth % ways), packed)
                return b.emit(Product(op.dtype, plan), a, found.viewed(b, unpacked))
        plan = Plan.of(target.product(dtype, a.dtype, right.dtype), columns)
        return b.emit(Product(op.dtype, plan), a, right)

    apply_rules(graph, rules)


def _rows_of_input(b: Builder, x: Node, axis: int) -> Node | None:
    """The lines of a matrix along `axis` as rows, if they lie end to end in an input."""
    index, length, count = coordinates("i", x.shape), x.shape[axis], x.shape[-3 - axis]
    source, place = through_views(x, index)
    start = flatten(place, source.shape) - index[-3 - axis] * length - index[axis]
    if not isinstance(source.op, ops.Input) or variables((start,)):
        return None
    elements = b.reshape(source, [source.type.count])
    return b.reshape(
        b.emit(ops.Slice((start,), (1,), (count * length,)), elements), (count, length)
    )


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
