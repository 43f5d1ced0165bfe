"""Brings a graph to the canonical form that later passes match.

Constants and shape arithmetic are folded, views are merged, and broadcasts come as late as they
can. Common subexpressions and dead code need no rule: the graph never holds either.
"""

from tilewright.ir.graph import Graph
from tilewright.passes.context import Context
from tilewright.passes.simplify import arithmetic, reductions, views
from tilewright.rewrite.driver import apply_rules

RULES = [*arithmetic.rules, *reductions.rules, *views.rules]


def simplify(graph: Graph, context: Context) -> None:
    apply_rules(graph, RULES)
