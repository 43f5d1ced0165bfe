"""What a front end returns: a graph, and the interface that the model declares."""

from dataclasses import dataclass, field

from tilewright.ir.graph import Graph, TensorType


@dataclass
class Program:
    graph: Graph
    inputs: dict[str, TensorType]
    """The declared type of each graph input, in order. Every size is an int or a lone symbol.

    Calls are checked against these, and bind the symbols from them. The graph's own input types
    may drift, as sizes that must be equal are given one name.
    """
    output_names: list[str]
    metadata: dict[str, str] = field(default_factory=dict)
