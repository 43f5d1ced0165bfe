"""Turns a finished partition into a graph of kernels."""

from dataclasses import replace

from tilewright.ir import ops
from tilewright.ir.access import only_reshapes
from tilewright.ir.builder import Builder
from tilewright.ir.graph import Graph, Node, Sources, merge_sources
from tilewright.passes.tokenize.partition import (
    Group,
    Partition,
    is_stored,
    is_structural,
)


def outline(partition: Partition) -> Graph:
    """Besides kernels, it holds only stored values, structure, and reshapes of whole buffers."""
    old, graph = partition.graph, Graph()
    values: dict[Node, Node] = {}

    def in_memory(node: Node) -> Node:
        if node not in values and only_reshapes(node):
            return graph.add(ops.Reshape(node.shape), [in_memory(node.operands[0])], node.sources)
        if node not in values:
            assert node not in partition.owner, f"{node} is read before its kernel runs"
            values[node] = graph.add(node.op, [in_memory(x) for x in node.operands], node.sources)
        return values[node]

    graph.inputs = [in_memory(node) for node in old.inputs]
    groups = dict.fromkeys(partition.owner.values())
    bodies = {group: _members_and_copies(partition, group) for group in groups}
    read = {
        x for nodes in bodies.values() for node in nodes for x in node.operands if x not in nodes
    }
    for node in partition.wanted:
        while node not in partition.owner and only_reshapes(node):
            node = node.operands[0]
        read.add(node)
    computed = {
        name for x in partition.owner if not isinstance(x.op, ops.View) for name in x.sources
    }
    for node in sorted(partition.nodes, key=partition.time):
        group = partition.owner.get(node)
        if is_structural(node):
            in_memory(node)
        elif group in bodies:
            nodes = bodies.pop(group)
            outputs = [x for x in nodes if x in read and partition.owner.get(x) is group]
            operands = _operands(nodes, outputs)
            kernel = _kernel(group, operands, list(nodes), outputs)
            b = Builder(graph, _sources(partition, nodes, computed))
            values.update(zip(outputs, b.results(kernel, *map(in_memory, operands)), strict=True))
    graph.outputs = [in_memory(node) for node in old.outputs]
    graph.checks = old.checks
    return graph


def _members_and_copies(partition: Partition, group: Group) -> dict[Node, None]:
    """The nodes of the kernel's body, producers first."""
    found = set(group.members)
    pending = list(found)
    while pending:
        for operand in pending.pop().operands:
            is_scalar = isinstance(operand.op, ops.Constant) and not is_stored(operand)
            if operand not in found and (is_scalar or partition.is_free(operand)):
                found.add(operand)
                pending.append(operand)
    return dict.fromkeys(sorted(found, key=partition.place.__getitem__))


def _operands(nodes: dict[Node, None], outputs: list[Node]) -> list[Node]:
    """What a body reads, in an order that its own structure decides, so equal bodies agree."""
    seen: dict[Node, None] = {}
    pending = [*nodes, *reversed(outputs)]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen[node] = None
            pending += reversed(node.operands) if node in nodes else ()
    return [node for node in seen if node not in nodes]


def _sources(partition: Partition, nodes: dict[Node, None], computed: set[str]) -> Sources:
    """The model's nodes whose work a kernel does.

    A view that several ops need bears the name of the first, so a name that is `computed` goes
    only to the kernels that compute it.
    """
    working = [x for x in nodes if x.operands and x not in partition.generated]
    own = {name for x in working if x in partition.owner for name in x.sources}
    names = merge_sources(x.sources for x in working)
    return tuple(name for name in names if name in own or name not in computed)


def _kernel(
    group: Group, operands: list[Node], nodes: list[Node], outputs: list[Node]
) -> ops.Kernel:
    b = Builder()
    copies = {x: b.input(x.dtype, x.shape) for x in operands}
    for node in nodes:
        copies[node] = b.graph.add(node.op, [copies[x] for x in node.operands], node.sources)
    body = b.finish(*(copies[x] for x in outputs))
    description = group.description.moved(copies)
    if len(description.anchors) > 1:  # In the body's own order, so that equal kernels agree.
        anchors = tuple(x for x in body.nodes() if x in description.anchors)
        description = replace(description, anchors=anchors)
    return ops.Kernel(description, group.kind, body)
