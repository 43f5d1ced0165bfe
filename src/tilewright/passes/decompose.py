"""Replaces raised ops by their decompositions."""

from collections.abc import Callable

from tilewright.ir.builder import Builder
from tilewright.ir.composites import Composite, Conv
from tilewright.ir.graph import Graph, Node
from tilewright.passes.context import Context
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
    """Those that no kernel takes whole, and in the minimal pipeline all of them."""
    if decompose_where(graph, lambda node: isinstance(node.op, Conv) or not context.optimize):
        simplify(graph, context)
