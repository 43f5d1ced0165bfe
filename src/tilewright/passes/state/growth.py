"""Lets a cache that a call only appends to grow in place.

    present = concat(past, new)   →   present = append(buffer, new)[:length + len(new)]
    past                          →   buffer[:length]

A merged decoder does that in one branch of an `If`, and starts the cache afresh in the other. Both
then write into the buffer, and the `If` gives only the length.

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
from tilewright.ir.graph import Graph, Node, TensorType
from tilewright.ir.program import Program
from tilewright.ir.sizes import Size, Symbol
from tilewright.passes.budgets import bits_for
from tilewright.passes.context import Context
from tilewright.passes.state.flow import Flow, Pair, branch_outputs
from tilewright.passes.state.sizes import FirstSizes
from tilewright.records import record
from tilewright.runtime.state import EXPONENT_BITS, HEADROOM, LEAST_MAGNITUDE, Room, State

SHORTEST_SCALED_ROW = 16
_BEYOND_THE_ROOM = "a length of <0> is beyond the state's room of <1>"

T = TypeVar("T")


@record
class Lengths:
    """Those of the caches that share a room."""

    items: Size
    before: Symbol
    after: Size


@record
class Site:
    """Where a call makes the next state: in the main graph, or in one of two branches."""

    graph: Graph
    past: Node
    present: Node
    afresh: Node | None = None
    """What the other branch gives."""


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
        in_branches: dict[Node, list[tuple[Pair, State]]] = {}
        for place, (pair, state) in enumerate(paired, len(program.output_names) - len(paired)):
            if state.room and branch_outputs(pair.present):
                in_branches.setdefault(pair.present.operands[0], []).append((pair, state))
            elif state.room:
                _grow(graph, state, self._buffers(pair, state), pair.past, graph.outputs[place])
        for branch, caches in in_branches.items():
            self._grow_in_branches(branch, caches)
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
        site, axis = self._site(pair, state), state.growing_axis
        past, present = site.past, site.present
        is_append = present.op == ops.Concat(axis or 0) and len(present.operands) == 2
        # Rows that are written anywhere may be ones that another reader wants.
        is_only_reader = len(past.users) == 1 and not site.graph.is_output(past)
        is_write = isinstance(present.op, WriteRows) and axis == ROW_AXIS and is_only_reader
        if axis is None or not (is_append or is_write) or present.operands[0] is not past:
            return state
        added = self._sizes.in_call(present.operands[1].shape[axis])
        if added is None or self._graph.outputs.count(pair.present) > 1:
            return state
        items = 1 if state.batch_axis is None else past.shape[state.batch_axis]
        before, after, first = past.shape[axis], present.shape[axis], site.afresh or present
        assert isinstance(before, Symbol)
        least = self._sizes.in_call(self._sizes.first(first.shape[axis]))
        if site.afresh and (is_write or least is None):
            return state
        own = Room(f"lengths of {state.input}", f"lengths of {state.output}", added, least or 0)
        branch = site.afresh and (pair.present.operands[0], site.graph, first.shape[axis])
        alike = before, after, added, self._sizes.first(items), branch
        lengths = Lengths(items, before, pair.present.shape[axis])
        room, _ = self._rooms.setdefault(alike, (own, lengths))
        may_be_paged = is_only_reader and (state.batch_axis is None or state.batch_axis < axis)
        state = replace(state, room=room, may_be_paged=may_be_paged)
        if not self._may_narrow(site, state):
            return state
        start = _with(state.start, state.row_axis, 1)
        scales = replace(state, input=f"scales of {state.input}", start=start)
        return replace(state, scales=scales)

    def _site(self, pair: Pair, state: State) -> Site:
        """That within a branch, if only it sees the past, and the `If`'s result has no user."""
        past, present, axis = pair.past, pair.present, state.growing_axis
        forms, branch = branch_outputs(present), next(iter(past.users), None)
        is_enclosed = len(past.users) == 1 and not present.users and past not in self._graph.outputs
        if forms and axis and state.appends and is_enclosed and branch is present.operands[0]:
            assert isinstance(branch.op, ops.If)
            cases = zip(branch.op.cases(branch.operands), forms, forms[::-1], strict=True)
            (((region, operands), form, afresh), *others) = [x for x in cases if past in x[0][1]]
            if not others and afresh.shape == _with(past.shape, axis, afresh.shape[axis]):
                return Site(region, region.inputs[operands.index(past)], form, afresh)
        return Site(self._graph, past, present)

    def _may_narrow(self, site: Site, state: State) -> bool:
        past, axis = site.past, state.row_axis
        if past.dtype != F32 or axis < 0 or axis == state.batch_axis:
            return False
        row, present = self._sizes.first(past.shape[axis]), site.present
        is_long = isinstance(row, int) and row >= SHORTEST_SCALED_ROW
        uses = [(x, user) for x in (past, present) for user in x.users if user is not present]
        return is_long and bool(uses) and all(self._is_multiplied(site, *use) for use in uses)

    def _is_multiplied(self, site: Site, x: Node, user: Node) -> bool:
        """Whether `user` is a narrow product of `x`, or leads only to such."""
        if isinstance(user.op, ops.MatMul | Attention):
            return x not in user.operands[3:] and bits_for(user, self._context) <= 16
        scales = user.op == ops.Elementwise(fn.MUL) and any(map(scalar_of, user.operands))
        passes_on = scales or isinstance(user.op, ops.View | ops.Pad)
        return (
            passes_on
            and not site.graph.is_output(user)
            and all(self._is_multiplied(site, user, later) for later in user.users)
        )

    def _buffers(self, pair: Pair, state: State) -> list[Node]:
        """New inputs, for the values and for any scales."""
        past, axis = pair.past, state.growing_axis
        assert axis is not None and state.room
        shape = _with(past.shape, axis, Symbol(f"room for the {state.room.length_input}"))
        buffers = [self._input(state.input, TensorType(F16 if state.scales else past.dtype, shape))]
        if state.scales:
            type = TensorType(F32, _with(shape, state.row_axis, 1))
            buffers.append(self._input(state.scales.input, type))
        return buffers

    def _grow_in_branches(self, branch: Node, caches: Sequence[tuple[Pair, State]]) -> None:
        """Each cache's result keeps its sizes, and loses its elements to a last axis of none."""
        op = branch.op
        assert isinstance(op, ops.If)
        cases = [(region, list(operands)) for region, operands in op.cases(branch.operands)]
        types = list(op.types)
        for pair, state in caches:
            result = pair.present.op
            assert isinstance(result, ops.Result)
            buffers, place = self._buffers(pair, state), result.position
            types[place] = TensorType(result.type.dtype, (*result.type.shape, 0))
            for region, operands in cases:
                form, b = region.outputs[place], Builder(region, branch.sources)
                at = operands.index(pair.past) if pair.past in operands else len(operands)
                past = region.inputs[at] if at < len(operands) else None
                places = [at, max(len(operands), at + 1)]
                for i, buffer in zip(places, buffers, strict=False):
                    operands[i : i + 1] = [buffer]
                    region.inputs[i : i + 1] = [b.emit(ops.Input(i, buffer.type))]
                inner = [region.inputs[i] for i in places[: len(buffers)]]
                if past:
                    _grow(region, state, inner, past, form)
                else:
                    starts = b.full(form.shape[:1], 0, I64)
                    _appended(b, state, inner, [form, starts], pair.past.type, form.type)
                b.finish(*_with((*region.outputs,), place, b.full((*form.shape, 0), 0, form.dtype)))
        operands = [branch.operands[0], *(x for _, operands in cases for x in operands)]
        b = Builder(self._graph, branch.sources)
        results = b.results(replace(op, types=tuple(types)), *operands)
        for old in list(branch.users):
            assert isinstance(old.op, ops.Result)
            if old.type == types[old.op.position]:
                self._graph.replace(old, results[old.op.position])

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


def _grow(graph: Graph, state: State, buffers: Sequence[Node], past: Node, present: Node) -> None:
    b, axis = Builder(graph, present.sources), state.growing_axis or 0
    written = _appended(b, state, buffers, present.operands[1:], past.type, present.type)
    graph.replace(present, _filled(b, written, axis, present.type))
    graph.replace(past, _filled(b, buffers, axis, past.type))


def _appended(
    b: Builder,
    state: State,
    buffers: Sequence[Node],
    operands: Sequence[Node],
    past: TensorType,
    present: TensorType,
) -> list[Node]:
    """`operands` are the new positions, and perhaps where each item's start."""
    (new, *starts), axis, written = operands, state.growing_axis or 0, list[Node]()
    parts, ends = _narrowed(b, new, state.row_axis) if state.scales else [new], (past, present)
    held, length = (x.shape[axis] for x in ends)
    b.require_at_most(length, buffers[0].shape[axis], _BEYOND_THE_ROOM)
    for buffer, part in zip(buffers, parts, strict=True):
        misfits = run_time_symbol()
        op = ops.Append(buffer.type, axis, held, length, misfits, state.may_be_paged)
        written += b.results(op, buffer, part, *starts)
        b.require_equal(misfits, 0, "the lengths of <0> items are beyond what the state holds")
    return written


def _filled(b: Builder, buffers: Sequence[Node], axis: int, type: TensorType) -> Node:
    length, room = type.shape[axis], buffers[0].shape[axis]
    b.require_at_most(length, room, _BEYOND_THE_ROOM)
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
