"""Which keys an attention can see, however its mask is spelled.

The score function is monotone, so its values at the two extremes of the product bound each score.
A key is *hidden* from a query if its score is certain to lie well below a floor. That leaves it a
weight of exactly 0, provided that some other key is certain to reach the floor. A query with no
such key is *blind*, and its result may depend on every token of its item.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import ANY_PRODUCT, Attention
from tilewright.ir.dtypes import F16, FLOATS, U8, working_type
from tilewright.ir.folding import scalar_of
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import coordinates
from tilewright.ir.ragged import Side, in_items
from tilewright.ir.sizes import Shape, Size
from tilewright.passes.padding.bounds import Bounds
from tilewright.passes.padding.tokens import varying_axes
from tilewright.rewrite.patterns import applies

UNDERFLOW = 110
"""The exponential of a number this far below 0 is 0 in f32."""

LARGEST_HALF = 65504.0

LEAST_PENALTY = 4096
"""A smaller constant is a bias, and no mask."""

USUAL_PENALTIES = (1e4, math.inf)
"""What a mask that the caller gives as floats may subtract."""

SHARE_OF_PRODUCT = 0.45
"""Of a penalty. The floor lies half way down, which leaves some room for biases."""


class Batch(NamedTuple):
    items: Size
    length: Size

    def __str__(self) -> str:
        return f"[{self.items}, {self.length}]"


class Threshold(NamedTuple):
    product: float
    """No product of a query and a key is larger in size."""
    floor: float


class Masks:
    """The attentions of a graph whose masks follow from its inputs."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, graph.nodes()
        self.alive = set(self.nodes)
        self.late: set[Node] = set()
        """Attentions, and all that follows from them."""
        for node in self.nodes:
            if isinstance(node.op, Attention) or not self.late.isdisjoint(graph.dependencies(node)):
                self.late.add(node)
        self._ancestors, self._bounds = cache(_ancestors), Bounds()
        self.refusals: dict[str, Node] = {}
        """Each reason why a mask cannot be used, with the first attention that it holds for."""
        found = ((x, self._batch_of(x)) for x in self.nodes if isinstance(x.op, Attention))
        self._batches = {node: batch for node, batch in found if batch}

    def batches(self) -> list[Batch]:
        return list(dict.fromkeys(self._batches.values()))

    def attentions(self, batch: Batch) -> list[Node]:
        return [node for node, own in self._batches.items() if own == batch]

    def inputs_of(self, *nodes: Node) -> list[Node]:
        return [x for x in self._ancestors(*nodes) if isinstance(x.op, ops.Input)]

    def _batch_of(self, node: Node) -> Batch | None:
        """The items are those of an input that the mask comes from. A wrong guess packs nothing."""
        op, k, extras = node.op, node.operands[1], _extras(node)
        assert isinstance(op, Attention)
        if Side.KEYS in (op.packed or ()) or k.shape[-2] in (0, 1):
            return None
        if not ((inputs := self.inputs_of(*extras)) and self._penalties(node)):
            return None
        if refusal := self._refusal(op, extras):
            self.refusals.setdefault(refusal, node)
            return None
        inputs.sort(key=lambda x: x.shape[1:] != k.shape[-2:-1])  # Weights may be inputs too.
        counts = [*(x.shape[0] for x in inputs if x.rank and x.shape[0] not in (0, 1)), 1]
        return next((Batch(n, k.shape[-2]) for n in counts if holds_items(node, k.shape, n)), None)

    def _refusal(self, op: Attention, extras: Sequence[Node]) -> str | None:
        if op.reweigh:
            return "this attention changes its probabilities, so masked keys may count"
        if not self.late.isdisjoint(extras):
            return "this attention's mask or bias depends on an earlier attention"
        return None if op.is_monotone else "this attention's scores are not monotone"

    def _penalties(self, node: Node) -> list[float]:
        """The amounts by which the mask seems to lower a score, the mildest first."""
        assert isinstance(node.op, Attention)
        nodes = [*self._ancestors(*_extras(node)), *node.op.score.nodes()]
        floats = [x for x in nodes if x.dtype in FLOATS]
        sizes = {abs(x.op.scalar or 0) for x in floats if isinstance(x.op, ops.Constant)}
        found = sorted(float(x) for x in sizes if x >= LEAST_PENALTY)
        inputs, keys = self.inputs_of(*_extras(node)), node.operands[1].shape[-2]
        is_given = any(x.dtype in FLOATS and x.shape[-1:] == (keys,) for x in inputs)
        return found or list(USUAL_PENALTIES if is_given else ())

    def threshold(self, node: Node, on_trust: bool) -> Threshold | None:
        """Any threshold is sound if it bounds the products. This one suits the mask's penalty.

        A product could make up for a mild penalty such as 10000, unless the weights rule that out.
        """
        assert isinstance(node.op, Attention)
        q, k = node.operands[:2]
        any_product = LARGEST_HALF if node.op.score.inputs[0].dtype == F16 else ANY_PRODUCT
        for penalty in (min(x, 1e38) for x in self._penalties(node)):
            product, floor = SHARE_OF_PRODUCT * penalty / _slope(node.op.score), -penalty / 2
            if product >= any_product:
                return Threshold(any_product, floor)
            if on_trust:
                return Threshold(0, floor)
            if self._bounds.of_products(q, k) <= product:
                return Threshold(product, floor)
        return None


def holds_items(attention: Node, shape: Shape, items: Size) -> bool:
    """Whether the first axis of an operand's `shape` can be so many items, each with some heads."""
    assert isinstance(attention.op, Attention)
    if attention.op.packed:
        return shape[0] == items
    return items == 1 or (len(shape) > 2 and shape[0] % items == 0)


def _extras(node: Node) -> tuple[Node, ...]:
    assert isinstance(node.op, Attention)
    return tuple(node.op.split_extras(node.operands[3:])[0])


def _ancestors(*nodes: Node) -> list[Node]:
    found, pending = dict.fromkeys(nodes), list(nodes)
    while pending:
        fresh = [x for x in pending.pop().operands if x not in found]
        found |= dict.fromkeys(fresh)
        pending += fresh
    return list(found)


def _slope(score: Graph) -> float:
    """The constant factors of the product."""
    slopes = {score.inputs[0]: 1.0}
    for node in score.nodes():
        if moving := [slopes[x] for x in node.operands if x in slopes]:
            factors = map(scalar_of, node.operands) if applies(node, fn.MUL) else ()
            slopes[node] = moving[0] * abs(next(filter(None, factors), 1))
    return slopes.get(score.outputs[0]) or 1.0


def without_repeats(b: Builder, x: Node) -> Node:
    """`x` with one element of each axis along which it only repeats itself."""
    own = coordinates("i", x.shape)
    for axis in sorted({*range(x.rank)} - varying_axes(x, own, own)):
        x = b.slice(x, axis, 0, 1)
    return x


def sight(b: Builder, node: Node, items: Size, threshold: Threshold) -> tuple[Node, Node]:
    """The keys that some query may see, and the blind queries. Both broadcast to the tokens."""
    op = node.op
    assert isinstance(op, Attention)
    extras = [without_repeats(b, in_items(b, x, items)) for x in _extras(node)]
    extras = b.broadcast_together(*extras)
    shape, dtype = extras[0].shape, op.score.inputs[0].dtype
    products = (b.full(shape, sign * threshold.product, dtype) for sign in (-1, 1))
    ends = [op.adjusted(b, x, *extras) for x in products]
    ends = [b.cast(x, working_type(x.dtype)) for x in ends]
    # A NaN fails both comparisons, so it hides no key and gives no query sight.
    is_hidden = b.apply(fn.LT, b.maximum(*ends), threshold.floor - UNDERFLOW)
    is_certain = b.apply(fn.LE, threshold.floor, b.minimum(*ends))
    heads = range(1, len(shape) - 2)
    is_hidden, is_certain = (b.reduce(Combiner.MINIMUM, x, heads) for x in (is_hidden, is_certain))
    # With both in one byte, no score is ever stored.
    grades = b.select(is_hidden, 0, b.add(b.cast(is_certain, U8), 1))
    of_keys, of_queries = (b.reduce(Combiner.MAXIMUM, grades, [axis]) for axis in (1, 2))
    return b.apply(fn.LT, 0, of_keys), b.apply(fn.LT, of_queries, 2)
