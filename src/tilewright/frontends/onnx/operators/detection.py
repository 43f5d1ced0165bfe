"""NonMaxSuppression. A loop visits each class of each image, and an inner one picks its boxes."""

import math

from tilewright.frontends.common.selection import true_positions
from tilewright.frontends.common.shapes import size_from
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import BOOL, I64
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, expect
from tilewright.ir.regions import Region, Trip, loop
from tilewright.ir.sizes import Size, Symbol, minimum


def _edges(b: Builder, boxes: Node, centred: bool) -> list[Node]:
    """The low and the high edge along one axis, and then along the other."""
    edges = []
    for axis in (0, 1):
        first, second = (b.index(boxes, 1, position) for position in (axis, axis + 2))
        if centred:
            half = b.mul(second, 0.5)
            edges += [b.sub(first, half), b.add(first, half)]
        else:
            edges += [b.minimum(first, second), b.maximum(first, second)]
    return edges


def _area(b: Builder, edges: list[Node]) -> Node:
    return b.mul(*(b.maximum(b.sub(edges[i + 1], edges[i]), 0) for i in (0, 2)))


def _overlap(b: Builder, first: list[Node], second: list[Node]) -> Node:
    """Intersection over union, which is NaN for two empty boxes."""
    inner = [fn.MAX, fn.MIN] * 2
    shared = _area(b, [b.apply(*each) for each in zip(inner, first, second, strict=True)])
    return b.div(shared, b.sub(b.add(_area(b, first), _area(b, second)), shared))


def _survivors(b: Builder, edges: list[Node], scores: Node, limit: Size, threshold: Node) -> Node:
    """The positions of the boxes that no better one suppresses, best first."""
    (count,) = scores.shape

    def pick(b: Region, _: Symbol, carried: list[Node]) -> Trip:
        (alive,), own, position = carried, b.capture(scores), b.iota([count], 0)
        best = b.reduce(Combiner.MAXIMUM, b.select(alive, own, -math.inf), [0])
        is_best = b.apply(fn.AND, alive, b.apply(fn.EQ, own, best))
        picked = b.reduce(Combiner.MINIMUM, b.select(is_best, position, count), [0])
        boxes = [b.capture(x) for x in edges]
        overlap = _overlap(b, [b.take(x, picked, 0) for x in boxes], boxes)
        is_near = b.apply(fn.LT, b.capture(threshold), overlap)
        leaves = b.apply(fn.OR, is_near, b.apply(fn.EQ, position, picked))
        alive = b.apply(fn.AND, alive, b.apply(fn.NOT, leaves))
        return Trip([alive], [picked], b.reduce(Combiner.MAXIMUM, alive, [0]))

    return loop(b, minimum(limit, count), [b.full([count], True, BOOL)], pick)[1]


@operator("NonMaxSuppression")
def non_max_suppression(b: Builder, node: OnnxNode) -> Node:
    scores = node[1]
    expect(scores.rank == 3, f"the scores are {scores.type}, and must have rank 3")
    images, classes, count = scores.shape
    boxes = b.conform(node[0], (images, count, 4))
    limit = size_from(b, b.reshape(node[2], ())) if node.optional(2) else 0
    threshold = b.reshape(node[3], ()) if node.optional(3) else b.constant(0, scores.dtype)

    def add_class(b: Region, number: Symbol, rows: list[Node]) -> Trip:
        image, label = number // classes, number % classes
        own = b.index(b.index(b.capture(scores), 0, image), 0, label)
        if node.optional(4):
            passes = b.apply(fn.LT, b.reshape(b.capture(node[4]), ()), own)
        else:
            passes = b.apply(fn.LE, -math.inf, own)
        candidates = true_positions(b, passes)
        edges = _edges(b, b.index(b.capture(boxes), 0, image), node.flag("center_point_box"))
        own, *edges = (b.take(x, candidates, 0) for x in (own, *edges))
        kept = b.take(candidates, _survivors(b, edges, own, limit, b.capture(threshold)), 0)
        columns = b.broadcast_together(b.sizes(image), b.sizes(label), b.unsqueeze(kept, [1]))
        return Trip([b.concat([*rows, b.concat(columns, 1)], 0)])

    return loop(b, images * classes, [b.full([0, 3], 0, I64)], add_class)[0]
