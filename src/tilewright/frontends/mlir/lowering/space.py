"""The iteration space of a structured op, in which a scalar is a whole tensor.

A scalar in a body has a value at every point of the loops. It is held as a tensor with an axis
for each loop that it depends on, so a body lowers to elementwise ops, and its reads to views.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial, reduce
from typing import TypeAlias

from tilewright.frontends.mlir.lowering.scalars import floor_divide
from tilewright.frontends.mlir.lowering.symbolic import Condition, Symbolic, varies
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import BOOL, I64
from tilewright.ir.graph import Node, expect
from tilewright.ir.indexing import Index, split_linear
from tilewright.ir.sizes import (
    Atom,
    Maximum,
    Minimum,
    Quotient,
    Shape,
    Size,
    Symbol,
    known_le,
    product,
    terms,
)
from tilewright.records import record

Loops: TypeAlias = tuple[int, ...]


@record
class Indexed:
    """Axis `i` of `node` runs along loop `loops[i]`."""

    node: Node
    loops: Loops = ()


Scalar: TypeAlias = "Indexed | Symbolic"


@record
class Linear:
    """A position that is `base`, plus each loop's coordinate times its stride."""

    base: Size
    strides: dict[int, int]


class Space:
    """Outside any structured op, it has no loops."""

    def __init__(self, b: Builder, sizes: Shape = (), reductions: Collection[int] = ()) -> None:
        self.b, self.sizes, self.reductions = b, sizes, reductions
        self.coordinates = tuple(Symbol(f"loop{loop}", size) for loop, size in enumerate(sizes))

    def shape(self, loops: Iterable[int]) -> Shape:
        return tuple(self.sizes[loop] for loop in loops)

    def spread(self, x: Indexed, loops: Sequence[int]) -> Node:
        """`x` with an axis for each of `loops`, which include its own."""
        places = [loops.index(loop) for loop in x.loops]
        ordered = self.b.transpose(x.node, map(places.index, sorted(places)))
        return self.b.broadcast(ordered, self.shape(loops), sorted(places))

    def grouped(self, x: Indexed, groups: Sequence[Sequence[int]]) -> Node:
        """`x` with an axis for each group of loops."""
        spread = self.spread(x, [loop for group in groups for loop in group])
        return self.b.reshape(spread, [product(self.shape(group)) for group in groups])

    def combine(self, function: Callable[..., Node], *operands: Scalar) -> Indexed:
        """Applies an elementwise function. Axes keep the order of an operand that has them all."""
        values = [self.indexed(x) for x in operands]
        union = {loop for x in values for loop in x.loops}
        loops = next((x.loops for x in values if len(x.loops) == len(union)), tuple(sorted(union)))
        return Indexed(function(*(self.spread(x, loops) for x in values)), loops)

    def apply(self, function: fn.Function, *operands: Scalar) -> Indexed:
        return self.combine(partial(self.b.apply, function), *operands)

    def indexed(self, value: Scalar) -> Indexed:
        if isinstance(value, Indexed):
            return value
        if isinstance(value, Condition):
            return self._condition(value)
        if not varies(value):
            return Indexed(self.b.sizes(value))
        addends = [
            self._fold(
                fn.MUL, [*map(self._atom, atoms), *([factor] if factor != 1 or not atoms else [])]
            )
            for atoms, factor in terms(value).items()
        ]
        return self._fold(fn.ADD, addends)

    def _fold(self, function: fn.Function, operands: Sequence[Scalar]) -> Indexed:
        return reduce(partial(self.apply, function), map(self.indexed, operands))

    def _condition(self, condition: Condition) -> Indexed:
        if isinstance(holds := condition.indicator, int):
            return Indexed(self.b.constant(holds, BOOL))
        if condition.relation == "!=":
            return self.apply(fn.NOT, ~condition)
        function = fn.EQ if condition.relation == "==" else fn.LE
        return self.apply(function, condition.left, condition.right)

    def _atom(self, atom: Atom) -> Indexed:
        if not varies(atom):
            return self.indexed(atom)
        if isinstance(atom, Symbol):
            loop = self.coordinates.index(atom)
            return Indexed(self.b.emit(ops.Iota(self.sizes[loop])), (loop,))
        if isinstance(atom, Minimum | Maximum):
            return self._fold(fn.MIN if isinstance(atom, Minimum) else fn.MAX, atom.parts)
        dividend, divisor = atom.parts
        if known_le(0, dividend):
            return self.apply(fn.DIV if isinstance(atom, Quotient) else fn.REM, dividend, divisor)
        quotient = self.combine(partial(floor_divide, self.b), dividend, divisor)
        if isinstance(atom, Quotient):
            return quotient
        return self.apply(fn.SUB, dividend, self.apply(fn.MUL, quotient, divisor))

    def read(self, x: Node, index: Sequence[Scalar]) -> Indexed:
        """`x[index]` at every point: a view if the index allows, and otherwise a gather."""
        expect(len(index) == x.rank, f"{x.type} cannot be read at {len(index)} indices")
        if 0 in self.sizes:
            return Indexed(self.b.constant(0, x.dtype))
        forms = []
        for position, size in zip(index, x.shape, strict=True):
            if form := self._linear(position):
                self._require_within(form, size)
                forms.append(form)
        if len(forms) == x.rank and _is_view(forms):
            return self._view(x, forms)
        positions = [self.indexed(position) for position in index]
        expect({p.node.dtype for p in positions} == {I64}, "an index is not of type index")
        return self.combine(lambda *indices: self.b.gather(x, indices), *positions)

    def _linear(self, position: Scalar) -> Linear | None:
        if isinstance(position, Indexed | Condition):
            return None
        strides = {}
        for loop, coordinate in enumerate(self.coordinates):
            parts = split_linear(position, coordinate)
            if parts is None or not isinstance(parts[1], int):
                return None
            position = parts[0]
            if parts[1]:
                strides[loop] = parts[1]
        return Linear(position, strides)

    def _view(self, x: Node, forms: list[Linear]) -> Indexed:
        b = self.b
        for axis, form in enumerate(forms):
            if len(form.strides) == 2:
                x = b.slice(x, axis, form.base, x.shape[axis] - form.base)
            else:
                count = product(self.shape(form.strides))
                x = b.slice(x, axis, form.base, count, next(iter(form.strides.values()), 1))
        x = b.squeeze(x, [axis for axis, form in enumerate(forms) if not form.strides])
        # A window's own loop is the reduction, and comes second.
        axes = [sorted(form.strides, key=self.reductions.__contains__) for form in forms]
        axes = [loops for loops in axes if loops]
        loops = [loops[0] for loops in axes]
        if windowed := [axis for axis, loops in enumerate(axes) if len(loops) == 2]:
            stride = {loop: step for form in forms for loop, step in form.strides.items()}
            outer, inner = zip(*(axes[axis] for axis in windowed), strict=True)
            steps = (tuple(stride[loop] for loop in side) for side in (outer, inner))
            x = b.emit(ops.Windows(windowed[0], self.shape(outer), self.shape(inner), *steps), x)
            loops[windowed[-1] + 1 : windowed[-1] + 1] = inner
        return Indexed(x, tuple(loops))

    def _require_within(self, form: Linear, size: Size) -> None:
        reaches = [
            (stride, (self.sizes[loop] - 1) * stride) for loop, stride in form.strides.items()
        ]
        first = form.base + sum(reach for stride, reach in reaches if stride < 0)
        last = form.base + sum(reach for stride, reach in reaches if stride > 0)
        self.b.require_at_most(0, first, "it reads position <1> of an axis")
        self.b.require_at_most(last + 1, size, "it reads <0> positions of an axis that has <1>")

    def write(self, value: Scalar, index: Index, init: Node) -> Node:
        """`init` after `init[index] = value` at every point."""
        x = self.indexed(value)
        loops = self.covering(index, init.shape)
        if loops is None:
            return self.scatter(x, index, init)
        for loop in set(x.loops) - set(loops):  # The last iteration's value is what remains.
            x = self._last(x, loop)
        axes = [axis for axis, position in enumerate(index) if position != 0]
        return self.b.broadcast(self.spread(x, loops), init.shape, axes)

    def _last(self, x: Indexed, loop: int) -> Indexed:
        self.b.require_at_most(1, self.sizes[loop], "a loop that sets the result is empty")
        node = self.b.index(x.node, x.loops.index(loop), self.sizes[loop] - 1)
        return Indexed(node, tuple(other for other in x.loops if other != loop))

    def covering(self, index: Index, shape: Shape) -> Loops | None:
        """The loops of an index that reaches each element of `shape` along distinct loops."""
        positions = [p for p, size in zip(index, shape, strict=True) if (p, size) != (0, 1)]
        loops = tuple(self.coordinates.index(p) for p in positions if p in self.coordinates)
        return loops if len(set(loops)) == len(positions) else None

    def scatter(
        self, x: Indexed, index: Index, init: Node, combiner: fn.Combiner | None = None
    ) -> Node:
        every = range(len(self.sizes))
        indices = [self.spread(self.indexed(position), every) for position in index]
        return self.b.scatter(init, indices, self.spread(x, every), combiner)


def _is_view(forms: list[Linear]) -> bool:
    """Each loop moves one axis, and axes that two loops move are ascending windows side by side."""
    loops = [loop for form in forms for loop in form.strides]
    moving = [form.strides for form in forms if form.strides]
    windowed = [axis for axis, strides in enumerate(moving) if len(strides) > 1]
    windows = moving[windowed[0] : windowed[-1] + 1] if windowed else []
    regular = all(len(strides) == 2 and min(strides.values()) > 0 for strides in windows)
    return regular and len(set(loops)) == len(loops)
