"""NonMaxSuppression. Each trip of a loop picks one box for every image and class at once."""

import math

from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.selection import true_positions
from tilewright.frontends.onnx.operators.shapes import size_from
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import I64
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, expect
from tilewright.ir.regions import Region, Trip, loop
from tilewright.ir.sizes import Symbol, minimum


def _edges(b: Builder, boxes: Node, centred: bool) -> list[Node]:
    """The low and the high edge along one axis, and then along the other."""
    edges = []
    for axis in (0, 1):
        first, second = (b.index(boxes, 2, position) for position in (axis, axis + 2))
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


@operator("NonMaxSuppression")
def non_max_suppression(b: Builder, node: OnnxNode) -> Node:
    scores = node[1]
    expect(scores.rank == 3, f"the scores are {scores.type}, and must have rank 3")
    images, classes, count = scores.shape
    edges = _edges(b, b.conform(node[0], (images, count, 4)), node.flag("center_point_box"))
    limit, most_overlap, least_score = (
        b.reshape(x, ()) if (x := node.optional(i)) else None for i in (2, 3, 4)
    )
    if least_score:
        candidates = b.apply(fn.LT, least_score, scores)
    else:
        candidates = b.apply(fn.LE, -math.inf, scores)

    def pick(b: Region, _: Symbol, carried: list[Node]) -> Trip:
        """Yields `count` for a class that has no box left."""
        (alive,), own, position = carried, b.capture(scores), b.iota([count], 0)
        best = b.reduce(Combiner.MAXIMUM, b.select(alive, own, -math.inf), [2], keep=True)
        is_best = b.apply(fn.AND, alive, b.apply(fn.EQ, own, best))
        picked = b.reduce(Combiner.MINIMUM, b.select(is_best, position, count), [2], keep=True)
        index = [b.iota(picked.shape, 0), b.minimum(picked, count - 1)]
        chosen = [b.gather(b.capture(x), index) for x in edges]
        overlap = _overlap(b, chosen, [b.unsqueeze(b.capture(x), [1]) for x in edges])
        is_near = b.apply(fn.LT, b.capture(most_overlap) if most_overlap else 0, overlap)
        leaves = b.apply(fn.OR, is_near, b.apply(fn.EQ, position, picked))
        any_found = b.reduce(Combiner.MAXIMUM, b.apply(fn.LT, picked, count), range(3))
        return Trip([b.apply(fn.AND, alive, b.apply(fn.NOT, leaves))], [picked], any_found)

    trips = minimum(size_from(b, limit) if limit else 0, count)
    _, picks = loop(b, trips, [candidates], pick)
    picks = b.move_axis(picks, 0, 2)
    columns = [b.iota(picks.shape, 0), b.iota(picks.shape, 1), picks]
    rows = b.reshape(b.concat(columns, 3), (images * classes * picks.shape[2], 3))
    found = true_positions(b, b.apply(fn.LT, b.index(rows, 1, 2), b.scalar(count, I64)))
    return b.take(rows, found, 0)
