"""Computes any element of a kernel's body from the kernel's inputs.

This is all that fusion needs: views change the index, arithmetic recurses into its operands, and
inputs load. Within `across`, an index holds a lane variable, and what depends on it is a vector.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.access import narrow_element, operand_indices, through_views
from tilewright.ir.dtypes import F32, I32, DType, Scalar, working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, flatten, split_linear
from tilewright.ir.scaled import Widen
from tilewright.ir.sizes import (
    Quotient,
    Size,
    Symbol,
    bounds,
    estimate,
    known_le,
    substitute,
    terms,
)
from tilewright.kernels.scalars import conversions, pointwise
from tilewright.records import record
from tilewright.runtime.abi import Status
from tilewright.targets import Target
from tilewright.targets.target import WIDEST_SPAN
from tilewright.vector.builder import Values
from tilewright.vector.ir import STATUS, Step, Type, Value
from tilewright.vector.symbolic import SizeBuilder

Advance = Callable[[Size, Values], Values]

MAIN_SHARE = 0.7
"""A part that makes up more of a concat or a pad than this gets a path of its own."""


@record
class Lanes:
    """The vector that is being computed. At least one lane is active."""

    variable: Symbol
    width: int
    mask: Value | None
    leading: Size | None
    """How many lanes are active, if they are the first."""


def _carrying_nothing(visit: Callable[[Size], None]) -> Advance:
    def advance(position: Size, _: Values) -> Values:
        visit(position)
        return ()

    return advance


class Elements:
    def __init__(self, b: SizeBuilder, target: Target, inputs: dict[Node, Value]) -> None:
        self.b, self.inputs = b, inputs
        self.width = target.lanes(F32)
        self.lanes: Lanes | None = None
        self.given: dict[Node, Value] = {}
        """Nodes whose element the kernel has at hand, such as a matmul's in its epilogue."""
        self.stored: dict[Node, Callable[[Index], Value]] = {}
        """Nodes whose elements the kernel has put aside, with the way to read them back."""
        self.fold_each = b.fold_each
        """Makes the loops. A kernel in which they may be very long supplies ones that poll."""
        self._known: dict[tuple[Node, Index], Value] = {}

    # Vector loops

    def width_for(self, count: Size) -> int:
        """No more lanes than `count` elements can fill."""
        return 1 << (int(max(1, min(bounds(count)[1], self.width))) - 1).bit_length()

    def filled(self, value: Scalar, dtype: DType, width: int = 1) -> Value:
        """What a loop carries at first: as wide as the current vector, or else `width`."""
        lanes = self.lanes.width if self.lanes else width
        return self.b.constant(value, Type(dtype, (lanes,) if lanes > 1 else ()))

    @contextmanager
    def _using(self, lanes: Lanes | None) -> Iterator[None]:
        outer, self.lanes = self.lanes, lanes
        yield
        self.lanes = outer

    def _first_lanes(self, width: int, count: Value) -> Value:
        """A mask, for a `count` from 0 to `width`. As indices, it would take two registers."""
        return self.b.convert(self.b.step(width), I32) < self.b.convert(count, I32)

    def fold_across(
        self, count: Size, width: int, initial: Values, advance: Advance, whole: bool = False
    ) -> Values:
        """A loop over `count` elements, `width` at a time, with a masked last trip.

        `whole` promises that `count` is a multiple of `width`.
        """
        b = self.b
        if width == 1:
            return self.fold_each(count, initial, advance)

        def trip(start: Size, active: Size, carried: Values) -> Values:
            mask = None if active == width else self._first_lanes(width, b.size(active))
            lane = b.name(b.step(width), active if isinstance(active, int) else width)
            with self._using(Lanes(lane, width, mask, active)):
                following = advance(start + lane, carried)
            return list(map(partial(b.select, mask), following, carried)) if mask else following

        full, rest = b.let(count // width), count % width
        carried = self.fold_each(full, initial, lambda i, carried: trip(i * width, width, carried))
        if whole or rest == 0:
            return carried
        last = partial(trip, full * width, rest, carried)
        return (
            last() if isinstance(rest, int) else b.branch(b.size(rest) > 0, last, lambda: carried)
        )

    def across(self, count: Size, visit: Callable[[Size], None], total: Size | None = None) -> None:
        """Visits `count` elements. They may be one aligned block of a row of `total` elements."""
        width = 1 if self.lanes else self.width_for(count)
        whole = total is not None and total % self.width == 0
        self.fold_across(count, width, (), _carrying_nothing(visit), whole)

    def down(self, count: Size, visit: Callable[[Size], None], total: Size) -> None:
        """As `across`, for a `visit` that walks down columns, and should use whole cache lines."""
        width = self.accumulator_width(total)
        self.fold_across(count, width, (), _carrying_nothing(visit), total % width == 0)

    def each(self, count: Size, visit: Callable[[Size], None]) -> None:
        """Visits `count` elements, one at a time."""
        self.fold_each(count, (), _carrying_nothing(visit))

    # Memory

    def _place(
        self, address: Value, offset: Size, dtype: DType
    ) -> tuple[Value, Type, Value | None]:
        """The address, or addresses, with the type and the mask of an access."""
        b, lanes, stored = self.b, self.lanes, conversions.storage_type(dtype)
        if lanes is None:
            return b.at(address, offset, dtype), Type(stored), None
        base, stride = split_linear(offset, lanes.variable) or (offset, 0)
        if stride not in (0, 1) or b.varies(base):
            base = offset
        elif stride == 0:
            return b.at(address, base, dtype), Type(stored), None
        return b.at(address, base, dtype), Type(stored, (lanes.width,)), lanes.mask

    def _lane_pattern(self, offset: Size, dtype: DType) -> tuple[Size, Size, list[int]] | None:
        """Where the lanes read near each other, but not in a row: the lowest offset, the length of
        the span that the active lanes read, and each lane's place in it.

        A shuffle of one load then replaces a gather, for repeats, reversals and short strides.
        """
        lanes = self.lanes
        if lanes is None or not lanes.leading:
            return None
        linear = split_linear(offset, lanes.variable)
        if linear and linear[1] in (0, 1):
            return None
        first, steps = substitute(offset, {lanes.variable: 0}), []
        most = lanes.leading if isinstance(lanes.leading, int) else lanes.width
        for lane in range(lanes.width):
            step = substitute(offset, {lanes.variable: min(lane, most - 1)}) - first
            if not isinstance(step, int) or abs(step) >= WIDEST_SPAN * lanes.width:
                return None
            steps.append(step)
        low = min(steps)
        span: Size = max(steps) - low + 1
        if most != lanes.leading:
            if steps != sorted(steps) or dtype.itemsize < 4:  # Few targets can mask narrower loads.
                return None
            span = substitute(offset, {lanes.variable: lanes.leading - 1}) - first + 1
        return None if self.b.varies(first) else (first + low, span, [x - low for x in steps])

    def load(self, address: Value, offset: Size, dtype: DType) -> Value:
        if pattern := self._lane_pattern(offset, dtype):
            first, span, lanes = pattern
            width, mask = max(lanes) + 1, None
            if span != width:
                width = 1 << max(lanes).bit_length()
                mask = self._first_lanes(width, self.b.size(span))
            type = Type(conversions.storage_type(dtype), (width,))
            nearby = self.b.load(type, self.b.at(address, first, dtype), mask)
            return conversions.decode(self.b, self.b.shuffle(nearby, nearby, lanes), dtype)
        place, type, mask = self._place(address, offset, dtype)
        return conversions.decode(self.b, self.b.load(type, place, mask), dtype)

    def load_narrow(self, words: Value, value: Size, scale: Size, dtype: DType) -> Value:
        return self.b.convert(self.load(words, value, dtype), F32) * self.load(words, scale, F32)

    def store(self, value: Value, address: Value, offset: Size, dtype: DType) -> None:
        place, type, mask = self._place(address, offset, dtype)
        if value.type.shape and not type.shape:
            value = self.b.extract(value, 0)  # The simplifier has shown that one lane is active.
        value = self.b.splat(conversions.encode(self.b, value, dtype), type)
        if mask and self.lanes and isinstance(self.lanes.leading, int) and not place.type.shape:
            # A few narrow stores beat a masked one, by far on AMD's cores.
            value, mask = self.b.shuffle(value, value, range(self.lanes.leading)), None
        self.b.store(value, place, mask)

    # Elements

    def value(self, node: Node, index: Index) -> Value:
        if node in self.given:
            return self.given[node]
        known = self._known.get((node, index))
        if known is None or not known.block.open:
            known = self._known[node, index] = self._compute(node, index)
        return known

    def _compute(self, node: Node, index: Index) -> Value:
        b = self.b
        if node in self.stored:
            return self.stored[node](index)
        match node.op:
            case ops.Input():
                return self.load(self.inputs[node], flatten(index, node.shape), node.dtype)
            case ops.Constant():
                return pointwise.constant(b, node)
            case ops.Iota():
                return b.size(index[0])
            case ops.Sizes(values):
                return self._pick(values, flatten(index, node.shape))
            case ops.View():
                return self.value(*through_views(node, index))
            case Widen(format):
                words, value, scale = narrow_element(node, index)
                return self.load_narrow(self.inputs[words], value, scale, format.left)
            case ops.Concat() | ops.Pad():
                return self._piece(node, index)
            case ops.Gather():
                data, *indices = node.operands
                return self.value(data, self.checked_index(data, indices, index))
            case ops.Reduce():
                return self._reduce(node, [index])[0]
        return pointwise.compute(b, node, [self.value(x, index) for x in node.operands])

    def _pick(self, values: Sequence[Size], position: Size) -> Value:
        b = self.b
        if isinstance(position, int):
            return b.size(values[position])
        result = b.size(values[0])
        for i, value in enumerate(values[1:], 1):
            result = b.select(b.compare("eq", b.size(position), i), b.size(value), result)
        return result

    def _piece(self, node: Node, index: Index) -> Value:
        """Reads whichever operand of a concat or a pad holds the element."""
        b, parts = self.b, operand_indices(node, index)
        fill = parts.pop()[0] if isinstance(node.op, ops.Pad) else None

        def margins(part: Node, inner: Index) -> Iterator[Size]:
            for at, outer, size, total in zip(inner, index, part.shape, node.shape, strict=True):
                yield from [at] if at != outer else []
                yield from [size - 1 - at] if outer - at + size != total else []

        def any_part() -> Values:
            result = self.value(fill, ()) if fill else b.constant(0, Type(working_type(node.dtype)))
            for part, inner in parts:
                assert inner is not None
                read = partial(self.value, part, inner)
                result = self._where([*margins(part, inner)], read, result)
            return [result]

        # Most vectors lie within a part that has only thin borders, and need no mask.
        main, own = max(parts, key=lambda pair: estimate(pair[0].type.count))
        if own and estimate(main.type.count) > MAIN_SHARE * estimate(node.type.count):
            is_inside = self._holds_every_lane([*margins(main, own)])
            if is_inside:
                return b.branch(is_inside, lambda: [self.value(main, own)], any_part)[0]
        return any_part()[0]

    def _holds_every_lane(self, margins: list[Size]) -> Value | None:
        """A scalar test that no margin is negative, if that spares a whole vector its mask."""
        b, lanes, tests = self.b, self.lanes, []
        if not lanes or lanes.mask or not any(b.varies(x // lanes.width) for x in margins):
            return None
        for margin in margins:
            base, stride = split_linear(self._undivided(margin), lanes.variable) or (margin, 0)
            if not isinstance(stride, int) or b.varies(base):
                return None
            tests.append(b.size(base + min(stride, 0) * (lanes.width - 1)) >= 0)
        return reduce(Value.__and__, tests)

    def _where(self, margins: list[Size], inside: Callable[[], Value], outside: Value) -> Value:
        """`inside()` where no margin is negative. It reads nothing elsewhere."""
        b, lanes = self.b, self.lanes
        if any(known_le(margin, -1) for margin in margins):
            return outside
        tests = [self._is_natural(margin) for margin in margins if not known_le(0, margin)]
        if not tests:
            return inside()
        valid = reduce(Value.__and__, tests)
        if lanes is None or not valid.type.shape:
            return b.branch(valid, lambda: [inside()], lambda: [outside])[0]
        mask = valid & lanes.mask if lanes.mask else valid

        def some_inside() -> Values:
            # Numbered anew, so that the arithmetic of a gather's indices stays in the branch.
            numbers = b.sizes[lanes.variable]
            (b.sizes[lanes.variable],) = b.perform(Step(), [], [numbers.type])
            result = b.select(valid, inside(), outside)
            b.sizes[lanes.variable] = numbers
            return [result]

        with self._using(replace(lanes, mask=mask, leading=None)):
            return b.branch(b.any(mask), some_inside, lambda: [outside])[0]

    def _undivided(self, margin: Size) -> Size:
        """A size that is negative just when `margin` is: `lane // 3 - 2` gives `lane - 6`."""
        for (atom, *others), sign in (term for term in terms(margin).items() if term[0]):
            if isinstance(atom, Quotient) and not others and abs(sign) == 1 and self.b.varies(atom):
                dividend: Size = atom.parts[0]
                if isinstance(divisor := atom.parts[1], int):
                    rest = (margin - sign * atom) * divisor
                    return dividend + rest if sign == 1 else rest + divisor - 1 - dividend
        return margin

    def _is_natural(self, margin: Size) -> Value:
        b, lanes = self.b, self.lanes
        if lanes is None or not b.varies(margin):
            return b.size(margin) >= 0
        margin = self._undivided(margin)
        if not b.varies(margin // lanes.width):  # A border between two vectors needs no mask.
            return b.size(margin // lanes.width) >= 0
        base, stride = split_linear(margin, lanes.variable) or (margin, 0)
        if stride not in (1, -1) or b.varies(base):
            return b.size(margin) >= 0
        border = b.min(b.max(b.size(-base if stride == 1 else base + 1), 0), lanes.width)
        before = self._first_lanes(lanes.width, border)
        return ~before if stride == 1 else before

    def checked_index(self, data: Node, indices: Sequence[Node], index: Index) -> Index:
        """The element of `data` that `indices` choose. The task fails if there is none."""
        b, chosen = self.b, []
        for source, size in zip(indices, data.shape, strict=True):
            root, inner = through_views(source, index)
            if isinstance(root.op, ops.Iota):
                if not known_le(root.op.size, size):
                    self._fail_if(b.size(inner[0]) >= b.size(size))
                chosen.append(inner[0])
                continue
            chosen.append(self.checked_position(self.value(source, index), size))
        return tuple(chosen)

    def checked_position(self, position: Value, size: Size) -> Size:
        """A negative one counts from the end."""
        b = self.b
        position = b.select(position < 0, position + b.size(size), position)
        self._fail_if((position < 0) | (position >= b.size(size)))
        return 0 if size == 1 else b.name(position, size)

    def _fail_if(self, bad: Value) -> None:
        if bad.type.shape and self.lanes and self.lanes.mask:
            bad = bad & self.lanes.mask
        self.b.return_if(self.b.any(bad), self.b.constant(Status.BAD_INPUT, STATUS))

    def reduce_together(self, node: Node, indices: Sequence[Index]) -> None:
        """Computes several elements of a reduction in one loop, so that they share their loads."""
        for index, value in zip(indices, self._reduce(node, indices), strict=True):
            self._known[node, index] = value

    def _reduce(self, node: Node, indices: Sequence[Index]) -> Values:
        """Within a vector, each lane reduces on its own. Otherwise the last axis is vectorised."""
        assert isinstance(node.op, ops.Reduce)
        b, (x,), axes, combiner = self.b, node.operands, node.op.axes, node.op.combiner
        combine = partial(pointwise.apply, b, combiner.value)
        last = max((axis for axis in axes if x.shape[axis] != 1), default=axes[-1])
        width_for = self.accumulator_width if len(indices) == 1 else self.width_for
        width, dtype = 1 if self.lanes else width_for(x.shape[last]), working_type(x.dtype)
        start = [self.filled(combiner.identity(dtype), dtype, width)] * len(indices)

        is_dot = combiner is Combiner.SUM and x.op == ops.Elementwise(fn.MUL) and len(x.users) == 1

        def take(swept: Index, total: Value, kept: Index) -> Value:
            sides = iter(kept), iter(swept)
            index = tuple(next(sides[axis in axes]) for axis in range(x.rank))
            if is_dot and x.dtype == dtype and x not in self.stored and x not in self.given:
                left, right = (self.value(factor, index) for factor in x.operands)
                return b.fma(left, right, total)
            return combine(total, self.value(x, index))

        def totals(swept: Index) -> Values:
            axis = axes[len(swept)]

            def advance(position: Size, carried: Values) -> Values:
                if axis == axes[-1]:
                    return list(map(partial(take, (*swept, position)), carried, indices))
                return list(map(combine, carried, totals((*swept, position))))

            return self.fold_across(x.shape[axis], width if axis == last else 1, start, advance)

        return [x if self.lanes else b.combine_lanes(x, combine) for x in totals(())]

    def accumulator_width(self, count: Size) -> int:
        """Several registers hide the latency of combining, where that leaves no ragged end."""
        wide = (self.width * n for n in (4, 2) if count % (self.width * n) == 0)
        return next(wide, self.width_for(count))
