"""How many bits each product may take, where `precision` goes by the names of a model's nodes."""

from tilewright.ir import ops
from tilewright.ir.composites import Attention, Conv
from tilewright.ir.graph import Graph, Node, Sources
from tilewright.ir.origins import aliases_of
from tilewright.ir.scaled import BlockMatMul, CodedMatMul
from tilewright.options import EVERY_NODE, FULL_PRECISION
from tilewright.passes.context import Context


def product_names(graph: Graph) -> frozenset[str]:
    """The nodes of a model that multiply, from its graph as that was read."""
    kinds = ops.MatMul | BlockMatMul | CodedMatMul | Conv | Attention
    return frozenset(
        name for x in graph.all_nodes() if isinstance(x.op, kinds) for name in x.sources
    )


def own_names(product: Node, context: Context) -> Sources:
    """Without the transposes, scales and softmaxes that it has absorbed, which have no say."""
    return tuple(x for x in product.sources if x in context.products) or product.sources


def bits_for(product: Node, context: Context) -> int:
    """One that several nodes were merged into takes the widest of their settings."""
    return max(bits for _, bits in _matches(product, context))


def is_singled_out(product: Node, context: Context) -> bool:
    """Whether it has a setting of its own, which no default may overrule."""
    return any(pattern != EVERY_NODE for pattern, _ in _matches(product, context))


def _matches(product: Node, context: Context) -> list[tuple[str, int]]:
    if isinstance(precision := context.precision, int):
        return [(EVERY_NODE, precision)]
    found = (precision.last_match(aliases_of(name)) for name in own_names(product, context) or [""])
    return [match or (EVERY_NODE, FULL_PRECISION) for match in found]
