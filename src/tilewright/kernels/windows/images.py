"""The input of a convolution or a pool, whose padding exists only in the indices."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce

from tilewright.ir import ops
from tilewright.ir.access import only_reshapes
from tilewright.ir.dtypes import U64, DType, working_type
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, coordinates, flatten
from tilewright.ir.sizes import Shape, Size
from tilewright.kernels import conversions
from tilewright.kernels.formulas import ANY_LENGTH, Formula, Tracer, formula_of
from tilewright.kernels.launches import CallSite
from tilewright.kernels.routines import Captures, Frame
from tilewright.records import record
from tilewright.vector.builder import Values
from tilewright.vector.ir import Type, Value

Reader = Callable[[Index], Value]


def without_padding(node: Node) -> Node:
    return node.operands[0] if isinstance(node.op, ops.Pad) else node


def dense_input(node: Node) -> Node | None:
    """The input that holds its elements in row-major order. Indices may then overrun an axis."""
    while only_reshapes(node):
        node = node.operands[0]
    return node if isinstance(node.op, ops.Input) else None


@record
class Image:
    """`[n, *space, channels]`, surrounded by `fill` as far as anyone looks."""

    data: Formula
    fill: Formula | None
    """None stands for 0."""
    sides: Shape
    before: Shape
    """The padding at the start of each axis of space."""

    @staticmethod
    def of(site: CallSite, keep: Captures, node: Node) -> Image:
        data, fill = without_padding(node), None
        before: Shape = (0,) * node.rank
        if isinstance(node.op, ops.Pad):
            before, value = node.op.before, node.operands[1]
            is_zero = isinstance(value.op, ops.Constant) and not any(value.op.value.tobytes())
            fill = None if is_zero else formula_of(site, keep, value, ())
        if stored := dense_input(data):
            index = coordinates("i", (ANY_LENGTH,) * data.rank)
            tracer = Tracer(site, keep, index)
            tracer.read(stored, flatten(index, data.shape))
            formula = tracer.formula
        else:
            formula = formula_of(site, keep, data, coordinates("i", data.shape))
        sides = tuple(map(keep.size, data.shape[1:-1]))
        return Image(formula, fill, sides, tuple(map(keep.signed, before[1:-1])))


class Pixels:
    """Reads an image within a routine, as `dtype`."""

    def __init__(self, frame: Frame, image: Image, dtype: DType) -> None:
        self.b, self.elements, self.image, self.dtype = frame.b, frame.elements, image, dtype
        self.data = image.data.nodes(frame)[-1]
        self.fill = self.b.constant(0, Type(working_type(dtype)))
        if image.fill:
            value = self.elements.value(image.fill.nodes(frame)[-1], ())
            self.fill = conversions.cast(self.b, value, dtype)

    def unpadded(self, index: Index) -> Index:
        """Where an element of the padded image is in the data, or would be."""
        item, *space, channel = index
        return item, *(x - y for x, y in zip(space, self.image.before, strict=True)), channel

    def holds(self, positions: Iterable[tuple[int, Size]]) -> Value:
        """Whether the data reaches each position along its side. Unsigned, negatives are huge."""
        b, sides = self.b, self.image.sides
        tests = [
            b.bitcast(b.size(at), U64) < b.bitcast(b.size(sides[axis]), U64)
            for axis, at in dict.fromkeys(positions)
        ]
        return reduce(Value.__and__, tests) if tests else b.compare("eq", 0, 0)

    def read(self, index: Index) -> Value:
        """An element that the data is known to hold."""
        value = self.elements.value(self.data, index)
        same = self.data.dtype == self.dtype
        return value if same else conversions.cast(self.b, value, self.dtype)

    def read_or_fill(self, index: Index) -> Value:
        """An element of the padded image, or from beyond it. Only the channel may be a vector."""
        inner = self.unpadded(index)
        return self.b.branch(self._reaches(index), lambda: [self.read(inner)], lambda: [self.fill])[
            0
        ]

    def between(self, first: Index, last: Index, use: Callable[[Reader], Values]) -> Values:
        """`use(read)`, where `read` is `read_or_fill` for the elements within two corners.

        Away from the borders no read is tested.
        """
        return self.b.branch(
            self._reaches(first, last),
            lambda: use(lambda index: self.read(self.unpadded(index))),
            lambda: use(self.read_or_fill),
        )

    def _reaches(self, *places: Index) -> Value:
        return self.holds(p for x in places for p in enumerate(self.unpadded(x)[1:-1]))


def sliding(keep: Captures, windows: ops.Windows) -> ops.Windows:
    """The same windows in a routine's terms."""
    counts, window = map(keep.size, windows.counts), map(keep.unless_fixed, windows.window)
    return ops.Windows(1, tuple(counts), tuple(window), windows.strides, windows.dilations)
