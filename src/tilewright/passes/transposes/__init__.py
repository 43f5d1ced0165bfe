"""Removes transposes, and so chooses the layout of every tensor.

A transpose can sink into the ops that produce its operand, or be lifted past those that use its
result, and cancels where it meets its inverse. Single steps of that kind often gain nothing until
the last, as when both branches of a residual block must turn channels-last together. So each
permutation is first spread as far as ops carry it, and a minimum cut then picks the part of that
region which is best permuted.

Invariants:
- The number of elements that transposes move never rises. Where symbolic counts cannot be
  compared, that holds for typical sizes.
- A node changes its form but is never copied, so no shared product is computed twice.
- A round visits each form of each node once, and the number of rounds is bounded.
"""

from collections import deque
from collections.abc import Iterator
from operator import itemgetter
from typing import TypeAlias

from tilewright.ir import ops
from tilewright.ir.access import only_reshapes
from tilewright.ir.axes import Order
from tilewright.ir.graph import Graph, Node, merge_sources
from tilewright.passes.context import Context, Remark
from tilewright.passes.transposes import planes
from tilewright.passes.transposes.carry import RESULT, Form, carry
from tilewright.passes.transposes.costs import Move, best_move
from tilewright.passes.transposes.layouts import Layouts, Region, transposes_beside
from tilewright.passes.transposes.orders import identity, is_free, operand_order, unsqueezed_order
from tilewright.rewrite.driver import apply_rules

MOST_ROUNDS = 8
"""A node moves once in a round. It needs another only if a second permutation then reaches it."""

Arrival: TypeAlias = tuple[Node, int, Order]
"""An order that reaches a port of a node."""


def move_transposes(graph: Graph, context: Context) -> bool:
    """One round. Says whether any node moved."""
    layouts = Layouts(graph, context.target.absorbs_transpose)
    for candidate in _most_promising(layouts):
        # Earlier moves may have taken some of its nodes, or changed what it gains.
        region = {node: form for node, form in candidate.items() if node not in layouts.moved}
        if move := best_move(region, layouts.possible_transposes(region)):
            for node in move.nodes:
                layouts.move(node, region[node])
            context.remarks.append(_remark(move))
    if layouts.moved:
        layouts.rebuild()
    return bool(layouts.moved) or apply_rules(graph, planes.rules) > 0


def _most_promising(layouts: Layouts) -> list[Region]:
    """The regions that gain from a move, best first, so that cancelling comes before shifting."""
    moves = ((best_move(x, layouts.possible_transposes(x)), x) for x in _regions(layouts.nodes))
    gains = [(move.gain, region) for move, region in moves if move]
    return [region for _, region in sorted(gains, key=itemgetter(0), reverse=True)]


def _regions(nodes: list[Node]) -> Iterator[Region]:
    """For each transpose, the nodes that could take it in: its producers, then its users."""
    tried: set[tuple[Node, Form]] = set()
    for node in nodes:
        if isinstance(node.op, ops.Transpose):
            sinking = _at_producer(node.operands[0], node.op.permutation)
            for start in [*sinking, *_at_users(node, node.op.inverse)]:
                if region := _spread(start, tried):
                    yield region


def _spread(start: Arrival, tried: set[tuple[Node, Form]]) -> Region:
    region: dict[Node, Form] = {}
    pending = deque([start])
    while pending:
        node, port, order = pending.popleft()
        if node in region:
            continue
        form = carry(node, port, order)
        if form is None or (node, form) in tried:
            continue
        tried.add((node, form))
        region[node] = form
        for port, order in form.operands:
            pending += _at_producer(node.operands[port], order)
        pending += _at_users(node, form.result)
    return region


def _at_producer(value: Node, order: Order) -> list[Arrival]:
    while isinstance(value.op, ops.Broadcast):
        value, order = value.operands[0], operand_order(value, order)
    return [] if is_free(value, identity(value), order) else [(value, RESULT, order)]


def _at_users(value: Node, order: Order) -> list[Arrival]:
    if is_free(value, identity(value), order):
        return []
    found: list[Arrival] = []
    for user in value.users:
        if isinstance(user.op, ops.Broadcast) and only_reshapes(user):
            found += _at_users(user, unsqueezed_order(user.op, order))  # As a stack has.
        else:
            found.append((user, user.operands.index(value), order))
    return found


def _remark(move: Move) -> Remark:
    before, after = move.before, move.after
    sources = merge_sources(node.sources for node in transposes_beside(move.nodes))
    if after.count < before.count:
        action = f"removed {before.count - after.count} of {before.count} transposes"
    else:
        action = "moved transposes to where they cost less"
    message = f"{action}: {after.elements} elements move instead of {before.elements}"
    return Remark("transposes", "applied", sources, message)
