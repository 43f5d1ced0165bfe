"""Attention with both products in 16-bit integers.

Keys and queries are narrowed as any rows are. The second product sums over tokens, and no token
may affect another's scale. So V has a scale for each token, which is folded into that token's
weights. Those are then scaled for each query and block of keys, by their sum.
"""

from tilewright.ir.dtypes import F32, I16, I32, U32
from tilewright.ir.formats import NumberFormat
from tilewright.ir.formats.codings import Coding
from tilewright.ir.sizes import Size, ceil_div, maximum, minimum, round_up
from tilewright.kernels.attention.head import Head
from tilewright.kernels.attention.panels import KEY_BLOCK, QueryPanel
from tilewright.kernels.blocks import Span
from tilewright.kernels.matrices import transpose_block
from tilewright.kernels.products.microkernel import UNROLL
from tilewright.kernels.products.narrow import narrow_rows, rounded_bits, scale_for
from tilewright.kernels.products.panels import Left, Panel, multiply_blocks
from tilewright.vector.builder import Values
from tilewright.vector.ir import Type, Value

OF_VALUES = NumberFormat(I16, I16, Coding(16, KEY_BLOCK, native=I16))
KEYS_AT_ONCE = UNROLL * OF_VALUES.ways

LARGEST_VALUE = 8191
LARGEST_WEIGHT = 32767
WEIGHTS_SUM = 0.999 * 2**31 / LARGEST_VALUE - KEY_BLOCK / 2
"""Weights are not negative, so with this sum before rounding no product overflows."""


def _paired(low: Value, high: Value) -> Value:
    return low & 0xFFFF | high << 16


class NarrowedKeys:
    """Scratch memory for one head's keys and values, which all of a task's panels read."""

    def __init__(self, head: Head, format: NumberFormat) -> None:
        self.head, self.task, self.format = head, head.task, format
        count, self.features = head.most_keys, head.v.columns
        self.blocks = ceil_div(head.k.columns, format.block)
        self.row = self.blocks * format.left_words
        self.keys = self.task.scratch(U32, count * self.row)
        rows = maximum(ceil_div(count, KEY_BLOCK), 1) * OF_VALUES.left_words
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
            with b.each(ceil_div(length, 2)) as pair:
                tokens = [b.let(minimum(first + 2 * pair + i, count - 1), count) for i in (0, 1)]
                self._narrow_pair(tokens, b.at(block, (1 + pair) * self.features, U32))

    def values_of(self, number: Size) -> Value:
        """One block of the transposed values, by columns. Its own scales are 1."""
        return self.task.b.at(self.values, number * OF_VALUES.left_words * self.features, U32)

    def _narrow_pair(self, tokens: list[Size], to: Value) -> None:
        b, elements, head = self.task.b, self.task.elements, self.head
        multipliers = list(map(self._scale_token, tokens))

        def convert(j: Size) -> None:
            pairs = zip(tokens, multipliers, strict=True)
            halves = (rounded_bits(b, head.element(head.v, token, j), by) for token, by in pairs)
            elements.store(_paired(*halves), to, j, I32)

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
        scale, multiplier = scale_for(b, largest * (1 / LARGEST_VALUE), largest * 0)
        head.put(self.value_scales, token, head.scaled(scale, head.value_scales, token))
        return multiplier


class ScaledPanel(QueryPanel):
    def __init__(self, head: Head, width: int, narrowed: NarrowedKeys) -> None:
        super().__init__(head, width, round_up(head.most_keys, KEYS_AT_ONCE))
        self.narrowed = narrowed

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
        weighted = task.scratch(F32, features * width)
        weights = Panel(task.scratch(U32, OF_VALUES.coding.words * width), U32, width)
        self._clear(weights.address)
        with b.each(maximum(self.key_blocks.count, 1)) as number:
            block, keys = self.block(number)
            length = b.let(round_up(keys[1], KEYS_AT_ONCE))
            with b.each(length, keys[1]) as key:
                self._clear(b.at(block, key * width, F32))
            self.each_vector(lambda lane: self._narrow_weights(block, keys, length, lane, weights))
            v = Left(
                self.narrowed.values_of(number), features, True, task.target.product_for(OF_VALUES)
            )
            multiply_blocks(task, OF_VALUES, v, weights, weighted, features, 1, number, length)
        self.normalize(weighted, features)
        return weighted

    def _clear(self, row: Value) -> None:
        """Spare columns need scales of 0, as junk could be subnormal and so slow to multiply."""
        self.task.b.store(self.task.b.constant(0, Type(F32, (self.width,))), row)

    def _narrow_weights(
        self, block: Value, keys: Span, length: Size, lane: Size, to: Panel
    ) -> None:
        b, head, elements, width = self.task.b, self.head, self.task.elements, self.width
        highest, zero = head.get(self.highest, lane), elements.filled(0, F32)

        def advance(key: Size, carried: Values) -> Values:
            total, largest, scaled_total = carried
            weight = head.weight(head.get(block, key * width + lane), highest)
            scaled = weight * head.get(self.narrowed.value_scales, keys[0] + key)
            head.put(block, key * width + lane, scaled)
            return total + weight, b.max(scaled, largest), scaled_total + scaled

        initial = [b.splat(head.get(self.totals, lane), zero.type), zero, zero]
        total, largest, scaled_total = b.fold_each(keys[1], initial, advance)
        head.put(self.totals, lane, total)
        least = b.max(largest * (1 / LARGEST_WEIGHT), scaled_total * (1 / WEIGHTS_SUM))
        scale, multiplier = scale_for(b, least, scaled_total * 0)
        head.put(to.address, lane, scale)
        with b.each(length // 2) as pair:
            scaled = (head.get(block, (2 * pair + i) * width + lane) for i in (0, 1))
            word = _paired(*(rounded_bits(b, x, multiplier) for x in scaled))
            elements.store(word, to.address, (1 + pair) * width + lane, I32)
