"""What a front end returns: a graph, and the interface that the model declares."""

from dataclasses import dataclass, field, replace

from tilewright.ir.graph import Graph, Node, TensorType
from tilewright.ir.ops import Kernel
from tilewright.ir.sizes import Symbol
from tilewright.runtime.edges import PLAIN
from tilewright.runtime.executable import Interface, Port, TensorSpec
from tilewright.runtime.guards import Guard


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
    declared: Interface | None = None
    """The ports that those tensors make up. None stands for the tensors themselves."""
    guards: tuple[Guard, ...] = ()
    """What the reader assumed of a call."""
    data_files: dict[str, object] = field(default_factory=dict)
    """The further files that the source names, each with its version when reading began."""
    allowed_precision: int | None = None
    """What the source says that all of its products can do with. It is never taken unasked."""
    pairs: dict[str, str] = field(default_factory=dict)
    """The last outputs, each with the input that it feeds, until the pass `state` takes them."""
    lengths: dict[str, Symbol] = field(default_factory=dict)
    """Inputs that hold a length for each item of a batch, and the size that all of those are."""

    @property
    def interface(self) -> Interface:
        """A plain output is described as the graph now has it."""
        outputs = {spec.name: Port(spec) for spec in self.output_specs}
        if self.declared is None:
            return Interface((*map(Port, self.input_specs),), (*map(Port, self.output_specs),))
        ports = (outputs[x.spec.name] if x.edge == PLAIN else x for x in self.declared.outputs)
        return replace(self.declared, outputs=tuple(ports))

    @property
    def input_specs(self) -> tuple[TensorSpec, ...]:
        return tuple(spec_of(name, type) for name, type in self.inputs.items())

    @property
    def output_specs(self) -> tuple[TensorSpec, ...]:
        outputs = zip(self.output_names, self.graph.outputs, strict=True)
        return tuple(spec_of(name, node.type) for name, node in outputs)

    def copy(self) -> "Program":
        """One that passes can rewrite without changing this one. It shares weights and kernels."""
        return replace(self, graph=_copy(self.graph))


def _copy(graph: Graph) -> Graph:
    copy = Graph()
    copies: dict[Node, Node] = {}
    for node in graph.nodes():
        attributes = {} if isinstance(node.op, Kernel) else node.op.attributes()
        regions = {name: _copy(x) for name, x in attributes.items() if isinstance(x, Graph)}
        op = replace(node.op, **regions) if regions else node.op
        copies[node] = copy.add(op, [copies[x] for x in node.operands], node.sources)
    copy.inputs, copy.outputs = (
        [copies[x] for x in nodes] for nodes in (graph.inputs, graph.outputs)
    )
    copy.checks = dict(graph.checks)
    copy.sweep()
    return copy


def spec_of(name: str, type: TensorType) -> TensorSpec:
    shape = (
        n if isinstance(n, int) else n.name if isinstance(n, Symbol) else str(n) for n in type.shape
    )
    return TensorSpec(name, type.dtype, tuple(shape))
