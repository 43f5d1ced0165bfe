"""Mixtures of experts: counting each expert's tokens, and the products of groups of rows."""

from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.frontends.common.experts import by_expert
from tilewright.frontends.torch.registry import Call, lowers, typed
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, F64, I64
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node
from tilewright.ir.regions import Region
from tilewright.ir.sizes import Size


@lowers("histc")
def histogram(b: Builder, call: Call, x: Node, bins: Size, low: Any, high: Any) -> Node:
    """One more bin takes NaN, and whatever is out of range."""
    is_fixed = all(isinstance(end, int | float) for end in (low, high))
    # Equal ends mean the data's range.
    if x.dtype not in (F32, F64) or not is_fixed or low == high:
        raise UnsupportedError("a histogram needs f32 or f64, and a fixed range")
    x = b.reshape(x, [x.type.count])
    low, high, count = (typed(b, y, x.dtype) for y in (low, high, bins))
    place = b.cast(b.div(b.mul(b.sub(x, low), count), b.sub(high, low)), I64)
    is_inside = b.apply(fn.AND, b.apply(fn.LE, low, x), b.apply(fn.LE, x, high))
    place = b.select(is_inside, b.minimum(place, bins - 1), bins)
    counts = b.scatter(b.full([bins + 1], 0, I64), [place], b.full(x.shape, 1, I64), Combiner.SUM)
    return b.slice(counts, 0, 0, bins)


@lowers("_grouped_mm", "transformers.grouped_mm_fallback")
def grouped_matmul(b: Builder, call: Call, x: Node, w: Node, ends: Node | None, *rest: Any) -> Node:
    """The rows of `x` up to `ends[i]` are multiplied by `w[i]`. Those after the last give zeros."""
    if (x.rank, w.rank) != (2, 3) or not ends or (rest and rest[0]):
        raise UnsupportedError("only groups of a matrix's rows are supported, and no bias")
    (rows, _), (groups, _, width) = x.shape, w.shape
    is_past = b.apply(fn.LE, b.cast(ends, I64), b.iota((rows, groups), 0))
    owners = b.sum(b.cast(is_past, I64), [1])

    def multiply(b: Region, group: Size, start: Size, count: Size) -> Node:
        return b.matmul(b.slice(b.capture(x), 0, start, count), _matrix(b, w, group), call.dtype)

    results, slots = by_expert(b, b.minimum(owners, groups - 1), groups, width, multiply)
    is_owned = b.unsqueeze(b.apply(fn.LT, owners, groups), [1])
    return b.select(is_owned, b.take(results, slots, 0), 0)


def _matrix(b: Region, stack: Node, position: Size) -> Node:
    """A transpose moves into the loop, or every call would turn the matrices of all experts."""
    if stack.op == ops.Transpose((0, 2, 1)):
        return b.index(b.transpose(b.capture(stack.operands[0]), (0, 2, 1)), 0, position)
    return b.index(b.capture(stack), 0, position)
