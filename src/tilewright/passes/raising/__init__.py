"""Recognises softmax, norms, activations, rotary embeddings and attention, however spelled.

The graph must be simplified, and is left so. Each rule matches one canonical form.
"""

from tilewright.ir.graph import Graph
from tilewright.passes.context import Context
from tilewright.passes.raising import activations, attention, norms, rotary, softmax
from tilewright.passes.raising.search import apply_raiser
from tilewright.passes.simplify import simplify

RAISERS = (
    softmax.normalize_before_product,
    softmax.softmax,
    softmax.log_softmax,
    softmax.log_or_exp_of_softmax,
    norms.norm,
    activations.activation,
    rotary.rotate_half,
    rotary.rotate_pairs,
    attention.attention,
)
"""In the order that they run. Attention builds on softmax."""


def raise_ops(graph: Graph, context: Context) -> None:
    for raiser in RAISERS:
        context.remarks += apply_raiser(graph, raiser)
    simplify(graph, context)
