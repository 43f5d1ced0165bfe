"""Replaces raised ops by their decompositions."""

from collections.abc import Callable

from tilewright.ir.builder import Builder
from tilewright.ir.caches import WriteRows
from tilewright.ir.composites import Composite
from tilewright.ir.graph import Graph, Node
from tilewright.ir.ops import Kernel
from tilewright.passes.context import Context
from tilewright.passes.convolution import lower_convolutions


def decompose_where(graph: Graph, chosen: Callable[[Node], bool]) -> bool:
    """Says whether there were any."""
    nodes = [node for node in graph.nodes() if isinstance(node.op, Composite) and chosen(node)]
    for node in nodes:
        if isinstance(node.op, Composite) and node in graph:
            graph.replace(node, node.op.decompose(Builder(graph, node.sources), *node.operands))
    graph.sweep()
    return bool(nodes)


def decompose_body(kernel: Kernel, has_code: Callable[[Node], bool]) -> Kernel:
    """A copy whose only raised ops are its anchors, and those that kernels have code for.

    It runs once for all equal kernels, and so leaves the graph as reports want to see it.
    """
    b, old = Builder(), kernel.body
    copies = {x: b.input(x.dtype, x.shape) for x in old.inputs}
    for node in old.nodes()[len(copies) :]:
        operands = [copies[x] for x in node.operands]
        stays = node in kernel.description.anchors or has_code(node)
        if isinstance(node.op, Composite) and not stays:
            copies[node] = node.op.decompose(Builder(b.graph, node.sources), *operands)
        else:
            copies[node] = b.graph.add(node.op, operands, node.sources)
    body = b.finish(*(copies[x] for x in old.outputs))
    return Kernel(kernel.description.moved(copies), kernel.kind, body)


def decompose(graph: Graph, context: Context) -> bool:
    """Kernels take most raised ops whole. The minimal pipeline keeps none."""
    if not context.optimize:
        return decompose_where(graph, lambda _: True)
    changed = decompose_where(graph, lambda node: isinstance(node.op, WriteRows))
    return lower_convolutions(graph, context) or changed
