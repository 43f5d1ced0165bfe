"""NonMaxSuppression."""

import math

from tilewright.frontends.common.selection import true_positions
from tilewright.frontends.common.shapes import size_from
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import functions as fn
from tilewright.ir.algorithms.suppression import Suppress
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import working_type
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import maximum, minimum


def _edges(b: Builder, boxes: Node, centred: bool) -> Node:
    """The low and the high edge along one axis, and then along the other."""
    edges = []
    for axis in (0, 1):
        first, second = (b.index(boxes, 2, position) for position in (axis, axis + 2))
        if centred:
            half = b.mul(second, 0.5)
            edges += [b.sub(first, half), b.add(first, half)]
        else:
            edges += [b.minimum(first, second), b.maximum(first, second)]
    return b.concat([b.unsqueeze(edge, [1]) for edge in edges], 1)


@operator("NonMaxSuppression")
def non_max_suppression(b: Builder, node: OnnxNode) -> Node:
    expect(node[1].rank == 3, f"the scores are {node[1].type}, and must have rank 3")
    dtype, (images, classes, count) = working_type(node[1].dtype), node[1].shape
    boxes = b.cast(b.conform(node[0], (images, count, 4)), dtype)
    most = minimum(size_from(b, b.reshape(node[2], ())), count) if node.optional(2) else 0
    overlap, floor = (
        b.cast(b.reshape(node[i], ()), dtype) if node.optional(i) else b.constant(default, dtype)
        for i, default in ((3, 0), (4, math.nan))
    )
    edges = _edges(b, boxes, node.flag("center_point_box"))
    picks = b.emit(Suppress(most), edges, b.cast(node[1], dtype), overlap, floor)
    picks = b.reshape(picks, [picks.type.count])
    slots = b.unsqueeze(true_positions(b, b.apply(fn.LE, 0, picks)), [1])
    row, labels = b.div(slots, maximum(most, 1)), maximum(classes, 1)
    return b.concat([b.div(row, labels), b.apply(fn.REM, row, labels), b.take(picks, slots, 0)], 1)
