"""Attention with both products in integers: the scores in 16 bits, and the rest in 16 or 8.

Keys and queries are narrowed as any rows are. The second product sums over tokens, and no token
may affect another's scale. So V has a scale for each token, which is folded into that token's
weights. Those are then scaled for each query and block of keys.
"""

from collections.abc import Iterable
from functools import reduce

from tilewright.ir.dtypes import F32, I32, U32
from tilewright.ir.formats import NumberFormat
from tilewright.ir.scaled import KEY_BLOCK, ScaledAttention
from tilewright.ir.sizes import Size, ceil_div, maximum, minimum, round_up
from tilewright.kernels.attention.head import Head
from tilewright.kernels.attention.masks import keys_needed
from tilewright.kernels.attention.panels import QueryPanel
from tilewright.kernels.blocks import Span
from tilewright.kernels.matrices import transpose_block
from tilewright.kernels.products.microkernel import UNROLL
from tilewright.kernels.products.narrow import narrow_rows, rounded_bits, scale_for
from tilewright.kernels.products.panels import Left, Panel, multiply_blocks
from tilewright.kernels.scalars.vector_math import LOG2_E, decaying_exp2
from tilewright.vector.builder import Values
from tilewright.vector.ir import Type, Value

LARGEST = {8: (127, 255), 16: (8191, 32767)}
"""By their bits, of a value and of a weight."""

WEIGHTS_SUM = 0.999 * 2**31 / LARGEST[16][0] - KEY_BLOCK / 2
"""Weights are not negative, so with this sum before rounding no 16-bit product overflows."""


def _as_word(values: Iterable[Value], bits: int) -> Value:
    fields = ((x & (1 << bits) - 1) << i * bits for i, x in enumerate(values))
    return reduce(Value.__or__, fields)


class NarrowedKeys:
    """Scratch memory for one head's keys and values, which all of a task's panels read."""

    def __init__(self, head: Head, format: NumberFormat) -> None:
        assert isinstance(head.op, ScaledAttention)
        self.head, self.task, self.format = head, head.task, format
        self.weighing, self.bits = head.op.weighing, head.op.weighing.coding.bits
        count, self.features = head.most_keys, head.v.columns
        self.blocks = ceil_div(head.k.columns, format.block)
        self.row = self.blocks * format.left_words
        self.keys = self.task.scratch(U32, count * self.row)
        rows = maximum(ceil_div(count, KEY_BLOCK), 1) * self.weighing.left_words
        self.values = self.task.scratch(U32, rows * self.features)
        self.value_scales = self.task.scratch(F32, count)

    def fill(self) -> None:
        task, b, head, count = self.task, self.task.b, self.head, self.head.k.rows
        with b.each(maximum(ceil_div(count, KEY_BLOCK), 1)) as number:
            first = number * KEY_BLOCK
            length = b.let(minimum(count - first, KEY_BLOCK))
            to = b.at(self.keys, first * self.row, U32)
            most = minimum(head.most_keys, KEY_BLOCK)
            narrow_rows(task, self.format, head.k, (first, length), most, to)
            block, one = self.values_of(number), b.constant(1, Type(F32))
            task.elements.across(self.features, lambda j: task.elements.store(one, block, j, F32))
            with b.each(ceil_div(length, ways := self.weighing.ways)) as word:
                starts = (first + ways * word + i for i in range(ways))
                tokens = [b.let(minimum(x, count - 1), count) for x in starts]
                self._narrow_tokens(tokens, b.at(block, (1 + word) * self.features, U32))

    def values_of(self, number: Size) -> Value:
        """One block of the transposed values, by columns. Its own scales are 1."""
        return self.task.b.at(self.values, number * self.weighing.left_words * self.features, U32)

    def _narrow_tokens(self, tokens: list[Size], to: Value) -> None:
        b, elements, head = self.task.b, self.task.elements, self.head
        multipliers = list(map(self._scale_token, tokens))

        def convert(j: Size) -> None:
            pairs = zip(tokens, multipliers, strict=True)
            values = (rounded_bits(b, head.element(head.v, token, j), by) for token, by in pairs)
            elements.store(_as_word(values, self.bits), to, j, I32)

        elements.across(self.features, convert)

    def _scale_token(self, token: Size) -> Value:
        b, elements, head = self.task.b, self.task.elements, self.head
        width = elements.width_for(self.features)

        def advance(j: Size, carried: Values) -> Values:
            # As integers, NaN is the largest of all.
            return [b.max(b.bitcast(abs(head.element(head.v, token, j)), I32), carried[0])]

        (lanes,) = elements.fold_across(
            self.features, width, [elements.filled(0, I32, width)], advance
        )
        largest = b.bitcast(b.combine_lanes(lanes, b.max), F32)
        scale, multiplier = scale_for(b, largest * (1 / LARGEST[self.bits][0]), largest * 0)
        head.put(self.value_scales, token, head.scaled(scale, head.value_scales, token))
        return multiplier


class ScaledPanel(QueryPanel):
    def __init__(self, head: Head, width: int, narrowed: NarrowedKeys) -> None:
        self.narrowed, self.keys_at_once = narrowed, UNROLL * narrowed.weighing.ways
        room = round_up(head.most_keys, self.keys_at_once)
        super().__init__(head, width, keys_needed(head), room)

    def stage_queries(self) -> Panel:
        task, head, row, width = self.task, self.head, self.narrowed.row, self.width
        rows, panel = (task.scratch(U32, width * row) for _ in range(2))
        narrow_rows(task, self.narrowed.format, head.q, head.queries, width, rows)
        with task.b.each(self.narrowed.blocks) as block:
            self._clear(task.b.at(panel, block * self.narrowed.format.coding.words * width, U32))
        transpose_block(task, U32, rows, row, panel, width, row, head.queries[1])
        return Panel(panel, U32, width)

    def multiply_keys(self, queries: Panel, keys: Span, scores: Value) -> None:
        narrowed = self.narrowed
        start = self.task.b.at(narrowed.keys, keys[0] * narrowed.row, U32)
        k = Left(start, narrowed.row, False, self.task.target.product_for(narrowed.format))
        multiply_blocks(self.task, narrowed.format, k, queries, scores, keys[1], narrowed.blocks, 0)

    def weigh(self) -> Value:
        task, b, features, width = self.task, self.task.b, self.head.v.columns, self.width
        weighted, format = task.scratch(F32, features * width), self.narrowed.weighing
        weights = Panel(task.scratch(U32, format.coding.words * width), U32, width)
        self._clear(weights.address)
        with b.each(maximum(self.key_blocks.count, 1)) as number:
            block, keys = self.block(number)
            length = b.let(round_up(keys[1], self.keys_at_once))
            with b.each(length, keys[1]) as key:
                self._clear(b.at(block, key * width, F32))
            self.each_vector(lambda lane: self._narrow_weights(block, keys, length, lane, weights))
            v = Left(
                self.narrowed.values_of(number), features, True, task.target.product_for(format)
            )
            multiply_blocks(task, format, v, weights, weighted, features, 1, number, length)
        self.normalize(weighted, features)
        return weighted

    def _clear(self, row: Value) -> None:
        """Spare columns need scales of 0, as junk could be subnormal and so slow to multiply."""
        self.task.b.store(self.task.b.constant(0, Type(F32, (self.width,))), row)

    def _narrow_weights(
        self, block: Value, keys: Span, length: Size, lane: Size, to: Panel
    ) -> None:
        b, head, elements, width = self.task.b, self.head, self.task.elements, self.width
        bits, ways = self.narrowed.bits, self.narrowed.weighing.ways
        highest, zero = head.get(self.highest, lane), elements.filled(0, F32)

        def advance(key: Size, carried: Values) -> Values:
            total, largest, *scaled_total = carried
            score = head.get(block, key * width + lane)
            weight = decaying_exp2(b, (score - highest) * LOG2_E, bits)
            scaled = weight * head.get(self.narrowed.value_scales, keys[0] + key)
            head.put(block, key * width + lane, scaled)
            # As unsigned integers, NaN is the largest of all.
            largest = b.max(b.bitcast(scaled, U32), largest)
            return total + weight, largest, *(x + scaled for x in scaled_total)

        sums = [] if self.narrowed.weighing.takes_any_values else [zero]
        initial = [b.splat(head.get(self.totals, lane), zero.type), elements.filled(0, U32), *sums]
        total, largest, *sums = b.fold_each(keys[1], initial, advance)
        head.put(self.totals, lane, total)
        # Where a value is added to a weight, it needs room.
        most = LARGEST[bits][1] - LARGEST[bits][0] * self.narrowed.weighing.addable
        least = b.bitcast(largest, F32) * (1 / most)
        bounded = reduce(b.max, [x * (1 / WEIGHTS_SUM) for x in sums], least)
        scale, multiplier = scale_for(b, bounded, least * 0)
        spare = self.narrowed.weighing.coding.scale[0].spare
        elements.store(b.bitcast(scale, I32) & -1 << spare, to.address, lane, I32)
        with b.each(length // ways) as word:
            scaled = (head.get(block, (ways * word + i) * width + lane) for i in range(ways))
            value = _as_word((rounded_bits(b, x, multiplier) for x in scaled), bits)
            elements.store(value, to.address, (1 + word) * width + lane, I32)
