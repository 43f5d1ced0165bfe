"""Finds where raising rules apply, and reports what they did.

A rule names an anchor, such as the sum in a softmax, that every spelling contains. It is offered
each node that follows an anchor closely as the root of the whole, the nearest first. It returns a
replacement, returns None if the root is nothing like its op, or raises `NearMissError`.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Composite
from tilewright.ir.dtypes import FLOATS, DType
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Graph, Node, Op, merge_sources
from tilewright.ir.quantization import Dequantize, Quantize
from tilewright.passes.context import Remark
from tilewright.passes.raising.frames import LAYOUTS, REACH
from tilewright.rewrite.driver import absorbed_sources
from tilewright.rewrite.patterns import Pattern, behind, op

PASS_NAME = "raise"

ONE_TO_ONE = (ops.Pointwise, Quantize, Dequantize, *LAYOUTS)
"""The ops that take one element of each operand for an element of the result."""

Raise: TypeAlias = Callable[[Builder, Node, Node], Node | None]
"""Takes a builder, the root and the anchor."""


class NearMissError(Exception):
    """The root is nearly the op. The message names the op and the condition that failed."""


@dataclass(frozen=True)
class Raiser:
    anchor: Pattern
    root: type[Op]
    rewrite: Raise


def raises(anchor: Pattern, root: type[Op] = ops.Elementwise) -> Callable[[Raise], Raiser]:
    return lambda rewrite: Raiser(anchor, root, rewrite)


def sum_of(operand: Pattern) -> Pattern:
    """A sum of `operand`, with any views and casts between them."""
    return op(ops.Reduce, behind((ops.Cast, *LAYOUTS), operand)).where(
        "be a sum", lambda node, _: node.op.attributes()["combiner"] is Combiner.SUM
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


def apply_raiser(graph: Graph, raiser: Raiser) -> list[Remark]:
    """Gives a remark for each raising, and the last miss of each anchor that only came near."""
    remarks = []
    for anchor in graph.nodes():
        if anchor.dtype in FLOATS and anchor in graph and raiser.anchor.fits(anchor):
            remarks += _raise_around(graph, raiser, anchor)
    return remarks


def _raise_around(graph: Graph, raiser: Raiser, anchor: Node) -> list[Remark]:
    applied, missed = [], []
    for root in list(islice(downstream(anchor), REACH)):
        if anchor not in graph:
            break
        if root not in graph or not isinstance(root.op, raiser.root) or root.dtype not in FLOATS:
            continue
        try:
            if new := raiser.rewrite(Builder(graph, root.sources), root, anchor):
                applied += _replace(graph, root, new)
        except NearMissError as miss:
            sources = merge_sources([anchor.sources, root.sources])
            missed.append(Remark(PASS_NAME, "missed", sources, str(miss)))
        graph.sweep()
    return applied or missed[-1:]


def _replace(graph: Graph, root: Node, new: Node) -> list[Remark]:
    graph.replace(root, new)
    raised = [node for node in graph.sweep() if isinstance(node.op, Composite)]
    sources = absorbed_sources(graph, [root])
    for node in raised:
        node.sources = sources
    return [Remark(PASS_NAME, "applied", sources, f"raised to {node.op.name}") for node in raised]
