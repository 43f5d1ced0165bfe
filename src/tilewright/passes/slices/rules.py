"""How to compute only a cut of an op's result.

A rule takes the cut that the node's users share. It returns the node's result with that cut made,
or None if the op needs the whole of that axis.
"""

from collections.abc import Callable
from typing import TypeAlias

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Conv
from tilewright.ir.graph import Node, Op
from tilewright.ir.sizes import known_le, product
from tilewright.passes.slices.cuts import (
    Cut,
    cuts_of,
    narrowed,
    selected,
    separate_cuts,
    shared_cuts,
)
from tilewright.rewrite.driver import Proposal, Root, Rule

Narrowing: TypeAlias = Callable[[Builder, Node, Root, Cut], Node | None]

MOST_PARTS, FEWEST_CHANNELS = 4, 64
"""More parts would not share one launch, and narrower ones would slow the microkernel."""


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


class SplitRule(Rule):
    """Computes apart the groups of channels that a 1 × 1 convolution's result is split into.

    They are then siblings in one launch. Each has its own epilogue and its own place in memory,
    which saves the launches that would copy or add it.
    """

    def propose(self, b: Builder, node: Node) -> Proposal | None:
        if not 1 < len(node.users) <= MOST_PARTS or b.graph.is_output(node):
            return None
        cuts = separate_cuts(users := list(node.users))
        # The last part moves as any lone slice does, so it must save work.
        are_fit = cuts and all(known_le(FEWEST_CHANNELS, x.length) and x.saves_work for x in cuts)
        if not (are_fit and _is_channels_of_1x1(node, cuts[0].axis)):
            return None
        result = self.rewrite(b, node, node.op, cuts[0])
        return Proposal(users[0], result) if result else None


def _is_channels_of_1x1(node: Node, axis: int) -> bool:
    """Whether the axis is such a convolution's outputs, after an epilogue that only slices read."""
    while isinstance(node.op, ops.Pointwise | ops.Transpose) and (axes := node.axis_map()):
        along = {(node.operands[i], own) for i, own in axes.parallel(axis).items()}
        computed = [x for x in along if not isinstance(x[0].op, ops.Constant | ops.Broadcast)]
        if len(computed) != 1 or not all(x is node or cuts_of(x) for x in computed[0][0].users):
            return False
        ((node, axis),) = computed
    if not isinstance(node.op, Conv):
        return False
    window = node.operands[1].shape[:-2]
    return axis == node.rank - 1 and node.op.groups == 1 and product(window) == 1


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


RULES.insert(0, SplitRule(slice_before_op))  # Before two of three parts move on as one.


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
