"""Finds the keys at the end that are masked for every query of a task, so that it can skip them.

That is half of causal attention, and padding on the right. Nothing here knows how a mask is
spelled: a position is masked if its score is hopeless whatever the product. For a monotone score,
the two extremes show that.
"""

import math

from tilewright.ir.composites import ANY_PRODUCT
from tilewright.ir.dtypes import BOOL, I64
from tilewright.ir.sizes import Size
from tilewright.kernels.attention.head import Head
from tilewright.vector.builder import Values
from tilewright.vector.ir import Type, Value

HOPELESS = -1e38
"""Floats are so far apart here that any higher score leaves this one a weight of exactly 0."""


def _masked_keys_add_nothing(head: Head) -> Value:
    """Their probability is 0, or NaN along with their whole row, and `reweigh` may change both."""
    b = head.task.b
    of_zero, of_nan = (head.reweighed(b.constant(x, Type(head.dtype))) for x in (0, math.nan))
    return b.compare("eq", of_zero, 0) & (b.compare("eq", of_nan, 0) | b.is_nan(of_nan))


def keys_needed(head: Head) -> Size:
    """All of them if some query is masked whole, since its result then depends on every key."""
    if not (head.extras and head.op.is_monotone):
        return head.k.rows
    (end,) = head.either_way(_end_of_unmasked)
    return head.task.b.name(end, head.k.rows + 1)


def _end_of_unmasked(head: Head) -> Values:
    b, elements, keys = head.task.b, head.task.elements, head.k.rows
    first, count = head.queries
    width = elements.width_for(keys)

    def is_masked(query: Size, key: Size) -> Value:
        extras = [head.element(extra, query, key) for extra in head.extras]
        products = (b.constant(sign * ANY_PRODUCT, Type(head.dtype)) for sign in (-1, 1))
        low, high = (head.score(product, extras) <= HOPELESS for product in products)
        return low & high

    def widen(row: Size, end: Values) -> Values:
        def look(key: Size, last: Values) -> Values:
            return [b.select(is_masked(first + row, key), last[0], b.size(key + 1))]

        (lanes,) = elements.fold_across(keys, width, [elements.filled(0, I64, width)], look)
        last = b.combine_lanes(lanes, b.max)
        return [b.max(end[0], b.select(last > 0, last, b.size(keys)))]

    (worth_looking,) = b.branch(
        b.size(keys) > 0,
        lambda: [is_masked(first + count - 1, b.let(keys - 1, keys))],
        lambda: [b.constant(False, Type(BOOL))],
    )
    if head.op.reweigh:
        worth_looking &= _masked_keys_add_nothing(head)
    return b.branch(
        worth_looking, lambda: b.fold_each(count, [b.constant(0)], widen), lambda: [b.size(keys)]
    )
