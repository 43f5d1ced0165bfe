"""Gives one name to sizes that the checks at the call make equal.

A position table sliced to `min(length, 512)` and added to `length` rows has `length` rows, or the
call fails. Saying so everywhere turns the reshapes between such sizes into identities.
"""

from collections.abc import Callable
from functools import cache

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.graph import Graph, Node
from tilewright.ir.sizes import (
    Atom,
    Size,
    Substitution,
    Symbol,
    abbreviated,
    complexity,
    stage,
    substitute,
    symbols_in,
)
from tilewright.passes.context import Context


def unify_sizes(graph: Graph, context: Context) -> None:
    names: dict[Atom, Size] = {}
    rename, mentioned = Substitution(names), set[Symbol]()
    for check in graph.checks:
        if not check.equal or stage(check.left) or stage(check.right):
            continue
        # Of two that are equally simple, one that already names others goes on doing so.
        pair = map(rename, (check.left, check.right))
        simple, other = sorted(pair, key=lambda size: (complexity(size), size not in mentioned))
        if not isinstance(other, Atom) or simple == other or abbreviated(simple) != simple:
            continue
        if substitute(simple, {other: 0}) == simple:
            if other.symbols <= mentioned:
                names = {atom: substitute(size, {other: simple}) for atom, size in names.items()}
            names[other] = simple
            mentioned |= symbols_in([simple])
            rename = Substitution(names)
    if names:
        rename_sizes(graph, cache(rename))


def rename_sizes(graph: Graph, rename: Callable[[Size], Size]) -> None:
    """Rebuilds `graph` and its regions. Checks keep their sizes, as they justify the change."""
    renamed = Graph()
    copies: dict[Node, Node] = {}
    for node in graph.nodes():
        for region in node.op.regions():
            rename_sizes(region, rename)
        b = Builder(renamed, node.sources)
        copy = b.emit(node.op.map_sizes(rename), *(copies[x] for x in node.operands))
        shape = tuple(map(rename, node.shape))
        copies[node] = copy if copy.shape == shape else b.emit(ops.Reshape(shape), copy)
    renamed.inputs = [copies[node] for node in graph.inputs]
    renamed.outputs = [copies[node] for node in graph.outputs]
    renamed.checks = graph.checks
    graph.become(renamed)
