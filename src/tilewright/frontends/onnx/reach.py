"""Which names the nodes of a graph read, their subgraphs included."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

import onnx


def needed(graph: onnx.GraphProto, wanted: set[str]) -> list[onnx.NodeProto]:
    """The nodes that the wanted values depend on, in their order."""
    producers = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
    found, pending = set(), [producers[name] for name in wanted if name in producers]
    while pending:
        if (place := pending.pop()) not in found:
            found.add(place)
            pending += [producers[x] for x in _read_by(graph.node[place]) if x in producers]
    return [graph.node[place] for place in sorted(found)]


def occasions(nodes: Iterable[onnx.NodeProto], inputs: Iterable[str]) -> dict[str, Hashable]:
    """For each input that some calls never read, the branches that do."""
    always, branches = set[str](), defaultdict[str, list[Hashable]](list)
    for place, node in enumerate(nodes):
        cases = [{*_read_in(x.g)} for x in node.attribute] if node.op_type == "If" else []
        always.update([*node.input, *set.intersection(*cases)] if cases else _read_by(node))
        for number, names in enumerate(cases):
            for name in names:
                branches[name].append((place, number))
    return {name: tuple(branches[name]) for name in inputs if name not in always}


def _read_by(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    yield from (name for x in node.attribute if x.HasField("g") for name in _read_in(x.g))


def _read_in(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (x.name for x in graph.output)
    yield from (name for node in graph.node for name in _read_by(node))
