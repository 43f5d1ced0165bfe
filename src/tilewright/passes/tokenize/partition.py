"""The state of tokenization: which group owns each node.

A *free* node costs nothing to repeat (a view, a `Widen`, or cheap arithmetic on constants and
positions), so unless a group owns it, every kernel that needs it gets a copy.

Invariant: each group has a time, later than its producers' and earlier than its consumers', where
a node without a group has its place in the graph's order. So groups never form a cycle.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from tilewright.ir import ops
from tilewright.ir.access import before_reshapes
from tilewright.ir.graph import Graph, Node
from tilewright.ir.kernels import Description
from tilewright.ir.layouts import Pack
from tilewright.ir.scaled import Widen

MOST_MEMBERS = 64
"""Bounds the size of a kernel, and the depth to which its emitter recurses."""

MOST_GENERATED = 24
"""Bounds the expression that a free node stands for."""


@dataclass(eq=False)
class Group:
    description: Description
    kind: str
    time: float
    members: list[Node] = field(default_factory=list)


def is_stored(node: Node) -> bool:
    """Whether the value is in memory before any kernel runs."""
    return isinstance(node.op, ops.Input | Pack) or (
        isinstance(node.op, ops.Constant) and node.rank > 0
    )


def is_structural(node: Node) -> bool:
    """Whether the entry function runs it, and no kernel."""
    return isinstance(node.op, ops.BindSize | ops.MultiResult | ops.Result)


class Partition:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = graph.nodes()
        self.place = {node: place for place, node in enumerate(self.nodes)}
        self.owner: dict[Node, Group] = {}
        self.generated: dict[Node, int] = {}
        """For nodes that need nothing but constants and sizes, how many ops that takes."""
        for node in self.nodes:
            # The graph keeps the binder of a size, and all that feeds it, even if nothing needs it.
            node.users = {user: None for user in node.users if user in self.place}
            self._note_if_generated(node)
        structural = filter(is_structural, self.nodes)
        self.wanted = [*graph.outputs, *(x for node in structural for x in node.operands)]
        """What the entry function itself reads or hands out."""
        self.needed_in_memory = set(map(before_reshapes, self.wanted))

    def _note_if_generated(self, node: Node) -> None:
        op = node.op
        is_cheap = isinstance(op, ops.View | ops.Cast | ops.Bitcast) or (
            isinstance(op, ops.Elementwise) and not (op.function.costly and node.rank)
        )
        if isinstance(op, ops.Constant | ops.Iota | ops.Sizes | Pack):
            self.generated[node] = 0
        elif is_cheap and all(x in self.generated for x in node.operands):
            cost = isinstance(op, ops.Pointwise) + sum(self.generated[x] for x in node.operands)
            if cost <= MOST_GENERATED:
                self.generated[node] = cost

    @cached_property
    def after_gathers(self) -> set[Node]:
        """Gathers, and the pointwise ops and views that follow them and have no group as yet."""
        found = set[Node]()
        for node in self.nodes:
            follows = isinstance(node.op, ops.Pointwise | ops.View) and node not in self.owner
            if isinstance(node.op, ops.Gather) or (follows and not found.isdisjoint(node.operands)):
                found.add(node)
        return found

    def store(self, node: Node) -> None:
        """Has it in memory, row after row, even if it is a view."""
        self.needed_in_memory.add(before_reshapes(node))

    def is_free(self, node: Node) -> bool:
        if node in self.owner or is_stored(node):
            return False
        return isinstance(node.op, ops.View | Widen) or node in self.generated

    def is_unassigned(self, node: Node) -> bool:
        return not (node in self.owner or is_stored(node) or is_structural(node))

    def time(self, node: Node) -> float:
        return self.owner[node].time if node in self.owner else self.place[node]

    def new_group(self, description: Description, members: Iterable[Node], time: float) -> Group:
        group = Group(description, description.kind, time)
        for node in members:
            self.add(group, node)
        return group

    def group_of_one(self, description: Description, node: Node) -> Group:
        """A free node's place may be after that of a group that has moved ahead and reads it."""
        time: float = self.place[node]
        if self.is_free(node):
            before = min((self.time(user) for user, _ in self.uses(node)), default=math.inf)
            if before <= time:
                time = (
                    max(map(self.time, self.producers(node, ())), default=before - 1) + before
                ) / 2
        return self.new_group(description, [node], time)

    def add(self, group: Group, node: Node) -> None:
        group.members.append(node)
        self.owner[node] = group

    def uses(self, node: Node, within: Iterable[Node] = ()) -> Iterator[tuple[Node, Node]]:
        """Each consumer with its operand, looking through free nodes other than those `within`."""
        pending, seen = [node], {node, *within}
        while pending:
            operand = pending.pop()
            for user in operand.users:
                if user in seen:
                    continue
                if self.is_free(user) and user not in self.needed_in_memory:
                    seen.add(user)
                    pending.append(user)
                else:
                    yield user, operand

    def producers(self, node: Node, within: Collection[Node]) -> Iterator[Node]:
        """What must be computed before `node`, but for its own operands that are `within`."""
        pending, seen = [node], set(within)
        while pending:
            current = pending.pop()
            for operand in self.graph.dependencies(current):
                if operand in within and current is not node:
                    yield operand
                elif operand not in seen:
                    seen.add(operand)
                    if self.is_free(operand):
                        pending.append(operand)
                    elif not is_stored(operand):
                        yield operand
