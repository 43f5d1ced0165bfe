"""Bounds the products of queries and keys for any input, by the norms and weights before them.

A normalised token has a known length, and a head's weights stretch it by at most their largest
singular value. That keeps BERT's scores within ±2100, so its mask of -10000 always hides a key.
"""

import math
from functools import cache
from itertools import chain, permutations

import numpy as np

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.access import only_reshapes, through_views
from tilewright.ir.composites import Norm, Rotary
from tilewright.ir.dtypes import F32, FLOATS, Array
from tilewright.ir.folding import constant_of
from tilewright.ir.graph import Node
from tilewright.ir.indexing import coordinates
from tilewright.ir.sizes import ints, symbols_in
from tilewright.passes.pack import constant_weights
from tilewright.rewrite.patterns import applies

ROUNDING = 1.1
"""A factor that covers it."""

DEEPEST = 24
"""So many ops are followed."""


class Bounds:
    def __init__(self) -> None:
        self._longest = cache(self._work_out)

    def of_products(self, q: Node, k: Node) -> float:
        """It is infinite, or NaN, if nothing is known."""
        if not isinstance(depth := q.shape[-1], int) or not depth:
            return math.inf
        with np.errstate(all="ignore"):
            return ROUNDING * self._longest(q, depth, DEEPEST) * self._longest(k, depth, DEEPEST)

    def _work_out(self, node: Node, width: int, reach: int) -> float:
        """How long a vector can be that is one of the runs of `width` along the last axis."""

        def longest(x: Node, width: int = width) -> float:
            return self._longest(x, width, reach - 1)

        op, operands, root = node.op, node.operands, math.sqrt(width)
        if not reach or node.dtype not in FLOATS:
            return math.inf
        match op:
            case ops.Constant(value):
                return _longest_run(value, width)
            case ops.View() | ops.Gather():
                x = operands[0]
                return longest(x) if _keeps_runs(node, width) else root * longest(x, 1)
            case ops.Cast():
                return longest(operands[0])
            case ops.Concat():
                return root * float(np.max([longest(x, 1) for x in operands]))
            case ops.Elementwise(fn.ADD | fn.SUB):
                return sum(map(longest, operands))
            case ops.Elementwise(fn.MUL):
                x, y = operands
                return float(np.fmin(longest(x) * longest(y, 1), longest(x, 1) * longest(y)))
            case ops.Elementwise(fn.SIN | fn.COS | fn.TANH | fn.SIGMOID):
                return root
            case Rotary() if op.axis == node.rank - 1 and node.shape[-1] == width:
                return longest(operands[0]) * sum(longest(x, 1) for x in operands[1:])
            case Norm() if len(operands) == 1 and op.epsilon >= 0:
                count = math.prod(node.shape[axis] for axis in op.axes)
                is_row = op.axes == (node.rank - 1,)
                return math.sqrt(count) if is_row and isinstance(count, int) else math.inf
            case ops.MatMul() if found := constant_weights(operands[1]):
                weights = constant_of(found.matrices)
                assert weights is not None
                if weights.size != math.prod(weights.shape[-2:]) or not weights.size:
                    return math.inf
                weights = weights.reshape(weights.shape[-2:]).astype(F32)
                x, shift = _without(operands[0], fn.ADD, 0)
                x, scale = _without(x, fn.MUL, 1)
                stretch = _largest_stretch(scale[:, None] * weights, width)
                return stretch * longest(x, len(weights)) + _longest_run(shift @ weights, width)
        return math.inf


def _longest_run(value: Array, width: int) -> float:
    runs = value.astype(F32, copy=False).reshape(-1, width)
    return math.sqrt(np.einsum("ij,ij->i", runs, runs).max(initial=0))


def _largest_stretch(weights: Array, width: int) -> float:
    runs = weights.T.reshape(-1, width, len(weights))
    squares = runs @ runs.transpose(0, 2, 1)
    return math.sqrt(np.linalg.eigvalsh(squares).max()) if np.isfinite(squares).all() else math.inf


def _keeps_runs(node: Node, width: int) -> bool:
    """Whether each run of a view or a lookup is a run of its operand."""
    x = node.operands[0]
    if width == 1 or not x.rank or x.shape[-1] % width != 0:
        return False
    *index, run, element = coordinates("i", (*node.shape[:-1], node.shape[-1] // width, width))
    at = (*index, run * width + element)
    if isinstance(node.op, ops.View):
        last = node.op.source_index(at, x.shape)
    else:
        source, last = through_views(node.operands[-1], at)
        others = (through_views(y, at)[1] for y in node.operands[1:-1])
        if not isinstance(source.op, ops.Iota) or element in symbols_in(chain(*others)):
            return False
    return last[-1] % width == element and element not in symbols_in(
        [*last[:-1], last[-1] // width]
    )


def _without(x: Node, function: fn.Function, neutral: int) -> tuple[Node, Array]:
    """`y` and `c`, such that `x` is `function(y, c)` and `c` is a constant for each column."""
    (columns,) = ints(x.shape[-1:])
    while only_reshapes(x) and x.operands[0].shape[-1:] == (columns,):
        (x,) = x.operands
    for y, c in permutations(x.operands) if applies(x, function) else ():
        if isinstance(c.op, ops.Broadcast) and (value := constant_of(c.operands[0])) is not None:
            long = [axis for axis, n in zip(c.op.axes, value.shape, strict=True) if n != 1]
            if long in ([], [x.rank - 1]):
                return y, np.broadcast_to(value.astype(F32).ravel(), columns)
    return x, np.full(columns, neutral, F32)
