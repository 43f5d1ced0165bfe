"""How to compute only a cut of an op's result.

A rule takes the cut that the node's users share. It returns the node's result with that cut made,
or None if the op needs the whole of that axis.
"""

from collections.abc import Callable
from typing import TypeAlias

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.graph import Node, Op
from tilewright.ir.sizes import product
from tilewright.passes.slices.cuts import Cut, cuts_of, narrowed, selected, shared_cuts
from tilewright.rewrite.driver import Proposal, Root, Rule

Narrowing: TypeAlias = Callable[[Builder, Node, Root, Cut], Node | None]


class SliceRule(Rule):
    """It is offered a producer, and replaces a slice of it.

    Several slices first become slices of the cut that they share, one by one, so that the producer
    and its narrow copy are never both in use.
    """

    def propose(self, b: Builder, node: Node) -> Proposal | None:
        graph, users = b.graph, list(node.users)
        for cut in shared_cuts(users) if not graph.is_output(node) else ():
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


@rule
def slice_before_op(b: Builder, node: Node, op: Op, cut: Cut) -> Node | None:
    """`slice(x @ w)` → `slice(x) @ w`, and so along any axis whose positions an op keeps apart"""
    axes = None if isinstance(op, ops.Slice) else node.axis_map()  # Two slices merge instead.
    parallel = axes.parallel(cut.axis) if axes else {}
    if not parallel:
        return None
    operands = [
        narrowed(b, x, cut.on(parallel[i])) if i in parallel else x
        for i, x in enumerate(node.operands)
    ]
    if isinstance(op, ops.Broadcast):
        op = ops.Broadcast(cut.applied_to(op.shape), op.axes)
    return b.emit(op, *operands)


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
