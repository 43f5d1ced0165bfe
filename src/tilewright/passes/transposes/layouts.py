"""The graph seen without its transposes: values that have an order, and readers that want one.

A transpose stands wherever the two differ. Choosing another form for a node changes what it gives
and what it wants, and nothing is rewritten until `rebuild`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple, TypeAlias

from tilewright.ir import composites, ops, scaled
from tilewright.ir.axes import Order, permute, places
from tilewright.ir.builder import Builder
from tilewright.ir.graph import Graph, Node, Op, Sources
from tilewright.passes.transposes.carry import Form, written_form
from tilewright.passes.transposes.orders import (
    identity,
    is_free,
    is_transparent,
    operand_order,
    origin,
)
from tilewright.plans.products import Product, ScaledProduct
from tilewright.targets.target import Position, TransposePolicy

Region: TypeAlias = Mapping[Node, Form]
"""Connected nodes, each with the form that it takes if it moves."""

PRODUCT_OPERANDS: dict[type[Op], tuple[Position, ...]] = {
    ops.MatMul: (Position.OPERAND_A, Position.OPERAND_B),
    composites.Attention: (Position.OPERAND_A, Position.OPERAND_B, Position.OPERAND_B),
    scaled.ScaledAttention: (Position.OPERAND_A, Position.OPERAND_B, Position.OPERAND_B),
    Product: (Position.OPERAND_A, Position.OPERAND_B),
    ScaledProduct: (Position.OPERAND_A,),
    scaled.Narrow: (Position.OPERAND_A,),
}
"""The ops that may absorb a transpose, and what the target calls their first operands."""


class Choice(NamedTuple):
    """That a node of a region moves, or stays as it is written."""

    node: Node
    moves: bool


@dataclass
class PossibleTranspose:
    """A transpose of `value`, which is needed if `given` holds and so does any of `readers`.

    None stands for a node outside the region, which has no choice.
    """

    value: Node
    given: Choice | None
    readers: list[Choice | None] = field(default_factory=list)
    exposing: list[Choice | None] = field(default_factory=list)
    """The readers for which no product would absorb it."""


Demand: TypeAlias = tuple[Order, Position | None]
"""The order in which a value is wanted, and as which operand of a product."""


class Layouts:
    def __init__(self, graph: Graph, absorbs: TransposePolicy) -> None:
        self.graph = graph
        self.absorbs = absorbs
        self.nodes = graph.nodes()
        self.moved: dict[Node, Form] = {}
        self._readers: dict[Node, dict[Node, None]] = defaultdict(dict)
        self._outputs: dict[Node, list[Demand]] = defaultdict(list)
        self._tallies: dict[Node, Counter[Demand]] = {}
        self._demands = cache(_demands)
        for node in self.nodes:
            for value in () if is_transparent(node) else _values_read(node):
                self._readers[value][node] = None
        for output in graph.outputs:
            value, order = origin(output, identity(output))
            self._outputs[value].append((order, None))

    def move(self, node: Node, form: Form) -> None:
        self.moved[node] = form
        for value in _values_read(node):
            self._tallies.pop(value, None)

    def possible_transposes(self, region: Region) -> list[PossibleTranspose]:
        """Every transpose that is, or could come to be, in the region or at its edge."""
        wanted: dict[Node, list[tuple[Choice | None, Demand]]] = {node: [] for node in region}
        for node, form in region.items():
            for choice, own in (Choice(node, False), None), (Choice(node, True), form):
                for value, demand in self._demands(node, own):
                    wanted.setdefault(value, []).append((choice, demand))
        found: list[PossibleTranspose] = []
        for value, demands in wanted.items():
            if isinstance(value.op, ops.Constant) or value.rank - value.shape.count(1) < 2:
                continue
            # A value such as a mask has readers in every layer, so those outside are only counted.
            inside = [demand for choice, demand in demands if choice and not choice.moves]
            demands += [(None, x) for x, n in self._tally(value).items() if n > inside.count(x)]
            for given, have in self._results(value, region):
                by_order: dict[Order, PossibleTranspose] = {}
                for reader, (order, position) in demands:
                    if not is_free(value, have, order):
                        transpose = by_order.setdefault(order, PossibleTranspose(value, given))
                        transpose.readers.append(reader)
                        if not self._is_absorbed(value, places(order, have), position):
                            transpose.exposing.append(reader)
                found += by_order.values()
        return found

    def _tally(self, value: Node) -> Counter[Demand]:
        """What is wanted of it, as the nodes now stand."""
        if value not in self._tallies:
            made = (x for y in self._readers[value] for x in self._demands(y, self.moved.get(y)))
            demands = [demand for read, demand in made if read is value]
            self._tallies[value] = Counter(demands + self._outputs[value])
        return self._tallies[value]

    def _result(self, node: Node) -> Order:
        return self.moved[node].result if node in self.moved else identity(node)

    def _results(self, node: Node, region: Region) -> list[tuple[Choice | None, Order]]:
        if node not in region:
            return [(None, self._result(node))]
        return [(Choice(node, False), identity(node)), (Choice(node, True), region[node].result)]

    def _is_absorbed(self, value: Node, permutation: Order, position: Position | None) -> bool:
        if position is not None and self.absorbs(permutation, position):
            return True
        is_result = type(value.op) in PRODUCT_OPERANDS and self.graph.use_count(value) == 1
        return is_result and self.absorbs(permutation, Position.RESULT)

    def rebuild(self) -> None:
        """Rewrites the graph. Each node is built once, so that nothing is computed twice."""
        rebuilt = Graph()
        built: dict[tuple[Node, Order], Node] = {}
        arranged = partial(self._arranged, rebuilt, built)
        for node in self.nodes:
            if not is_transparent(node):
                form = self.moved.get(node) or written_form(node)
                operands = [arranged(node.operands[i], p, node.sources) for i, p in form.operands]
                built[node, form.result] = rebuilt.add(form.op, operands, node.sources)
        rebuilt.inputs = [built[node, identity(node)] for node in self.graph.inputs]
        rebuilt.outputs = [arranged(x, identity(x), x.sources) for x in self.graph.outputs]
        rebuilt.checks = self.graph.checks
        self.graph.become(rebuilt)

    def _arranged(
        self,
        rebuilt: Graph,
        built: dict[tuple[Node, Order], Node],
        node: Node,
        order: Order,
        sources: Sources,
    ) -> Node:
        if (node, order) in built:
            return built[node, order]
        if is_transparent(node):
            inner = operand_order(node, order)
            x = self._arranged(rebuilt, built, node.operands[0], inner, node.sources)
            if isinstance(node.op, ops.Broadcast):
                axes = tuple(sorted(places(node.op.axes, order)))
                x = rebuilt.add(ops.Broadcast(permute(node.shape, order), axes), [x], node.sources)
        else:
            own = self._result(node)
            x = Builder(rebuilt, sources).transpose(built[node, own], places(order, own))
        return built.setdefault((node, order), x)


def _demands(reader: Node, form: Form | None) -> list[tuple[Node, Demand]]:
    """What it wants of the values behind its operands, in that form or else as it is written."""
    positions = iter(_operand_positions(reader))
    operands = (form or written_form(reader)).operands
    origins = [origin(reader.operands[port], order) for port, order in operands]
    return [(value, (order, next(positions, None))) for value, order in origins]


def _operand_positions(reader: Node) -> tuple[Position, ...]:
    """A product also absorbs what it reads through a reshape, as it does shared heads."""
    if isinstance(reader.op, ops.Reshape) and len(reader.users) == 1:
        (user,) = reader.users
        return PRODUCT_OPERANDS.get(type(user.op), ())[user.operands.index(reader) :]
    return PRODUCT_OPERANDS.get(type(reader.op), ())


def _values_read(node: Node) -> Iterator[Node]:
    for x in node.operands:
        while is_transparent(x):
            x = x.operands[0]
        yield x


def transposes_beside(nodes: Iterable[Node]) -> list[Node]:
    neighbours = (x for node in nodes for x in (*node.operands, *node.users))
    return [x for x in neighbours if isinstance(x.op, ops.Transpose)]
