"""Attention for a panel of queries, on the matmul microkernel.

It computes the transposes of both products, `Sᵀ = K Qᵀ` and `Oᵀ = Vᵀ Pᵀ`. So K and V are read where
they lie, the scores are born in the layout of a panel, and each query has a lane to itself, which
leaves softmax nothing to reduce across lanes. Only Q and O are ever transposed.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from tilewright.ir.dtypes import DType, working_type
from tilewright.ir.scaled import KEY_BLOCK
from tilewright.ir.sizes import Size, known_le, maximum, minimum
from tilewright.kernels.attention.head import Head
from tilewright.kernels.blocks import Blocks, Span
from tilewright.kernels.matrices import Alignment, Matrix, stage, transpose_block
from tilewright.kernels.products.panels import Left, Panel, multiply
from tilewright.kernels.products.sources import Block, Staging, copied_panels, left_source
from tilewright.plans.products import Plan
from tilewright.targets import Target
from tilewright.vector.builder import Values
from tilewright.vector.ir import POINTER, Value

BLOCKS_PER_POLL = 256

PART = 16
"""A wider panel that is not full is multiplied so many queries at a time."""


def has_parts(target: Target, dtype: DType, width: int) -> bool:
    dtype = working_type(dtype)
    return width > PART and target.product(dtype, dtype, dtype).is_plain


class QueryPanel:
    """It reads the first `keys`. `most_keys` is how many rows of scores there must be room for."""

    def __init__(self, head: Head, width: int, keys: Size, most_keys: Size) -> None:
        self.head, self.task, self.dtype, self.width = head, head.task, head.dtype, width
        self.plan = Plan(head.task.target.product(head.dtype, head.dtype, head.dtype), width)
        self.key_blocks = Blocks(keys, KEY_BLOCK)
        self.most_keys = minimum(head.most_keys, KEY_BLOCK)
        self.scores = self.task.scratch(self.dtype, most_keys * width)
        self.highest, self.totals = (self.task.scratch(self.dtype, width) for _ in range(2))
        self.each_vector(lambda lane: head.put(self.highest, lane, -math.inf))
        self.each_vector(lambda lane: head.put(self.totals, lane, 0))

    def attend(self, result: Value) -> None:
        self.score()
        weighted, features, count = self.weigh(), self.head.v.columns, self.head.queries[1]
        transpose_block(
            self.task, self.dtype, weighted, self.width, result, features, count, features
        )

    def each_vector(self, visit: Callable[[Size], None]) -> None:
        self.task.elements.across(self.head.queries[1], visit, self.head.q.rows)

    def _update(
        self,
        block: Value,
        keys: Span,
        statistic: Value,
        change: Callable[[Value, Size, Size], Value],
        combine: Callable[[Value, Value], Value],
    ) -> None:
        """Replaces each element by `change(element, key, lane)`, and tallies it for its query."""
        head = self.head

        def visit(lane: Size) -> None:
            def advance(key: Size, carried: Values) -> Values:
                value = change(head.get(block, key * self.width + lane), key, lane)
                head.put(block, key * self.width + lane, value)
                return [combine(value, carried[0])]

            (result,) = self.task.b.fold_each(keys[1], [head.get(statistic, lane)], advance)
            head.put(statistic, lane, result)

        self.each_vector(visit)

    def stage_queries(self) -> Panel:
        head, depth = self.head, self.head.q.columns
        copied = copied_panels(self.task.site, self.plan, head.any(0).flipped, depth)
        return Panel(self._fetch(copied, 0, head.queries, (0, depth)), self.dtype, self.width)

    def _left(self, operand: int, rows: Span, depth: Span, most: tuple[Size, Size]) -> Left:
        """A block of K, or of the transposed V."""
        a = self.head.any(operand).flipped if operand == 2 else self.head.any(operand)
        block = left_source(Staging(self.task.site, self.plan, *most, Alignment(1, 1)), a)
        address = self._fetch(block, operand, rows, depth)
        return Left(address, block.stride, block.by_columns, self.plan.instruction)

    def _fetch(self, block: Block, operand: int, across: Span, depth: Span) -> Value:
        slot = self.task.keep.closure(block.source)
        return self.task.invoke(slot, 0, self.head.item(operand), *across, *depth, gives=POINTER)

    def multiply_keys(self, queries: Panel, keys: Span, scores: Value) -> None:
        depth = self.head.q.columns
        k = self._left(1, keys, (0, depth), (self.most_keys, depth))
        self._multiply(k, queries, scores, keys[1], depth, 0)

    def _multiply(self, a: Left, panel: Panel, product: Value, *sizes: Size) -> None:
        task, b, count = self.task, self.task.b, self.head.queries[1]

        def whole() -> tuple[()]:
            multiply(task, a, panel, product, *sizes)
            return ()

        def by_parts() -> tuple[()]:
            with b.loop(0, b.size(count), PART) as j:
                start, to = (b.offset(x, j, self.dtype) for x in (panel.address, product))
                multiply(task, a, replace(panel, address=start, columns=PART), to, *sizes)
            return ()

        if has_parts(task.target, self.dtype, self.width):
            b.branch(b.size(count) > self.width - PART, whole, by_parts)
        else:
            whole()

    def score(self) -> None:
        queries = self.stage_queries()
        with self.task.b.each(self.key_blocks.count) as number:
            block, keys = self.block(number)
            self.multiply_keys(queries, keys, block)
            self.head.either_way(lambda head: self._adjust(head, block, keys))

    def _adjust(self, head: Head, block: Value, keys: Span) -> Values:
        readers = [self._reader(head, extra.flipped, keys) for extra in head.extras]

        def adjust(product: Value, key: Size, lane: Size) -> Value:
            product = head.scaled(product, head.key_scales, keys[0] + key)
            return head.score(product, [read(key, lane) for read in readers])

        self._update(block, keys, self.highest, adjust, head.higher)
        return ()

    def _reader(self, head: Head, extra: Matrix, keys: Span) -> Callable[[Size, Size], Value]:
        """Reads a mask or a bias, by way of a transposed copy if its keys are contiguous."""
        task, dtype = self.task, extra.node.dtype
        layout = extra.in_memory if head.has_strided_extras else None
        if layout and extra.lies_by_columns and layout.column_stride != 0:
            copy = task.scratch(dtype, self.most_keys * self.width)
            stage(task, extra, keys, head.queries, copy, self.width, dtype)
            return lambda key, lane: task.elements.load(copy, key * self.width + lane, dtype)
        return lambda key, lane: head.element(extra, keys[0] + key, head.queries[0] + lane)

    def block(self, number: Size) -> tuple[Value, Span]:
        """The scores of one block of keys, and those keys."""
        if not known_le(self.head.most_keys, KEY_BLOCK * BLOCKS_PER_POLL):
            self.task.poll_at(self.task.b.size(number), BLOCKS_PER_POLL)
        keys = self.key_blocks.span(self.task.b, number)
        return self.task.b.at(self.scores, keys[0] * self.width, self.dtype), keys

    def _exponentiate(self, block: Value, keys: Span) -> None:
        def weight(score: Value, _: Size, lane: Size) -> Value:
            return self.head.weight(score, self.head.get(self.highest, lane))

        self._update(block, keys, self.totals, weight, Value.__add__)

    def normalize(
        self, block: Value, rows: Size, then: Callable[[Value], Value] = lambda x: x
    ) -> None:
        head = self.head

        def visit(lane: Size) -> None:
            highest, total = head.get(self.highest, lane), head.get(self.totals, lane)
            with self.task.b.each(rows) as row:
                place = row * self.width + lane
                share = head.normalized(head.get(block, place), highest, total)
                head.put(block, place, then(share))

        self.each_vector(visit)

    def _scale_weights(self, block: Value, keys: Span) -> None:
        head = self.head

        def visit(lane: Size) -> None:
            with self.task.b.each(keys[1]) as key:
                place = key * self.width + lane
                weight = head.scaled(head.get(block, place), head.value_scales, keys[0] + key)
                head.put(block, place, weight)

        self.each_vector(visit)

    def _times_v(self, prepare: Callable[[Value, Span], None]) -> Value:
        """`prepare` turns a block into weights just before its product, so it stays in cache."""
        task, dtype, features = self.task, self.dtype, self.head.v.columns
        weighted = task.scratch(dtype, features * self.width)
        with task.b.each(maximum(self.key_blocks.count, 1)) as number:
            block, keys = self.block(number)
            prepare(block, keys)
            if self.head.value_scales:
                self._scale_weights(block, keys)
            most = (features, self.most_keys)
            v = self._left(2, (0, features), keys, most)
            weights = Panel(block, dtype, self.width)
            self._multiply(v, weights, weighted, features, keys[1], number)
        return weighted

    def weigh(self) -> Value:
        """Gives the transposed result.

        It is normalised last, which takes the fewest products, unless `reweigh` needs each
        probability, and so the totals, first.
        """
        head = self.head
        if head.op.reweigh:
            with self.task.b.each(self.key_blocks.count) as number:
                self._exponentiate(*self.block(number))
            return self._times_v(lambda x, keys: self.normalize(x, keys[1], head.reweighed))
        weighted = self._times_v(self._exponentiate)
        self.normalize(weighted, head.v.columns)
        return weighted
