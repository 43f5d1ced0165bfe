"""Rules, and the driver that applies them until none fits.

A rule returns a node of the same type that replaces the one it was given, or None. Rules have a
direction: each must bring the graph closer to a canonical form, so that no two undo each other.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property
from types import UnionType
from typing import Literal, NamedTuple, TypeAlias, TypeVar, get_type_hints

from tilewright.ir.builder import Builder
from tilewright.ir.graph import Graph, Node, Op, Sources, merge_sources
from tilewright.ir.ops import Broadcast, View
from tilewright.records import record

Root = TypeVar("Root", bound=Op)
Rewrite: TypeAlias = Callable[[Builder, Node, Root], Node | None]
"""Takes a builder, a node and that node's op."""

STEPS_PER_NODE = 200
"""More rewrites than this mean that some rules go round in a circle."""


class Proposal(NamedTuple):
    old: Node
    new: Node


@record
class Rule:
    """Replaces the node that it is offered. A subclass may search from there for another."""

    rewrite: Callable[..., Node | None]

    @property
    def name(self) -> str:
        return self.rewrite.__name__

    @cached_property
    def kinds(self) -> type[Op] | UnionType:
        """The ops that it is offered, as the annotation of its parameter `op` gives them."""
        kinds: type[Op] | UnionType = get_type_hints(self.rewrite)["op"]
        return kinds

    def propose(self, b: Builder, node: Node) -> Proposal | None:
        new = self.rewrite(b, node, node.op)
        return None if new is None or new is node else Proposal(node, new)

    def record(self, graph: Graph, done: Proposal, created: Sequence[Node]) -> None:
        """Hands the sources of the nodes that a rewrite erased on to those that it created."""
        if done.new in created:
            absorbed = absorbed_sources(graph, done.old.operands)
            done.new.sources = merge_sources([absorbed, done.new.sources])


class RuleSet(list[Rule]):
    """Rules in the order that they are tried. Decorate a function with `@rules.add` to add one."""

    def add(self, rewrite: Rewrite[Root]) -> Rewrite[Root]:
        self.append(Rule(rewrite))
        return rewrite


Watcher: TypeAlias = Callable[[Rule, Literal["before", "after"]], None]

watcher: ContextVar[Watcher] = ContextVar("watcher", default=lambda rule, moment: None)
"""Called around each rewrite, when the graph is whole. `check` stops a pass here to find a rule."""


class RewriteLoopError(AssertionError):
    pass


def apply_rules(graph: Graph, rules: Sequence[Rule], users_first: bool = False) -> int:
    """Rewrites producers before their users, or the reverse, and returns how many rules fired."""

    by_kind: dict[type, list[Rule]] = {}

    def rules_for(op: Op) -> list[Rule]:
        if (kind := type(op)) not in by_kind:
            by_kind[kind] = [rule for rule in rules if issubclass(kind, rule.kinds)]
        return by_kind[kind]

    graph.sweep()
    nodes = graph.nodes()
    budget = STEPS_PER_NODE * (len(nodes) + 10)
    pending = deque([x for x in (nodes[::-1] if users_first else nodes) if rules_for(x.op)])
    queued, fired = set(pending), 0
    while pending:
        node = pending.popleft()
        queued.remove(node)
        b = Builder(graph, node.sources)
        for rule in rules_for(node.op) if node in graph else ():
            if proposal := rule.propose(b, node):
                fired += 1
                if fired > budget:
                    raise RewriteLoopError(f"rewriting does not end; the last rule is {rule.name}")
                touched = dict.fromkeys([*_fire(graph, rule, proposal), node])
                again = [x for x in touched if x not in queued]
                pending.extendleft(reversed(again))
                queued.update(again)
                break
            if graph.fresh:
                graph.sweep()
    return fired


def _fire(graph: Graph, rule: Rule, proposal: Proposal) -> list[Node]:
    """Carries out a rewrite, and returns the nodes that deserve another look."""
    watcher.get()(rule, "before")
    changed = graph.replace(*proposal)
    created = graph.sweep()
    rule.record(graph, proposal, created)
    watcher.get()(rule, "after")
    return [*created, *changed]


def absorbed_sources(graph: Graph, nodes: Sequence[Node]) -> Sources:
    """The sources of those of `nodes` and their producers that were just erased, producers first.

    A broadcast and the views under it do not count. They do no work, and all the ops that spread
    one operand share them, under the name of the first.
    """
    found: dict[tuple[Node, bool], None] = {}
    stack = [(node, False) for node in nodes]
    while stack:
        node, spread = stack.pop()
        spread = isinstance(node.op, Broadcast) or (spread and isinstance(node.op, View))
        if node.operands and node not in graph and (node, spread) not in found:
            found[node, spread] = None
            stack += [(x, spread) for x in node.operands]
    return merge_sources(node.sources for node, spread in reversed(found) if not spread)
