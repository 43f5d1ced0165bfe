"""Branches and loops of the entry function.

Their operands are borrowed, and each result is a block of its own. A loop owns its carried values
and releases them as it replaces them, so only its stacks grow with the trips.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from tilewright.bufferize import schedule
from tilewright.bufferize.schedule import Schedule, Tensor
from tilewright.codegen.context import MOST_BYTES, RunContext
from tilewright.ir import ops
from tilewright.ir.dtypes import BOOL
from tilewright.ir.ops.control import RAGGED_ITEMS, Control
from tilewright.ir.sizes import Symbol
from tilewright.kernels.scalars.conversions import storage_type
from tilewright.records import record
from tilewright.runtime.abi import Status
from tilewright.vector.builder import Values
from tilewright.vector.ir import Type, Value

RunRegion: TypeAlias = Callable[[Schedule, Values], list[Value]]
"""Gives a new block for each output."""


def _measure(context: RunContext, op: Control, tensors: Sequence[Tensor]) -> dict[Symbol, Value]:
    measured = op.measure([x.type.shape for x in tensors])
    return {symbol: context.b.size(size) for symbol, size in measured.items()}


def _is_true(context: RunContext, condition: Value) -> Value:
    return context.b.compare("ne", context.b.load(Type(storage_type(BOOL)), condition), 0)


def emit_branch(
    context: RunContext, run: RunRegion, step: schedule.Control, operands: Values
) -> Values:
    op = step.node.op
    assert isinstance(op, ops.If)

    def case(region: Schedule, inputs: Values) -> Values:
        blocks = run(region, inputs)
        sizes = _measure(context, op, region.outputs)
        return [*blocks, *(sizes[symbol] for symbol in op.varying)]

    shares = [inputs for _, inputs in op.cases(operands)]
    then, otherwise = (partial(case, *pair) for pair in zip(step.regions, shares, strict=True))
    values = context.b.branch(_is_true(context, operands[0]), then, otherwise)
    context.b.sizes.update(zip(op.varying, values[len(op.types) :], strict=True))
    return values[: len(op.types)]


@record
class _State:
    """What one trip hands to the next."""

    done: Value
    stop: Value
    """The number of trips, as far as it is known."""
    carried: Values
    stacks: Values
    capacities: Values
    """Of the stacks, in bytes."""
    sizes: Values

    def flattened(self) -> Values:
        return [self.done, self.stop, *self.carried, *self.stacks, *self.capacities, *self.sizes]

    def holding(self, values: Values) -> _State:
        """The inverse of `flattened`."""
        done, stop, *others = values
        rest, groups = iter(others), (self.carried, self.stacks, self.capacities, self.sizes)
        return _State(done, stop, *([next(rest) for _ in group] for group in groups))


def emit_loop(
    context: RunContext, run: RunRegion, step: schedule.Control, operands: Values
) -> Values:
    return _Loop(context, run, step, operands).emit()


class _Loop:
    def __init__(
        self, context: RunContext, run: RunRegion, step: schedule.Control, operands: Values
    ) -> None:
        assert isinstance(step.node.op, ops.Loop)
        self.context, self.b, self.run = context, context.b, run
        self.step, self.op, self.operands = step, step.node.op, operands
        (self.body,) = step.regions

    def emit(self) -> Values:
        b, start = self.b, self._start()

        def trip(values: Values) -> Values:
            return self._trip(start.holding(values)).flattened()

        def trip_unless_over(_: Value, values: Values) -> Values:
            state = start.holding(values)
            return b.branch(state.done < state.stop, partial(trip, values), lambda: values)

        def doubling_round(level: Value, values: Values) -> Values:
            state = start.holding(values)
            length = b.min(b.constant(1) << level, state.stop - state.done)
            return b.fold(0, length, 1, values, trip_unless_over)

        if self.op.conditional:
            # A counted loop has no early exit. In rounds that double, few trips are idle.
            values = b.fold(0, 63, 1, start.flattened(), doubling_round)
        else:
            values = b.fold(0, start.stop, 1, start.flattened(), lambda _, values: trip(values))
        end = start.holding(values)
        self._bind(end)
        return [*end.carried, *end.stacks]

    def _start(self) -> _State:
        context, op, zero = self.context, self.op, self.b.constant(0)
        initial = self.step.operands[: op.carried]
        sizes = _measure(context, op, initial)
        pairs = zip(self.operands, initial, strict=False)
        carried = [context.duplicate(address, x.type.nbytes) for address, x in pairs]
        stacks = [context.allocate(zero) for _ in op.types[op.carried :]]
        varying = [sizes.get(symbol, zero) for symbol in op.varying]
        stop = self.b.size(op.trips)
        return _State(zero, stop, carried, stacks, [zero] * len(stacks), varying)

    def _bind(self, state: _State) -> None:
        self.b.sizes[self.op.counter] = state.done
        self.b.sizes.update(zip(self.op.varying, state.sizes, strict=True))

    def _trip(self, state: _State) -> _State:
        context, b, op = self.context, self.b, self.op
        self._bind(state)
        if not any(isinstance(step, schedule.RunKernel) for step in self.body.steps):
            context.stop_if_cancelled()  # A launch would notice it.
        blocks = self.run(self.body, [*state.carried, *self.operands[op.carried :]])
        context.wait()
        sizes = _measure(context, op, self.body.outputs)
        where = "".join(f"node '{name}': " for name in self.step.node.sources[:1])
        for symbol in op.item_sizes:
            pair = [b.size(symbol), sizes[symbol]]
            context.refuse_if((state.done > 0) & b.compare("ne", *pair), where + RAGGED_ITEMS, pair)
        pushed = []
        for i, stack in enumerate(zip(state.stacks, state.capacities, strict=True), op.carried):
            type, nbytes = op.types[i], b.size(self.body.outputs[i].type.nbytes)
            is_joined = i >= len(op.types) - op.joined
            used = b.size(type.nbytes) if is_joined else state.done * nbytes
            pushed.append(self._push(state, *stack, used, blocks[i], nbytes, is_joined))
        sizes |= {symbol: b.size(symbol) + sizes[symbol] for symbol in op.joined_sizes}
        done, stop = state.done + 1, state.stop
        if op.conditional:
            stop = b.select(_is_true(context, blocks[-1]), stop, done)
        for block in [*state.carried, *blocks[op.carried :]]:
            context.release(block)
        stacks, capacities = ([pair[i] for pair in pushed] for i in (0, 1))
        varying = [sizes[symbol] for symbol in op.varying]
        return _State(done, stop, blocks[: op.carried], stacks, capacities, varying)

    def _push(
        self,
        state: _State,
        stack: Value,
        capacity: Value,
        used: Value,
        item: Value,
        nbytes: Value,
        is_joined: bool,
    ) -> Values:
        """Appends `item`, and gives the stack and its capacity. One of unknown length doubles."""
        context, b = self.context, self.b

        def grown() -> Values:
            length = b.min(state.done * 2 + 1, state.stop) if self.op.conditional else state.stop
            count, unit = (b.constant(2), used + nbytes) if is_joined else (length, nbytes)
            context.stop_if(count > b.constant(MOST_BYTES) / b.max(unit, 1), Status.OUT_OF_MEMORY)
            larger = context.allocate(count * unit)
            context.copy(larger, stack, used)
            context.release(stack)
            return larger, count * unit

        address, room = b.branch(used + nbytes > capacity, grown, lambda: (stack, capacity))
        context.copy(b.offset(address, used), item, nbytes)
        return address, room
