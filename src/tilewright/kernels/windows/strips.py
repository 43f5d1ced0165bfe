"""The inner loops of pools and depthwise convolutions.

Lanes hold channels. A strip of neighbouring pixels accumulates in registers, so that they share
the loads of the weights, and of the inputs where their windows overlap.
"""

from functools import partial

from tilewright.ir.convolution import outputs_abreast
from tilewright.ir.dtypes import I64, DType
from tilewright.ir.formats import NumberFormat
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, unflatten
from tilewright.ir.sizes import Shape, Size, product
from tilewright.kernels.formulas import Formula
from tilewright.kernels.matrices import Alignment
from tilewright.kernels.routines import ClosureRoutine, Frame
from tilewright.kernels.scalars import conversions, pointwise
from tilewright.kernels.windows.images import listed
from tilewright.records import record
from tilewright.vector.builder import Values
from tilewright.vector.ir import INDEX, POINTER, Value

MOST_UNROLLED_TAPS = 9


@record
class Strips(ClosureRoutine):
    """Takes an indirection table and its pitch, a count of pixels, a span of groups of channels,
    and a block with its stride. It writes whole strips, even if the pixels end sooner.
    """

    window: Shape
    line_rank: int
    """The table has a line for each tap of so many axes. Other taps are neighbours within one."""
    step: int
    """In a line of the table, from one pixel's window to the next one's."""
    strip: int
    weights: Formula | None
    combiner: Combiner
    stored: DType | NumberFormat
    dtype: DType
    inputs: Size
    outputs: Size
    """The channels of one group."""
    groups: Alignment
    parameters = (POINTER, INDEX, INDEX, INDEX, INDEX, POINTER, INDEX)

    def define(self, frame: Frame, arguments: Values) -> None:
        b, elements, (table, pitch, pixels, *_, block, stride) = frame.b, frame.elements, arguments
        (first, count), apart = self.groups.span(b, *arguments[3:5]), b.name(pitch)
        abreast = outputs_abreast(self.outputs, elements.width)
        weights = self.weights.nodes(frame)[-1] if self.weights else None
        with b.loop(0, pixels, self.strip) as pixel, b.each(self.outputs // abreast) as turn:
            own = b.offset(table, pixel * self.step, I64)

            def compute(lane: Size) -> None:
                group = lane // abreast
                column = group * self.outputs + turn * abreast + lane % abreast
                channels = (first + group) * self.inputs, first * self.outputs + column
                for i, total in enumerate(self._totals(frame, weights, own, apart, *channels)):
                    row = b.offset(block, (pixel + i) * stride, self.dtype)
                    elements.store(total, row, column, self.dtype)

            elements.across(count * abreast, compute)

    def _totals(
        self,
        frame: Frame,
        weights: Node | None,
        table: Value,
        pitch: Size,
        input: Size,
        output: Size,
    ) -> Values:
        b, lines, along = frame.b, self.window[: self.line_rank], self.window[self.line_rank :]
        across = product(along)
        unrolled = min(max(across, 1), MOST_UNROLLED_TAPS) if isinstance(across, int) else 1

        def weight(place: Index) -> Value | None:
            value = frame.elements.value(weights, place) if weights else None
            return value and conversions.cast(b, value, self.dtype)

        def take_line(number: Size, carried: Values) -> Values:
            line, member = unflatten(number, (product(lines), self.inputs))

            def take(count: int, chunk: Size, carried: Values) -> Values:
                first, totals = chunk * unrolled, list(carried)
                taps = [
                    (*unflatten(line, lines), *(first + k for _ in along)) for k in range(count)
                ]
                factors = [weight((*tap, member, output)) for tap in taps]
                uses = sorted(
                    (i * self.step + k, i, k) for i in range(self.strip) for k in range(count)
                )
                values: dict[int, Value] = {}
                for at, i, k in uses:  # Input by input, so that few are live.
                    if at not in values:
                        place = line * pitch + first + at
                        value = listed(frame, table, place, input + member, self.stored)
                        same = isinstance(self.stored, NumberFormat) or self.stored == self.dtype
                        values[at] = value if same else conversions.cast(b, value, self.dtype)
                    totals[i] = self._accumulate(frame, values[at], factors[k], totals[i])
                return totals

            carried = b.fold_each(across // unrolled, carried, partial(take, unrolled))
            rest = across % unrolled
            return take(rest, across // unrolled, carried) if isinstance(rest, int) else carried

        start = frame.elements.filled(self.combiner.identity(self.dtype), self.dtype)
        return b.fold_each(product(lines) * self.inputs, [start] * self.strip, take_line)

    def _accumulate(self, frame: Frame, value: Value, weight: Value | None, total: Value) -> Value:
        if weight:
            return frame.b.fma(value, weight, total)
        return pointwise.apply(frame.b, self.combiner.value, value, total)
