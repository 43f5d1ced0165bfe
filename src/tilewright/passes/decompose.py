"""Replaces raised ops by their decompositions."""

from collections.abc import Callable

from tilewright.ir.builder import Builder
from tilewright.ir.composites import Composite
from tilewright.ir.graph import Graph, Node
from tilewright.passes.context import Context
from tilewright.passes.convolution import lower_convolutions
from tilewright.passes.simplify import simplify


def decompose_where(graph: Graph, chosen: Callable[[Node], bool]) -> bool:
    """Says whether there were any."""
    nodes = [node for node in graph.nodes() if isinstance(node.op, Composite) and chosen(node)]
    for node in nodes:
        if isinstance(node.op, Composite) and node in graph:
            graph.replace(node, node.op.decompose(Builder(graph, node.sources), *node.operands))
    graph.sweep()
    return bool(nodes)


def decompose(graph: Graph, context: Context) -> None:
    """Kernels take raised ops whole, but for convolutions. The minimal pipeline keeps none."""
    if context.optimize:
        changed = lower_convolutions(graph, context)
    else:
        changed = decompose_where(graph, lambda _: True)
    if changed:
        simplify(graph, context)
