"""Moves slices towards the inputs, so that what they leave out is never computed.

A node is narrowed only if all of its users are slices that lie within one cut, and the narrow node
then replaces it. So no work is ever done twice. Users come first, which lets the two paths of a
residual bring their slices to the node that they share before that is looked at.

The channels of a 1 × 1 convolution are also cut where slices divide them up.
"""

from tilewright.ir.graph import Graph
from tilewright.passes.context import Context
from tilewright.passes.decompose import decompose_where
from tilewright.passes.slices.cuts import Selection
from tilewright.passes.slices.rules import RULES
from tilewright.rewrite.driver import apply_rules


def lift_slices(graph: Graph, context: Context) -> bool:
    moved = apply_rules(graph, RULES, users_first=True) > 0
    decompose_where(graph, lambda node: isinstance(node.op, Selection))
    return moved
