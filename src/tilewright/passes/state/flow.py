"""A program's values as one list, through its branches and loops, and what each is made from."""

from collections.abc import Iterable
from functools import reduce
from operator import or_

from tilewright.errors import Error
from tilewright.ir import ops
from tilewright.ir.graph import Check, Graph, Node
from tilewright.ir.program import Program
from tilewright.ir.sizes import is_static
from tilewright.records import record
from tilewright.runtime.edges import PLAIN


@record
class Pair:
    input: str
    output: str
    past: Node
    present: Node
    forms: tuple[Node, ...]
    """What `present` is in each branch that may give it."""

    @property
    def filled(self) -> list[Node]:
        """The forms that may have elements."""
        return [x for x in self.forms if x.type.count != 0]

    def refusal(self, problem: str) -> Error:
        return Error(f"state: '{self.output}' cannot feed '{self.input}': {problem}")

    def fits(self, form: Node) -> bool:
        sizes = zip(self.past.shape, form.shape, strict=False)
        differ = any(is_static(both) and both[0] != both[1] for both in sizes)
        return (form.dtype, form.rank) == (self.past.dtype, self.past.rank) and not differ


class Flow:
    def __init__(self, program: Program) -> None:
        graph = program.graph
        self.inputs = dict(zip(program.inputs, graph.inputs, strict=True))
        self.outputs = dict(zip(program.output_names, graph.outputs, strict=True))
        self.nodes: list[Node] = []
        """Producers come first, and a region's nodes before the op that holds it."""
        self.checks: list[Check] = []
        self.outer: dict[Node, Node] = {}
        """For an input of a region, the operand that it starts as."""
        self._carried: set[Node] = set()
        self._bits = {x: 1 << i for i, x in enumerate(graph.inputs)}
        """For each value, a bit for each input of the program that it is computed from."""
        self._walk(graph)
        plain = {x.spec.name for x in program.interface.inputs if x.edge == PLAIN}
        plain -= set(program.pairs.values())
        self.fed = {name: x for name, x in self.inputs.items() if name in plain}
        """The tensors that a caller passes."""
        self.pairs = [self._pair(output, input) for output, input in program.pairs.items()]

    def reads(self, node: Node, inputs: Iterable[Node]) -> bool:
        """Whether the elements of `node` depend on those of any of these inputs."""
        return bool(self._bits[node] & self._union(inputs))

    def resolved(self, node: Node) -> Node:
        """The value outside its regions that `node` stands for, or else itself."""
        while node in self.outer and node not in self._carried:
            node = self.outer[node]
        return node

    def forms(self, node: Node) -> list[Node]:
        """What it is in each branch that may give it."""
        node = self.resolved(node)
        return [x for output in branch_outputs(node) for x in self.forms(output)] or [node]

    def _pair(self, output: str, input: str) -> Pair:
        present = self.outputs[output]
        pair = Pair(input, output, self.inputs[input], present, tuple(self.forms(present)))
        for form in pair.filled or pair.forms:
            if not pair.fits(form):
                raise pair.refusal(f"one is {form.type}, and the other {pair.past.type}")
        return pair

    def _union(self, nodes: Iterable[Node]) -> int:
        return reduce(or_, (self._bits[x] for x in nodes), 0)

    def _walk(self, graph: Graph) -> None:
        self.checks += graph.checks
        for node in graph.nodes():
            bits = self._union(graph.dependencies(node))
            if isinstance(node.op, ops.If):
                for region, operands in node.op.cases(node.operands):
                    self._enter(region, operands, 0)
            elif isinstance(node.op, ops.Loop):
                self._carried.update(node.op.body.inputs[: node.op.carried])
                self._enter(node.op.body, node.operands, bits)
            elif outputs := branch_outputs(node):
                bits = self._union([node.operands[0].operands[0], *outputs])
            self._bits.setdefault(node, bits)
            self.nodes.append(node)

    def _enter(self, region: Graph, operands: Iterable[Node], bits: int) -> None:
        for inner, operand in zip(region.inputs, operands, strict=True):
            self.outer[inner], self._bits[inner] = operand, self._bits[operand] | bits
        self._walk(region)


def branch_outputs(node: Node) -> list[Node]:
    """For a result of an `If`, what its two branches give."""
    if isinstance(node.op, ops.Result) and isinstance(branch := node.operands[0].op, ops.If):
        return [region.outputs[node.op.position] for region in branch.regions()]
    return []
