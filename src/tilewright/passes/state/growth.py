"""Lets a cache that a call only appends to grow in place.

    present = concat(past, new)   →   present = append(buffer, new)[:length + len(new)]
    past                          →   buffer[:length]

With `precision`, a cache that only products read is held in f16. Each row has a power of two for a
scale, so that it keeps the range of f32.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import TypeVar

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder, run_time_symbol
from tilewright.ir.caches import ROW_AXIS, WriteRows
from tilewright.ir.composites import Attention
from tilewright.ir.dtypes import F16, F32, I32, I64
from tilewright.ir.folding import scalar_of
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, TensorType
from tilewright.ir.program import Program
from tilewright.ir.sizes import Size, Symbol
from tilewright.passes.budgets import bits_for
from tilewright.passes.context import Context
from tilewright.passes.state.flow import Flow, Pair
from tilewright.passes.state.sizes import FirstSizes
from tilewright.records import record
from tilewright.runtime.state import EXPONENT_BITS, HEADROOM, LEAST_MAGNITUDE, Room, State

SHORTEST_SCALED_ROW = 16

T = TypeVar("T")


@record
class Lengths:
    """Those of the caches that share a room."""

    items: Size
    before: Symbol
    after: Size


class Growth:
    def __init__(self, program: Program, flow: Flow, sizes: FirstSizes, context: Context) -> None:
        self._program, self._flow, self._sizes, self._context = program, flow, sizes, context
        self._graph = program.graph
        self._rooms: dict[Hashable, tuple[Room, Lengths]] = {}
        self.inputs: dict[str, TensorType] = {}
        """Those that are new, or have a new type."""

    def apply(self, states: Sequence[State], further: Mapping[str, Node]) -> list[State]:
        """Rewrites the program, and adds `further` outputs to it."""
        program, graph, b = self._program, self._graph, Builder(self._graph)
        paired = list(zip(self._flow.pairs, states, strict=True))
        paired = [(pair, self._planned(pair, state)) for pair, state in paired]
        graph.outputs += further.values()
        for place, (pair, state) in enumerate(paired, len(program.output_names) - len(paired)):
            if state.room:
                self._grow(pair, state, graph.outputs[place])
        outputs = dict(zip([*program.output_names, *further], graph.outputs, strict=True))
        for room, lengths in self._rooms.values():
            self._input(room.length_input, TensorType(I64, (lengths.items,)))
            program.lengths = program.lengths | {room.length_input: lengths.before}
            outputs[room.length_output] = b.full([lengths.items], lengths.after, I64)
        for _, state in paired:
            if state.room:
                del outputs[state.output]
        b.finish(*outputs.values())
        program.inputs, program.output_names = program.inputs | self.inputs, list(outputs)
        return [state for _, state in paired]

    def _planned(self, pair: Pair, state: State) -> State:
        """`state`, with its room and its scales if it can have them."""
        past, present, axis = pair.past, pair.present, state.growing_axis
        is_append = present.op == ops.Concat(axis or 0) and len(present.operands) == 2
        # Rows that are written anywhere may be ones that another reader wants.
        is_write = isinstance(present.op, WriteRows) and axis == ROW_AXIS and len(past.users) == 1
        if axis is None or not (is_append or is_write) or present.operands[0] is not past:
            return state
        added = self._sizes.in_call(present.operands[1].shape[axis])
        if added is None or self._graph.outputs.count(present) > 1:
            return state
        items = 1 if state.batch_axis is None else past.shape[state.batch_axis]
        before, after = past.shape[axis], present.shape[axis]
        assert isinstance(before, Symbol)
        least = self._sizes.in_call(self._sizes.first(after)) or 0
        own = Room(f"lengths of {state.input}", f"lengths of {state.output}", added, least)
        alike = before, after, added, self._sizes.first(items)
        room, _ = self._rooms.setdefault(alike, (own, Lengths(items, before, after)))
        state = replace(state, room=room)
        if not self._may_narrow(pair, state):
            return state
        start = _with(state.start, state.row_axis, 1)
        scales = replace(state, input=f"scales of {state.input}", start=start)
        return replace(state, scales=scales)

    def _may_narrow(self, pair: Pair, state: State) -> bool:
        past, axis = pair.past, state.row_axis
        if past.dtype != F32 or axis < 0 or axis == state.batch_axis:
            return False
        row, present = self._sizes.first(past.shape[axis]), pair.present
        is_long = isinstance(row, int) and row >= SHORTEST_SCALED_ROW
        uses = [(x, user) for x in (past, present) for user in x.users if user is not present]
        return is_long and bool(uses) and all(self._is_multiplied(*use) for use in uses)

    def _is_multiplied(self, x: Node, user: Node) -> bool:
        """Whether `user` is a narrow product of `x`, or leads only to such."""
        if isinstance(user.op, ops.MatMul | Attention):
            return x not in user.operands[3:] and bits_for(user, self._context) <= 16
        scales = user.op == ops.Elementwise(fn.MUL) and any(map(scalar_of, user.operands))
        passes_on = scales or isinstance(user.op, ops.View | ops.Pad)
        return (
            passes_on
            and user not in self._graph.outputs
            and all(self._is_multiplied(user, later) for later in user.users)
        )

    def _grow(self, pair: Pair, state: State, present: Node) -> None:
        past, axis, b = pair.past, state.growing_axis, Builder(self._graph, present.sources)
        assert axis is not None and state.room
        shape = _with(past.shape, axis, Symbol(f"room for the {state.room.length_input}"))
        buffers = [self._input(state.input, TensorType(F16 if state.scales else past.dtype, shape))]
        if state.scales:
            type = TensorType(F32, _with(shape, state.row_axis, 1))
            buffers.append(self._input(state.scales.input, type))
        _, new, *starts = present.operands
        parts = _narrowed(b, new, state.row_axis) if state.scales else [new]
        ends = past.shape[axis], present.shape[axis]
        written = [_appended(b, *x, starts, axis, ends) for x in zip(buffers, parts, strict=True)]
        self._graph.replace(present, _filled(b, written, axis, present.type))
        self._graph.replace(past, _filled(b, buffers, axis, past.type))

    def _input(self, name: str, type: TensorType) -> Node:
        """A new input, which takes the place of any of that name."""
        self.inputs[name], b = type, Builder(self._graph)
        if name not in self._flow.inputs:
            return b.input(type.dtype, type.shape)
        place = list(self._flow.inputs).index(name)
        self._graph.inputs[place] = b.emit(ops.Input(place, type))
        return self._graph.inputs[place]


def _with(sizes: tuple[T, ...], axis: int, size: T) -> tuple[T, ...]:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def _appended(
    b: Builder, buffer: Node, new: Node, starts: Sequence[Node], axis: int, ends: tuple[Size, Size]
) -> Node:
    misfits = run_time_symbol()
    (written,) = b.results(ops.Append(buffer.type, axis, *ends, misfits), buffer, new, *starts)
    b.require_equal(misfits, 0, "the lengths of <0> items are beyond what the state holds")
    return written


def _filled(b: Builder, buffers: Sequence[Node], axis: int, type: TensorType) -> Node:
    length, room = type.shape[axis], buffers[0].shape[axis]
    b.require_at_most(length, room, "a length of <0> is beyond the state's room of <1>")
    values, *scales = (b.cast(b.slice(x, axis, 0, length), type.dtype) for x in buffers)
    return b.mul(values, *scales) if scales else values


def _narrowed(b: Builder, x: Node, axis: int) -> list[Node]:
    """Its values in f16 and their scales, as `runtime.state.narrowed` gives them."""
    sizes = b.apply(fn.ABS, x)
    finite = b.select(b.apply(fn.LT, sizes, inf), sizes, 0)
    largest = b.maximum(b.reduce(Combiner.MAXIMUM, finite, [axis], keep=True), LEAST_MAGNITUDE)
    exponent = b.apply(fn.AND, b.emit(ops.Bitcast(I32), largest), EXPONENT_BITS)
    scales = b.mul(b.emit(ops.Bitcast(F32), exponent), 1 / HEADROOM)
    return [b.cast(b.div(x, scales), F16), scales]
