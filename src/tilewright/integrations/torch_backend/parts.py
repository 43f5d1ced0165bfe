"""Cuts a functional graph into parts that compile, and operators between them that do not.

    q, k = linear(x), linear(x)      part 1
    z = mul(view_as_complex(q), w)   eager
    attention(view_as_real(z), k)    part 2

Views, sizes and constants cost nothing, so they belong to no step: whoever needs one makes it.
Only whole tensors cross, then, and an eager operator sees the strides that it would in eager mode.
Eager operators keep their order, as random numbers need. The partitioners of `torch.fx.passes`
promise neither.
"""

import operator
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols

from tilewright.errors import Error
from tilewright.frontends.torch import read
from tilewright.frontends.torch.coverage import Refusal, is_number, refusal_of, unsupported
from tilewright.frontends.torch.inputs import Input, inputs_of
from tilewright.frontends.torch.places import place_of
from tilewright.frontends.torch.storage import is_strided, is_view, root_of, strided_nodes
from tilewright.frontends.torch.tensors import Tensor, is_whole, memory_order
from tilewright.ir.graph import expect
from tilewright.ir.program import Program
from tilewright.records import record

_WRITES = re.compile(r"aten\.(copy|\w+_scatter)\.")
"""The operators whose results have the strides of their first operands, gaps included."""


@record
class Reading:
    inputs: dict[str, Input]
    program: Program

    @classmethod
    def of(cls, module: Any, frozen: Mapping[str, Tensor] | None = None) -> Self:
        """Reading may fix a size, after which the module would declare other inputs."""
        inputs = inputs_of(module.graph)
        constants = {name: inputs.pop(name).fetch(x) for name, x in (frozen or {}).items()}
        return cls(inputs, read(module, constants=constants))


@record
class Part:
    module: Any
    inputs: list[Any]
    """The nodes of the whole graph that its placeholders stand for."""
    outputs: list[Any]


def _costs_nothing(node: Any) -> bool:
    if node.op != "call_function" or is_view(node):
        return True
    if node.target is operator.getitem:
        return False
    is_operator = isinstance(node.target, torch._ops.OperatorBase)
    return is_number(node) and (not is_operator or str(node.target).startswith("aten.sym_"))


def _is_unpredictable(node: Any) -> bool:
    """Whether it writes to an operand, or PyTorch 2.13 traces its result with the wrong rank."""
    if node.target is torch.ops.aten.unique_consecutive.default:
        return len(node.args) > 3 and (node.args[3] or 0) < 0
    return hasattr(node.target, "_schema") and bool(node.target._schema.is_mutable)


def _refusal_of_gaps(node: Any) -> Refusal | None:
    """Generated code gives dense tensors, where `empty_strided` and writes into it may not."""
    x = node
    while x.target is not torch.ops.aten.empty_strided.default:
        if not (is_view(x) or _WRITES.search(str(x.target))):
            return None
        x = x.args[0]
    if is_view(node) or memory_order(x.meta["val"]) is not None:
        return None
    return Refusal(str(node.target), f"{place_of(node)}: its result has gaps")


def _maker(node: Any) -> Any:
    while node.target is operator.getitem:
        node = node.args[0]
    return node


class Partition:
    """`steps` are parts and eager nodes, in order. The views among `kept` count as computed."""

    def __init__(self, module: Any, kept: Collection[Any]) -> None:
        self._module, graph = module, module.graph
        self._computed = {x for x in graph.nodes if not _costs_nothing(x)} | {*kept}
        live = {*self._computed}
        for node in reversed(graph.nodes):
            live.update(node.all_input_nodes if node in live else ())
        calls = [x for x in graph.nodes if x in live and x.op == "call_function"]
        calls = [x for x in calls if x is _maker(x) and (x in self._computed or is_view(x))]
        self.refusals: dict[Any, Refusal] = {
            x: why for x in calls if (why := refusal_of(x) or _refusal_of_gaps(x))
        }
        self._namers = _namers(graph)
        self._needed = self._sources(graph.output_node().all_input_nodes)
        self.steps: list[Any] = []
        self.readings: dict[Any, Reading] = {}
        """Of the module of each part."""
        # From the back, so that a part knows which of its values are needed.
        waiting = [calls]
        while waiting:
            nodes = waiting.pop()
            if len(nodes) > 1 and any(map(self._is_eager, nodes)):
                waiting += self._grouped(nodes)
            elif nodes and self._is_eager(nodes[0]):
                self._add(nodes[0], nodes[0].all_input_nodes)
            elif not self._add_part(nodes):
                waiting.append(nodes)
        self.steps.reverse()
        if self.refusals and not self._can_be_cut():
            raise unsupported(self.refusals.values())

    def _is_eager(self, node: Any) -> bool:
        """`as_strided` can see all of a storage, which a part might not pass on."""
        return node in self.refusals or (bool(self.refusals) and is_strided(node))

    def _can_be_cut(self) -> bool:
        """Whether something compiles, and no step would see that it is given a copy."""
        roots = (root_of(x.args[0]) for x in strided_nodes(self._module.graph))
        return (
            any(isinstance(step, Part) for step in self.steps)
            and not any(map(_is_unpredictable, self.refusals))
            and all(x.op == "placeholder" or is_whole(x.meta["val"]) for x in roots)
        )

    def _sources(self, nodes: Iterable[Any]) -> set[Any]:
        """The computed values that `nodes` are, or that eager mode makes them from."""
        found, waiting = set(), list(nodes)
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                if node not in self._computed or is_number(node):
                    waiting += node.all_input_nodes
        return found & self._computed

    def _grouped(self, nodes: list[Any]) -> Iterator[list[Any]]:
        """An eager node ends a part only if it needs one of its values."""
        part: dict[Any, None] = {}
        for node in nodes:
            if not self._is_eager(node):
                part[node] = None
                continue
            if any(_maker(x) in part for x in self._sources(node.all_input_nodes)):
                yield list(part)
                part = {}
            yield [node]
        yield list(part)

    def _add(self, step: Any, inputs: list[Any]) -> None:
        self.steps.append(step)
        self._needed |= self._sources(inputs)

    def _add_part(self, nodes: list[Any]) -> bool:
        """Or else refuses a node, as only reading shows whether a lowering takes its arguments."""
        members = dict.fromkeys(x for x in nodes if x in self._computed)
        results = [y for x in members for y in (x, *x.users) if y is x or _maker(y) is x]
        outputs = [x for x in results if x in self._needed and not is_number(x)]
        graph, copies = self._extracted(members, outputs)
        module = _LazyGraphModule(self._module, graph)
        originals = {copy.name: node for node, copy in copies.items()}
        try:
            reading = Reading.of(module)
        except Error as error:
            node = originals.get(getattr(error, "node_name", None))
            if node is None or copies[node].op != "call_function":
                raise
            self.refusals[_maker(node)] = Refusal(str(_maker(node).target), str(error))
            return False
        if outputs or reading.program.graph.checks:
            inputs = [originals[x.name] for x in graph.find_nodes(op="placeholder")]
            self._add(Part(module, inputs, outputs), inputs)
            self.readings[module] = reading
        return True

    def _extracted(
        self, members: Collection[Any], outputs: list[Any]
    ) -> tuple[Any, dict[Any, Any]]:
        """The graph of a part, and its copy of each node. A number is left as its formula."""
        graph = torch.fx.Graph()
        copies: dict[Any, Any] = {}
        sizes: list[Any] = []

        def is_inside(node: Any) -> bool:
            if (maker := _maker(node)) in self._computed:
                return maker in members
            return node.op != "placeholder" and not self._is_eager(maker)

        def take(node: Any, value: Any) -> None:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"] = value

        def copy(node: Any) -> Any:
            value = node.meta.get("val")
            if is_number(node):
                sizes.append(value)
                formula = graph.call_function(torch.sym_int, name=f"{node.name}_formula")
                formula.meta["val"] = value
                return formula
            if node not in copies and is_inside(node):
                copies[node] = graph.node_copy(node, copy)
            elif node not in copies:
                if node.op != "placeholder" and memory_order(value) is None:
                    value = value.new_empty(value.shape)  # Its traced gaps are not to be trusted.
                    expect(memory_order(value) is not None, f"'{node.name}' has an unknown layout")
                sizes.extend((*value.shape, *value.stride()))
                take(node, value)
            return copies[node]

        for node in members:
            copies[node] = graph.node_copy(node, copy)
        results = tuple(map(copy, outputs))
        for symbol in sorted(free_symbols(sizes) & self._namers.keys(), key=str):
            node = self._number_for(symbol)
            if not any(_maker(x) in members for x in self._sources([node])):
                take(node, node.meta["val"])
        graph.output(results)
        return graph, copies

    def _number_for(self, symbol: Any) -> Any:
        node, axis = self._namers[symbol]
        if axis is not None:
            graph, size = self._module.graph, node.meta["val"].shape[axis]
            with graph.inserting_before(graph.output_node()):
                node = graph.call_function(torch.ops.aten.sym_size.int, (node, axis))
            node.meta["val"], self._namers[symbol] = size, (node, None)
        return node


def _namers(graph: Any) -> dict[Any, tuple[Any, int | None]]:
    """For each symbol, the first number that it is, or the first tensor and axis that it sizes."""
    found: dict[Any, tuple[Any, int | None]] = {}
    for node in graph.nodes:
        value = node.meta.get("val")
        sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
        for axis, size in sizes:
            if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
                found.setdefault(size.node.expr, (node, axis))
    return found
