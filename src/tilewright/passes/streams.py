"""Readies the kernels of a model with state for streams that share steps, and share their past."""

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir import ops
from tilewright.ir.convolution import Patches
from tilewright.ir.graph import Graph, Node, Op
from tilewright.ir.program import Program
from tilewright.passes.context import Context, Remark
from tilewright.plans.kernels import AttentionKernel, MatMulKernel, has_few_queries
from tilewright.plans.products import Product
from tilewright.plans.streams import JointMatMulKernel, PagedAttentionKernel, first_key


def serve_streams(program: Program, context: Context) -> None:
    if not (program.declared and program.declared.state):
        return
    for graph in _graphs(program.graph):
        _join_products(graph)
        _read_pages(graph)
    missed = list(_obstacles(program.graph))
    products = sum(len(_products(x.nodes())) for x in _graphs(program.graph))
    if shared := products - sum(count for _, count, _ in missed):
        message = f"streams in one step share the weights of {shared} of {products} launches"
        context.remarks.append(Remark("streams", "applied", (), message))
    for node, count, reason in missed:
        message = (
            f"{count} of {products} launches with weights serve one stream at a time: {reason}"
        )
        context.remarks.append(Remark("streams", "missed", node.sources, message))


def _graphs(graph: Graph) -> list[Graph]:
    regions = (x for node in graph.nodes() if _is_control(node) for x in node.op.regions())
    return [graph, *(inner for region in regions for inner in _graphs(region))]


def _is_control(node: Node) -> bool:
    return isinstance(node.op, ops.If | ops.Loop)


def _change(graph: Graph, node: Node, op: Op) -> None:
    graph.replace(node, graph.add(op, node.operands, node.sources))


def _join_products(graph: Graph) -> None:
    for node in graph.nodes():
        if isinstance(node.op, ops.Kernel) and type(node.op.description) is MatMulKernel:
            anchors = node.op.description.anchors
            is_image = isinstance(anchors[0].operands[0].op, Patches)  # It has rows enough.
            if not is_image and all(map(_has_fixed_weights, anchors)):
                _change(graph, node, replace(node.op, description=JointMatMulKernel(anchors)))


def _has_fixed_weights(product: Node) -> bool:
    """Not so if a slice picks them from a stack, where each stream may pick its own."""
    right = product.operands[1]
    while isinstance(right.op, ops.View) and not isinstance(right.op, ops.Slice):
        (right,) = right.operands
    is_packed = isinstance(product.op, Product) and bool(product.op.plan.packed)
    return is_packed and not isinstance(right.op, ops.Slice)


def _read_pages(graph: Graph) -> None:
    """Any other reader of a cache that is in pages gets a copy in one piece."""
    for node in graph.nodes():
        if not isinstance(node.op, ops.Kernel) or type(node.op.description) is not AttentionKernel:
            continue
        attention, caches, appends, firsts = node.op.description.anchor, [], [], set()
        for position, (operand, inner) in enumerate(
            zip(node.operands, node.op.body.inputs, strict=True)
        ):
            append = operand.operands[0] if isinstance(operand.op, ops.Result) else operand
            if not isinstance(append.op, ops.Append) or not append.op.may_be_paged:
                continue
            first = first_key(inner, append.op.axis, attention)
            if first is not None and graph.use_count(operand) == 1:
                caches.append((position, append.op.axis))
                appends.append((append, append.op))
                firsts.add(first)
        if len(firsts) == 1:
            description = PagedAttentionKernel((attention,), tuple(caches))
            _change(graph, node, replace(node.op, description=description))
            for append, op in appends:
                _change(graph, append, replace(op, is_read_whole=1 - has_few_queries(attention)))


def _products(nodes: list[Node]) -> list[Node]:
    kernels = ((x, x.op) for x in nodes if isinstance(x.op, ops.Kernel))
    return [x for x, op in kernels if isinstance(op.description, JointMatMulKernel)]


def _obstacles(graph: Graph) -> Iterator[tuple[Node, int, str]]:
    """Where the entry waits for what a stream has launched, and how many products that is."""
    nodes, start = graph.nodes(), 0
    for place, node in enumerate(nodes):
        if not (_is_control(node) or isinstance(node.op, ops.BindSize | ops.Seed)):
            continue
        if count := len(_products(nodes[start:place])):
            needs = {ops.BindSize: "a size that is read from a tensor", ops.Seed: "a random draw"}
            yield node, count, f"they come before {needs.get(type(node.op), 'a branch or a loop')}"
        start = place
        if isinstance(node.op, ops.If):
            yield from (x for region in node.op.regions() for x in _obstacles(region))
        elif isinstance(node.op, ops.Loop) and (count := len(_products(node.op.body.all_nodes()))):
            yield node, count, "they are in a loop"
