"""Recognises softmax, norms, activations, rotary embeddings and attention, however spelled.

The graph must be simplified. Each rule matches one canonical form.
"""

from tilewright.ir.graph import Graph
from tilewright.passes.context import Context
from tilewright.passes.raising import activations, attention, norms, rotary, softmax
from tilewright.rewrite.driver import apply_rules

RULES = (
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
"""Each runs on the whole graph before the next. Attention builds on softmax."""


def raise_ops(graph: Graph, context: Context) -> bool:
    fired = 0
    for rule in (rule.afresh() for rule in RULES):
        fired += apply_rules(graph, [rule])
        context.remarks += rule.remarks()
    return fired > 0
