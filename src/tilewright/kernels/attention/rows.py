"""Attention for a decoder's one or two queries, by dot products. Its limit is reading the cache.

A task takes a stretch of keys, and the heads that share them, so each key is read once and a long
context feeds every thread. A second launch joins the stretches, whose length is fixed so that the
threads do not affect the result.
"""

import math
from collections.abc import Callable
from functools import partial

from tilewright.ir.access import through_views
from tilewright.ir.dtypes import working_type
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, coordinate, coordinates, flatten, unflatten
from tilewright.ir.sizes import Size, product
from tilewright.kernels.attention.head import Head
from tilewright.kernels.attention.stretches import STRETCH, Stretches
from tilewright.kernels.blocks import CACHE_LINE, Blocks
from tilewright.kernels.elements import Advance
from tilewright.kernels.matrices import Matrix, address_of
from tilewright.kernels.task import Task
from tilewright.plans.kernels import AttentionKernel
from tilewright.vector.builder import Values
from tilewright.vector.ir import Type, Value

MOST_HEADS = 4
MOST_UNROLLED = 16
"""In vectors of a row."""


class QueryRows:
    def __init__(self, task: Task, kernel: AttentionKernel, is_used: Size) -> None:
        """`is_used` is 0 in a call whose queries are too many for this, and else 1."""
        self.task, self.b, self.node = task, task.b, (node := kernel.anchor)
        q, k, v = node.operands[:3]
        self.dtype, self.batch, self.queries = working_type(node.dtype), q.shape[:-2], q.shape[-2]
        self.depth, self.features = q.shape[-1], v.shape[-1]
        self.stretches, self.together = Stretches(task, kernel), _heads_that_share(k, v)
        self.tasks = product(self.batch) // self.together * self.stretches.count
        self._row = self.features + 2
        """For a query and a stretch: its weighted values, its highest score and its total."""
        rows = is_used * product(self.batch) * self.queries * self.stretches.count
        self._partial = task.shared(self.dtype, rows * self._row)

    def _partial_of(self, head: Head, query: Size, stretch: Size) -> Value:
        row = (flatten(head.index, self.batch) * self.queries + query) * self.stretches.count
        return self.b.at(self._partial, (row + stretch) * self._row, self.dtype)

    def attend(self) -> None:
        """One task of the first launch."""
        b, count, batch = self.b, self.b.let(self.stretches.count), self.batch
        stretch, groups = (
            b.let(self.task.index % count),
            (*batch[:-1], *(x // self.together for x in batch[-1:])),
        )
        index = tuple(map(b.let, unflatten(self.task.index // count, groups)))
        heads = [
            Head(self.task, self.node, _member(index, self.together, i), (0, self.queries))
            for i in range(self.together)
        ]
        keys = self.stretches.span(stretch)
        scores = [self.task.scratch(self.dtype, STRETCH) for _ in heads]
        with self.stretches.located(heads[0].index, stretch), b.each(self.queries) as query:
            results = [self._partial_of(head, query, stretch) for head in heads]
            self._multiply_keys(heads, query, keys, scores)
            for head, own, result in zip(heads, scores, results, strict=True):
                self._exponentiate(head, query, keys, own, result)
            self._weigh_values(heads[0], keys, scores, results)

    def _multiply_keys(
        self, heads: list[Head], query: Size, keys: tuple[Size, Size], scores: list[Value]
    ) -> None:
        """Each product is first a vector. Those of as many keys are then summed side by side."""
        task, b, elements, first = self.task, self.b, self.task.elements, heads[0]
        lanes = min(elements.width, task.target.lanes(self.dtype))
        vector = Type(self.dtype, (lanes,))
        staged = [task.scratch(self.dtype, self.depth) for _ in heads]
        sums = [task.scratch(self.dtype, STRETCH * lanes) for _ in heads]

        def stage(head: Head, to: Value, i: Size) -> None:
            head.put(to, i, b.convert(head.element(head.q, query, i), self.dtype))

        for head, to in zip(heads, staged, strict=True):
            elements.across(self.depth, partial(stage, head, to))
        with b.each(keys[1]) as key:
            self._prefetch(first.v, keys[0] + key)

            def advance(i: Size, carried: Values) -> Values:
                k = b.convert(first.element(first.k, keys[0] + key, i), self.dtype)
                return [b.fma(first.get(q, i), k, x) for q, x in zip(staged, carried, strict=True)]

            totals = self._along_row(lanes, [b.constant(0, vector)] * len(heads), advance)
            for total, to in zip(totals, sums, strict=True):
                b.store(total, b.at(to, key * lanes, self.dtype))
        with b.each(Blocks(keys[1], lanes).count) as block:
            for source, to in zip(sums, scores, strict=True):
                rows = (b.at(source, (block * lanes + i) * lanes, self.dtype) for i in range(lanes))
                total = b.combine_each([b.load(vector, row) for row in rows], Value.__add__)
                b.store(total, b.at(to, block * lanes, self.dtype))

    def _along_row(self, lanes: int, carried: Values, advance: Advance) -> Values:
        depth, elements = self.depth, self.task.elements
        if not isinstance(depth, int) or depth > MOST_UNROLLED * lanes:
            return elements.fold_across(depth, lanes, carried, advance)

        def from_on(start: int) -> Advance:
            return lambda i, carried: advance(start + i, carried)

        for start in range(0, depth, lanes):
            carried = elements.fold_across(
                min(lanes, depth - start), lanes, carried, from_on(start)
            )
        return carried

    def _prefetch(self, matrix: Matrix, row: Size) -> None:
        layout = matrix.in_memory
        if layout and layout.column_stride == 1 and isinstance(matrix.columns, int):
            step = CACHE_LINE // layout.node.dtype.itemsize
            for column in range(0, matrix.columns, step)[:MOST_UNROLLED]:
                self.b.prefetch(address_of(self.task, layout, row, column))

    def _reduce(
        self,
        count: Size,
        start: float,
        term: Callable[[Size], Value],
        combine: Callable[[Value, Value], Value],
    ) -> Value:
        elements = self.task.elements
        initial = [elements.filled(start, self.dtype, elements.width)]
        (lanes,) = elements.fold_across(
            count, elements.width, initial, lambda i, x: [combine(term(i), x[0])]
        )
        return self.b.combine_lanes(lanes, combine)

    def _exponentiate(
        self, head: Head, query: Size, keys: tuple[Size, Size], scores: Value, result: Value
    ) -> None:
        def score(key: Size) -> Value:
            extras = [head.element(extra, query, keys[0] + key) for extra in head.extras]
            product = head.scaled(head.get(scores, key), head.key_scales, keys[0] + key)
            value = head.score(product, extras)
            head.put(scores, key, value)
            return value

        def weight(key: Size) -> Value:
            value = head.weight(head.get(scores, key), level)
            head.put(scores, key, head.scaled(value, head.value_scales, keys[0] + key))
            return value

        highest = self._reduce(keys[1], -math.inf, score, head.higher)
        # A stretch that is masked whole gets weights of 0.
        level = self.b.select(self.b.compare("eq", highest, -math.inf), 0, highest)
        total = self._reduce(keys[1], 0, weight, Value.__add__)
        head.put(result, self.features, highest)
        head.put(result, self.features + 1, total)

    def _weigh_values(
        self, head: Head, keys: tuple[Size, Size], weights: list[Value], results: list[Value]
    ) -> None:
        b, elements = self.b, self.task.elements
        most = self.task.target.lanes(self.dtype) * (4 if len(weights) < MOST_HEADS else 2)

        def weigh(feature: Size, _: Values) -> Values:
            def advance(key: Size, carried: Values) -> Values:
                value = b.convert(head.element(head.v, keys[0] + key, feature), self.dtype)
                pairs = zip(weights, carried, strict=True)
                return [b.fma(head.get(own, key), value, total) for own, total in pairs]

            zeros = [elements.filled(0, self.dtype)] * len(weights)
            for result, total in zip(results, b.fold_each(keys[1], zeros, advance), strict=True):
                head.put(result, feature, total)
            return ()

        width = min(elements.accumulator_width(self.features), most)
        elements.fold_across(self.features, width, (), weigh)

    def join(self, result: Value) -> Head:
        """One task of the second launch, which gives the head whose rows it has written."""
        b, features, count = self.b, self.features, self.stretches.count
        index = tuple(map(b.let, unflatten(self.task.index, self.batch)))
        head, shares = (
            Head(self.task, self.node, index, (0, self.queries)),
            self.task.scratch(self.dtype, count),
        )
        with b.each(self.queries) as query:
            parts = self._partial_of(head, query, 0)

            def part(stretch: Size, column: Size) -> Value:
                return head.get(parts, stretch * self._row + column)

            def share(stretch: Size, total: Values) -> Values:
                weight = head.weight(part(stretch, features), highest)
                head.put(shares, stretch, weight)
                return [b.fma(weight, part(stretch, features + 1), total[0])]

            def finish(feature: Size) -> None:
                (weighted,) = b.fold_each(
                    count,
                    [self.task.elements.filled(0, self.dtype)],
                    lambda i, x: [b.fma(head.get(shares, i), part(i, feature), x[0])],
                )
                head.put(
                    result, query * features + feature, head.normalized(weighted, highest, total)
                )

            lowest, zero = (b.constant(x, Type(self.dtype)) for x in (-math.inf, 0))
            (highest,) = b.fold_each(
                count, [lowest], lambda i, x: [head.higher(part(i, features), x[0])]
            )
            (total,) = b.fold_each(count, [zero], share)
            self.task.elements.across(features, finish)
        return head


def _member(group: Index, together: int, number: int) -> Index:
    return (*group[:-1], *(x * together + number for x in group[-1:]))


def _heads_that_share(k: Node, v: Node) -> int:
    """How many neighbours along the last batch axis read the same keys and values."""
    *_, heads, keys, _ = (1, *k.shape)

    def share(count: int) -> bool:
        group = (*coordinates("b", k.shape[:-3]), coordinate("group", heads // count))
        rows = [(*_member(group, count, i), coordinate("key", keys)) for i in range(count)]
        return all(
            len({through_views(x, (*row, coordinate("i", x.shape[-1]))) for row in rows}) == 1
            for x in (k, v)
        )

    return next((n for n in range(MOST_HEADS, 1, -1) if heads % n == 0 and share(n)), 1)
