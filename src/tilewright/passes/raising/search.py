"""Finds where raising rules apply, and reports what they did.

A rule names an anchor, such as the sum in a softmax, that every spelling contains. It is offered
each node that follows an anchor closely as the root of the whole, the nearest first. It returns a
replacement, returns None if the root is nothing like its op, or raises `NearMissError`.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field, replace
from itertools import islice
from typing import Self, TypeAlias, TypeVar

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Composite
from tilewright.ir.dtypes import FLOATS, DType
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Graph, Node, Op, merge_sources
from tilewright.ir.quantization import Dequantize, Quantize
from tilewright.passes.context import Remark
from tilewright.passes.raising.frames import LAYOUTS, REACH
from tilewright.records import record
from tilewright.rewrite.driver import Proposal, Rule, absorbed_sources
from tilewright.rewrite.patterns import ANY, Pattern, behind, op

PASS_NAME = "raise"

ONE_TO_ONE = (ops.Pointwise, Quantize, Dequantize, *LAYOUTS)
"""The ops that take one element of each operand for an element of the result."""

Anchor = TypeVar("Anchor", bound=Op)
Raise: TypeAlias = Callable[[Builder, Node, Node, Anchor], Node | None]
"""Takes a builder, the root, the anchor and the anchor's op."""


class NearMissError(Exception):
    """The root is nearly the op. The message names the op and the condition that failed."""


@record
class RaisingRule(Rule):
    """The driver offers it an anchor, and it proposes a replacement for a root after that."""

    anchor: Pattern
    root: type[Op]
    applied: list[Remark] = field(default_factory=list)
    missed: dict[Node, Remark | None] = field(default_factory=dict)
    """The last near miss of each anchor. One that was raised has None."""

    def afresh(self) -> Self:
        """The same rule with no remarks, for one run on one graph."""
        return replace(self, applied=[], missed={})

    def remarks(self) -> list[Remark]:
        return [*self.applied, *filter(None, self.missed.values())]

    def propose(self, b: Builder, node: Node) -> Proposal | None:
        if node.dtype not in FLOATS or not self.anchor.fits(node):
            return None
        for root in list(islice(downstream(node), REACH)):
            if not isinstance(root.op, self.root) or root.dtype not in FLOATS:
                continue
            try:
                if new := self.rewrite(Builder(b.graph, root.sources), root, node, node.op):
                    self.missed[node] = None
                    return Proposal(root, new)
            except NearMissError as miss:
                if self.missed.get(node, True):
                    sources = merge_sources([node.sources, root.sources])
                    self.missed[node] = Remark(PASS_NAME, "missed", sources, str(miss))
            b.graph.sweep()
        return None

    def record(self, graph: Graph, done: Proposal, created: Sequence[Node]) -> None:
        sources = absorbed_sources(graph, [done.old])
        for node in created:
            if isinstance(node.op, Composite):
                node.sources = sources
                message = f"raised to {node.op.name}"
                self.applied.append(Remark(PASS_NAME, "applied", sources, message))


def raises(
    anchor: Pattern = ANY, root: type[Op] = ops.Elementwise
) -> Callable[[Raise[Anchor]], RaisingRule]:
    """The annotation of the function's `op` selects anchors, and `anchor` narrows them."""
    return lambda rewrite: RaisingRule(rewrite, anchor, root)


def sum_of(operand: Pattern) -> Pattern:
    """A sum of `operand`, with any views and casts between them."""
    return op(ops.Reduce, behind((ops.Cast, *LAYOUTS), operand)).where(
        lambda node, _: node.op.attributes()["combiner"] is Combiner.SUM
    )


def widest(*nodes: Node) -> DType:
    """The dtype for a raised op: a spelling that goes through f64 stays there."""
    return max((node.dtype for node in nodes), key=lambda dtype: dtype.itemsize)


def downstream(anchor: Node) -> Iterator[Node]:
    """The anchor, and the users that it reaches through pointwise ops, quantisation and views."""
    pending, seen = deque([anchor]), {anchor}
    while pending:
        node = pending.popleft()
        yield node
        if node is anchor or isinstance(node.op, ONE_TO_ONE):
            users = [user for user in islice(node.users, REACH) if user not in seen]
            seen.update(users)
            pending += users
