"""Attention for one query at a time, by dot products."""

import math
from collections.abc import Callable

from tilewright.ir.sizes import Size
from tilewright.kernels.attention.head import Head
from tilewright.vector.builder import Values
from tilewright.vector.ir import Value


def attend_by_rows(head: Head, result: Value) -> None:
    b, elements, dtype = head.task.b, head.task.elements, head.dtype
    keys, features = head.k.rows, head.v.columns
    scores = head.task.scratch(dtype, keys)

    def reduce(
        count: Size,
        start: float,
        term: Callable[[Size], Value],
        combine: Callable[[Value, Value], Value],
    ) -> Value:
        width = elements.width_for(count)
        initial = [elements.filled(start, dtype, width)]
        (lanes,) = elements.fold_across(
            count, width, initial, lambda i, x: [combine(term(i), x[0])]
        )
        return b.combine_lanes(lanes, combine)

    def kept(key: Size, value: Value) -> Value:
        head.put(scores, key, value)
        return value

    with b.each(head.queries[1]) as row:
        query = head.queries[0] + row
        with b.each(keys) as key:

            def term(i: Size) -> Value:
                q, k = head.element(head.q, query, i), head.element(head.k, key, i)
                return b.convert(q, dtype) * b.convert(k, dtype)

            head.put(scores, key, reduce(head.q.columns, 0, term, Value.__add__))

        def score(key: Size) -> Value:
            extras = [head.element(extra, query, key) for extra in head.extras]
            return kept(key, head.score(head.get(scores, key), extras))

        highest = reduce(keys, -math.inf, score, head.higher)
        total = reduce(
            keys,
            0,
            lambda key: kept(key, head.weight(head.get(scores, key), highest)),
            Value.__add__,
        )

        def reweigh(key: Size) -> None:
            probability = head.normalized(head.get(scores, key), highest, total)
            head.put(scores, key, head.reweighed(probability))

        if head.op.reweigh:
            elements.across(keys, reweigh)
        width = elements.accumulator_width(features)

        def weigh(feature: Size, _: Values) -> Values:
            def advance(key: Size, carried: Values) -> Values:
                value = b.convert(head.element(head.v, key, feature), dtype)
                return [b.fma(head.get(scores, key), value, carried[0])]

            (weighted,) = b.fold_each(keys, [elements.filled(0, dtype)], advance)
            if not head.op.reweigh:
                weighted = head.normalized(weighted, highest, total)
            head.put(result, row * features + feature, weighted)
            return ()

        elements.fold_across(features, width, (), weigh)
