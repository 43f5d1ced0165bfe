"""Runs a model that quantises and dequantises around its ops on the integers themselves.

Afterwards no `Quantize` or `Dequantize` is left: what remains of them is pointwise arithmetic,
which fuses into the epilogues of the products, or a lookup in a table.
"""

from tilewright.ir.graph import Graph
from tilewright.ir.quantization import Dequantize, Quantize
from tilewright.passes.context import Context
from tilewright.passes.decompose import decompose_where
from tilewright.passes.quantize import products, requantize, signs, tables, weights
from tilewright.rewrite.driver import apply_rules


def lower_quantization(graph: Graph, context: Context) -> bool:
    if not any(isinstance(node.op, Quantize | Dequantize) for node in graph.nodes()):
        return False
    apply_rules(graph, [*requantize.exact_rules, *signs.rules(context.target)])
    apply_rules(graph, products.rules(context.remarks))
    if context.target.vector_bytes <= tables.WIDEST_VECTOR:
        apply_rules(graph, tables.rules)
    apply_rules(graph, [*weights.rules, *requantize.scale_rules])
    decompose_where(graph, lambda node: isinstance(node.op, Quantize | Dequantize))
    return True
