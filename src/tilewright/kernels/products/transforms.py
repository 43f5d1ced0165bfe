"""The arithmetic of Winograd's transforms, along one axis of a tile at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tilewright.ir.dtypes import F32
from tilewright.ir.indexing import Index, flatten, unflatten
from tilewright.ir.sizes import Shape, Size, product
from tilewright.kernels.routines import Frame
from tilewright.plans.winograd import Tiling, transforms
from tilewright.records import record
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import Value

Term = tuple[float, Value]
Transform = Callable[[Builder, Tiling, Values], Values]


def of_inputs(b: Builder, axis: Tiling, line: Values) -> Values:
    """The rows of opposite points share the sum of their even terms, and that of their odd ones."""
    parities = [i // axis.stride % 2 for i in range(len(line))]
    return [_in_groups(b, row, line, parities) for row in transforms(axis).input.tolist()]


def of_products(b: Builder, axis: Tiling, line: Values) -> Values:
    """All rows share the sums and the differences of the products at opposite points."""
    return [_in_groups(b, row, line, map(abs, row)) for row in transforms(axis).output.tolist()]


def of_filter(b: Builder, axes: Sequence[Tiling], taps: Values) -> Values:
    """Along all axes. The taps, and the positions, are in row-major order."""
    if not axes:
        return taps
    axis, parts = axes[0], np.array(taps, object).reshape(axes[0].taps, -1)
    parities = [i // axis.stride % 2 for i in range(axis.taps)]
    return [
        value
        for row in transforms(axis).filter.tolist()
        for value in of_filter(b, axes[1:], [_in_groups(b, row, x, parities) for x in parts.T])
    ]


def _in_groups(
    b: Builder, factors: Sequence[float], line: Iterable[Value], keys: Iterable[float]
) -> Value:
    """Sums each group on its own first. The builder shares the sums that recur in other rows."""
    groups = defaultdict(list)
    for key, factor, value in zip(keys, factors, line, strict=True):
        if factor:
            groups[key].append((factor, value))
    scale, total = _factored(b, [_factored(b, group) for group in groups.values()])
    return total if scale == 1 else total * scale


def _factored(b: Builder, terms: Sequence[Term]) -> Term:
    """Their sum as a factor and a value, so that the factor of one needs no multiplication."""
    (scale, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    for factor, value in others:
        total = b.fma(value, factor / scale, total)
    return scale, total


def sum_each(b: Builder, vectors: Values) -> Value:
    """Lane `i` is the sum of vector `i`. There is a power of two of them."""

    def halved(x: Value, y: Value, lanes: int) -> Value:
        evens, odds = (b.shuffle(x, y, range(start, 2 * lanes, 2)) for start in (0, 1))
        return evens + odds

    count = len(vectors)
    while len(vectors) > 1:
        (lanes,), pairs = vectors[0].type.shape, zip(vectors[::2], vectors[1::2], strict=True)
        is_summed = lanes * len(vectors) == count
        vectors = [
            b.shuffle(x, y, range(2 * lanes)) if is_summed else halved(x, y, lanes)
            for x, y in pairs
        ]
    (total,) = vectors
    while total.type.shape[0] > count:
        total = halved(total, total, total.type.shape[0] // 2)
    return total


@record
class Planes:
    """One tile in scratch memory: a row of channels for each position, `pitch` elements apart."""

    frame: Frame
    address: Value
    pitch: Size
    axes: tuple[Tiling, ...]

    @property
    def sides(self) -> Shape:
        return tuple(axis.positions for axis in self.axes)

    def load(self, position: Index, channel: Size) -> Value:
        return self.frame.elements.load(self.address, self._offset(position, channel), F32)

    def store(self, position: Index, channel: Size, value: Value) -> None:
        self.frame.elements.store(value, self.address, self._offset(position, channel), F32)

    def _offset(self, position: Index, channel: Size) -> Size:
        return flatten(position, self.sides) * self.pitch + channel

    def transform(self, transform: Transform, in_use: Sequence[int], channels: Size) -> None:
        """In place, along the last of the first axes, of which so many positions are `in_use`."""
        b, at = self.frame.b, len(in_use) - 1
        others = (*in_use[:at], *self.sides[at + 1 :])
        with b.each(product(others)) as j:
            index = unflatten(j, others)

            def visit(channel: Size) -> None:
                line = [
                    self.load((*index[:at], i, *index[at:]), channel) for i in range(in_use[at])
                ]
                for i, value in enumerate(transform(b, self.axes[at], line)):
                    self.store((*index[:at], i, *index[at:]), channel, value)

            self.frame.elements.across(channels, visit)
