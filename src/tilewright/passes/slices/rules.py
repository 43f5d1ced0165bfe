"""For each kind of op, how to compute only a cut of its result.

A rule takes the cut that the node's users share. It returns the node's result with that cut made,
or None if the op needs the whole of that axis.
"""

from collections.abc import Callable, Container
from typing import TypeAlias

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Attention, Conv, Normalizer, Rotary
from tilewright.ir.graph import Graph, Node
from tilewright.ir.quantization import Dequantize, Quantize
from tilewright.ir.scaled import BlockMatMul
from tilewright.ir.sizes import product
from tilewright.passes.slices.cuts import Cut, cuts_of, narrowed, selected, shared_cuts
from tilewright.rewrite.driver import Proposal, Root, Rule

Narrowing: TypeAlias = Callable[[Builder, Node, Root, Cut], Node | None]


class SliceRule(Rule):
    """It is offered a producer, and replaces a slice of it.

    Several slices first become slices of the cut that they share, one by one, so that the producer
    and its narrow copy are never both in use.
    """

    def propose(self, graph: Graph, node: Node) -> Proposal | None:
        users = list(node.users)
        for cut in shared_cuts(users) if not graph.is_output(node) else ():
            b = Builder(graph, node.sources)
            if (result := self.rewrite(b, node, node.op, cut)) is None:
                continue
            if len(users) > 1:
                result = selected(b, node, [cut])
            user = next(x for x in users if x is not result)
            own = cuts_of(user)
            rest = [own.pop(cut.axis).after(cut), *own.values()]
            return Proposal(
                user, selected(Builder(graph, user.sources), result, filter(None, rest))
            )
        return None


RULES: list[Rule] = []


def rule(narrow: Narrowing[Root]) -> Narrowing[Root]:
    RULES.append(SliceRule(narrow))
    return narrow


def _on_operands(b: Builder, node: Node, cut: Cut, chosen: Container[int] | None = None) -> Node:
    """The same op, on operands of which all, or those at the `chosen` positions, are cut."""
    operands = [
        narrowed(b, x, cut) if chosen is None or position in chosen else x
        for position, x in enumerate(node.operands)
    ]
    return b.emit(node.op, *operands)


@rule
def slice_before_pointwise(b: Builder, node: Node, op: ops.Pointwise, cut: Cut) -> Node:
    """`slice(f(x, y))` → `f(slice(x), slice(y))`"""
    return _on_operands(b, node, cut)


@rule
def slice_before_quantization(b: Builder, node: Node, op: Quantize | Dequantize, cut: Cut) -> Node:
    """`slice(quantize(x, scale, zero))` → `quantize(slice(x), …)`, with their own scales"""
    whole = node.shape[cut.axis]
    chosen = [i for i, x in enumerate(node.operands) if x.shape[cut.axis] == whole]
    return _on_operands(b, node, cut, chosen)


@rule
def slice_before_normalizer(b: Builder, node: Node, op: Normalizer, cut: Cut) -> Node | None:
    """`slice(softmax(x))` → `softmax(slice(x))`, if it keeps whole groups"""
    return None if cut.axis in op.axes else _on_operands(b, node, cut, [0])


@rule
def slice_across_axis(
    b: Builder, node: Node, op: Rotary | ops.Concat | ops.Scan | ops.ArgSort, cut: Cut
) -> Node | None:
    """`slice(rotary(x, cos, sin))` → `rotary(slice(x), slice(cos), slice(sin))`, off its axis"""
    return None if cut.axis == op.axis else _on_operands(b, node, cut)


@rule
def slice_before_pad(b: Builder, node: Node, op: ops.Pad, cut: Cut) -> Node | None:
    """`slice(pad(x))` → `pad(slice(x))`, along an axis that is not padded"""
    is_padded = (op.before[cut.axis], op.after[cut.axis]) != (0, 0)
    return None if is_padded else _on_operands(b, node, cut, [0])


@rule
def slice_before_reduction(b: Builder, node: Node, op: ops.Reduce, cut: Cut) -> Node:
    """`slice(sum(x))` → `sum(slice(x))`"""
    kept = [axis for axis in range(node.operands[0].rank) if axis not in op.axes]
    return _on_operands(b, node, cut.on(kept[cut.axis]))


@rule
def slice_before_matmul(b: Builder, node: Node, op: ops.MatMul, cut: Cut) -> Node:
    """`slice(x @ w)` → `slice(x) @ w` for rows, `x @ slice(w)` for columns, and both for a batch"""
    return _on_operands(b, node, cut, {-2: [0], -1: [1]}.get(cut.axis - node.rank))


@rule
def slice_before_block_matmul(b: Builder, node: Node, op: BlockMatMul, cut: Cut) -> Node:
    """As for a matmul, but that the weights lie by columns"""
    if cut.axis == node.rank - 1:
        return _on_operands(b, node, cut.on(0), [1, 2, 3])
    return _on_operands(b, node, cut, [0])


@rule
def slice_before_attention(b: Builder, node: Node, op: Attention, cut: Cut) -> Node:
    """`slice(attention(q, k, v, mask))` → `attention(slice(q), k, v, slice(mask))`

    A query's position is one of the extras, so a causal mask moves with the rest.
    """
    of_queries = [0, *range(3, 2 + len(op.score.inputs))]
    return _on_operands(b, node, cut, {-2: of_queries, -1: [2]}.get(cut.axis - node.rank))


@rule
def slice_before_convolution(b: Builder, node: Node, op: Conv, cut: Cut) -> Node | None:
    """`slice(conv(x, w))` → `conv(slice(x), w)` for a batch, and `conv(x, slice(w))` for filters"""
    if cut.axis == node.rank - 1 and op.groups == 1:
        return _on_operands(b, node, cut, [1])
    return _on_operands(b, node, cut, [0]) if cut.axis == 0 else None


@rule
def slice_before_transpose(b: Builder, node: Node, op: ops.Transpose, cut: Cut) -> Node:
    """`slice(transpose(x))` → `transpose(slice(x))`"""
    return _on_operands(b, node, cut.on(op.permutation[cut.axis]))


@rule
def slice_before_spreading(b: Builder, node: Node, op: ops.Broadcast, cut: Cut) -> Node | None:
    """`slice(broadcast(x))` → `broadcast(slice(x))`, along an axis that is not stretched"""
    (x,) = node.operands
    if cut.axis not in op.axes or x.shape[axis := op.axes.index(cut.axis)] != node.shape[cut.axis]:
        return None
    return b.emit(ops.Broadcast(cut.applied_to(op.shape), op.axes), narrowed(b, x, cut.on(axis)))


@rule
def slice_before_reshape(b: Builder, node: Node, op: ops.Reshape, cut: Cut) -> Node | None:
    """`slice(reshape(x))` → `reshape(slice(x))`, if what it cuts lies within one axis of `x`"""
    (x,) = node.operands
    before = product(node.shape[: cut.axis]) * cut.outer
    after = product(node.shape[cut.axis + 1 :]) * cut.inner
    for axis, size in enumerate(x.shape if 0 not in x.shape else ()):
        ahead, behind = product(x.shape[:axis]), product(x.shape[axis + 1 :])
        outer, inner = before // ahead, after // behind
        if (outer * ahead, outer * cut.size * inner, inner * behind) == (before, size, after):
            within = cut._replace(axis=axis, outer=outer, inner=inner)
            return b.emit(ops.Reshape(cut.applied_to(op.shape)), narrowed(b, x, within))
    return None
