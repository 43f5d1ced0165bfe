"""The road from a graph to native code, in order."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from tilewright.ir.graph import Graph
from tilewright.passes.context import Context
from tilewright.passes.simplify import simplify
from tilewright.passes.unify import unify_sizes

Pass: TypeAlias = Callable[[Graph, Context], None]

PASSES: dict[str, Pass] = {
    "unify": unify_sizes,
    "simplify": simplify,
}


def run_passes(graph: Graph, context: Context, names: Iterable[str] = PASSES) -> None:
    for name in names:
        PASSES[name](graph, context)
