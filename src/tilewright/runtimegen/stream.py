"""A stream, for Python and for C: the state that one run of a model hands to the next.

A call has two halves. `step` feeds the state to the code, and sets aside what the code gives back.
`finish` then makes that the state, or drops it. So a call can still fail after its run, as by an
interrupt, and leave the stream as it was.

A buffer's spare room starts as zeros, since a masked key still meets its weight of 0. The system
gives those zeros no memory until they are written.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.ir.dtypes import U8
from tilewright.runtime.abi import ALIGNMENT, MAX_RANK, Status, Tensor
from tilewright.runtime.native.records import LoadedModel
from tilewright.runtime.native.streams import (
    NONE,
    Held,
    NativeStream,
    Plan,
    SizeRule,
    Slot,
    StreamFunctions,
)
from tilewright.runtimegen import heap, libc, tensors
from tilewright.runtimegen.context import Run
from tilewright.runtimegen.language import Code, Flag, Int, Int32, Ref, local, routine, variable
from tilewright.runtimegen.run import run_model
from tilewright.vector.ir import STATUS, Type, Value

LEAST_ROOM = 256


def list_functions(functions: Ref[StreamFunctions]) -> None:
    functions.finish, functions.put, functions.length_of = finish, put, length_of
    functions.truncate, functions.reset = truncate, reset


@routine
def step(
    b: Code,
    run: Ref[Run],
    model: Ref[LoadedModel],
    stream: Ref[NativeStream],
    inputs: Ref[Tensor],
    outputs: Ref[Tensor],
) -> Int32:
    """As `run_model`, on the caller's inputs. `outputs` has room for all those of the code, and
    those beyond the caller's come back as zeros.
    """
    plan, fed = model.plan, local(b, Tensor, model.input_count)
    b.return_if(~prepare(b, stream, plan, inputs), Status.OUT_OF_MEMORY)
    places = Ref(b, ctypes.c_int64, plan.slots[plan.slot_count])
    with b.loop(0, plan.input_count) as i:
        tensors.assign(b, fed[places[i]], inputs[i])
    with _each_slot(b, stream, plan) as (slot, held):
        tensors.assign(b, fed[slot.input], held.tensor)
    status = run_model(b, run, model, fed, outputs)
    b.return_if(b.differ(status, Status.OK), status)
    with (
        _each_slot(b, stream, plan) as (slot, held),
        b.when(b.differ(slot.output, NONE)),
        b.when(~is_placeholder(b, slot, outputs)),
    ):
        heap.recycle(b, held.next.data)
        tensors.assign(b, held.next, outputs[slot.output])
        outputs[slot.output].data = None
    with b.loop(plan.output_count, model.output_count) as i:
        heap.recycle(b, outputs[i].data)
        tensors.clear(b, outputs[i])
    return status


@routine
def finish(b: Code, stream: Ref[NativeStream], plan: Ref[Plan], has_succeeded: Int) -> None:
    is_remade = variable(b, False)
    with _each_slot(b, stream, plan) as (slot, held):
        with b.when(b.equal(has_succeeded, 0)):
            heap.recycle(b, held.next.data)
            held.next.data = None
            with b.when(b.differ(held.is_new, 0)):
                drop(b, held)
                held.room = 0
        with b.when(~b.is_null(held.next.data)):
            is_remade.value |= b.differ(slot.kept_if, NONE) & b.equal(held.is_new, 0)
            drop(b, held)
            tensors.assign(b, held.tensor, held.next)
            held.next.data = None
        held.is_new = 0
    was_started = stream.length > 0
    measure(b, stream, plan)
    with b.when(is_remade.value & was_started):
        stream.least_length = stream.length


@routine
def put(
    b: Code,
    stream: Ref[NativeStream],
    plan: Ref[Plan],
    source: Ref[Tensor],
    number: Int,
    length: Int,
) -> Int32:
    """Fills an empty slot with a copy. A buffer takes only the first `length` positions, which
    must be as many as any other has that shares its lengths.
    """
    b.return_if(~open_slots(b, stream, plan), Status.OUT_OF_MEMORY)
    slot, held = plan.slots[number], stream.held[number]
    with b.when(b.equal(slot.lengths, NONE)):
        b.return_if(~allocate(b, held, source, slot), Status.OUT_OF_MEMORY)
        libc.memcpy(b, held.tensor.data, source.data, _bytes(b, source, slot))
    with b.when(b.differ(slot.lengths, NONE)):
        kind, lengths = plan.slots[slot.lengths], stream.held[slot.lengths]
        shape = _shape(b, kind)
        with b.when(b.equal(kind.rank, 1)):
            items = source.sizes[b.max(slot.batch_axis, 0)]
            shape.sizes[0] = b.select(b.equal(slot.batch_axis, NONE), 1, items)
        b.return_if(~allocate(b, lengths, shape, kind), Status.OUT_OF_MEMORY)
        set_lengths(b, lengths.tensor, length)
        lengths.room = _room_for(length + 1)
        b.return_if(~fill_buffer(b, held, slot, source, length, lengths.room), Status.OUT_OF_MEMORY)
    stream.length = b.max(stream.length, length_of(b, stream, plan, number))
    return b.constant(Status.OK, STATUS)


@routine
def length_of(b: Code, stream: Ref[NativeStream], plan: Ref[Plan], number: Int) -> Int:
    """How many positions a slot holds, or 0 if it does not grow."""
    slot, tensor = plan.slots[number], stream.held[number].tensor
    b.return_if(b.equal(slot.growing_axis, NONE) | b.is_null(tensor.data), 0)
    b.return_if(b.equal(slot.lengths, NONE), tensor.sizes[slot.growing_axis])
    return longest(b, stream.held[slot.lengths].tensor)


@routine
def truncate(b: Code, stream: Ref[NativeStream], plan: Ref[Plan], length: Int) -> None:
    """All that grows must have the stream's length, and `length` be at most that."""
    with _each_slot(b, stream, plan) as (slot, held):
        axis, tensor, is_buffer = slot.growing_axis, held.tensor, b.differ(slot.lengths, NONE)
        with b.when(b.differ(slot.is_lengths, 0)):
            set_lengths(b, tensor, length)
        with b.when(is_buffer):
            tensors.zero_between(b, tensor, axis, length, stream.length, slot.element_bytes)
        with b.when(b.differ(axis, NONE) & ~is_buffer):
            whole = local(b, Tensor)
            tensors.assign(b, whole, tensor)
            tensor.sizes[axis] = length
            tensors.copy_first(b, tensor, whole, axis, length, slot.element_bytes)
    stream.length = length


@routine
def reset(b: Code, stream: Ref[NativeStream]) -> None:
    """Frees all that it holds. It is then at its start again."""
    with b.loop(0, stream.count) as i:
        drop(b, stream.held[i])
        heap.recycle(b, stream.held[i].next.data)
    libc.free(b, stream.held)
    libc.memset(b, stream, 0, ctypes.sizeof(NativeStream))


@routine
def prepare(b: Code, stream: Ref[NativeStream], plan: Ref[Plan], inputs: Ref[Tensor]) -> Flag:
    """Gives empty slots their zeros, and buffers room for the call. False if there is no memory."""
    b.return_if(~open_slots(b, stream, plan), False)
    with _each_slot(b, stream, plan) as (slot, held):
        with b.when(b.is_null(held.tensor.data)):
            shape = _shape(b, slot)
            with b.loop(0, tensors.rank_of(b, shape)) as axis:
                shape.sizes[axis] = size_in_call(b, slot.start[axis], inputs)
            b.return_if(~allocate(b, held, shape, slot), False)
            held.is_new = 1
        with b.when(b.differ(slot.is_lengths, 0)):
            needed = longest(b, held.tensor) + size_in_call(b, slot.added, inputs)
            needed = b.max(needed, size_in_call(b, slot.least, inputs))
            held.room = b.select(needed > held.room, _room_for(needed * 2), held.room)
        with b.when(b.differ(slot.lengths, NONE)):
            lengths = stream.held[slot.lengths]
            with b.when(b.differ(held.tensor.sizes[slot.growing_axis], lengths.room)):
                length = longest(b, lengths.tensor)
                with b.when(~fill_buffer(b, held, slot, held.tensor, length, lengths.room)):
                    lengths.room = length  # A smaller call may still fit.
                    b.return_now(False)
    return b.coerce(True)


@routine
def open_slots(b: Code, stream: Ref[NativeStream], plan: Ref[Plan]) -> Flag:
    with b.when(b.is_null(stream.held)):
        stream.held = libc.calloc(b, plan.slot_count, ctypes.sizeof(Held))
        b.return_if(b.is_null(stream.held), False)
        stream.count = plan.slot_count
    return b.coerce(True)


@routine
def size_in_call(b: Code, rule: Ref[SizeRule], inputs: Ref[Tensor]) -> Int:
    """A call that lacks the axis is left for the code to refuse."""
    b.return_if(b.equal(rule.input, NONE), rule.factor)
    tensor = inputs[rule.input]
    b.return_if(rule.axis >= b.min(tensors.rank_of(b, tensor), MAX_RANK), 0)
    return tensors.times(b, tensor.sizes[rule.axis], rule.factor)


@routine
def is_placeholder(b: Code, slot: Ref[Slot], outputs: Ref[Tensor]) -> Flag:
    """Code of version 2 does not say, and has placeholders only for steady state."""
    b.return_if(tensors.count_of(b, outputs[slot.output]) > 0, False)
    b.return_if(b.equal(slot.kept_if, NONE), b.differ(slot.is_steady, 0))
    return b.differ(b.load(Type(U8), outputs[slot.kept_if].data), 0)


@routine
def measure(b: Code, stream: Ref[NativeStream], plan: Ref[Plan]) -> None:
    length = variable(b, 0)
    with b.loop(0, stream.count) as number:
        length.value = b.max(length.value, length_of(b, stream, plan, number))
    stream.length = length.value


@routine
def longest(b: Code, lengths: Ref[Tensor]) -> Int:
    """Code of version 2 has one length for all items: the rows of a matrix without columns."""
    b.return_if(b.equal(lengths.rank, 2), lengths.sizes[0])
    most = variable(b, 0)
    with b.loop(0, lengths.sizes[0]) as item:
        most.value = b.max(most.value, Ref(b, ctypes.c_int64, lengths.data)[item])
    return b.coerce(most.value)


@routine
def set_lengths(b: Code, lengths: Ref[Tensor], length: Int) -> None:
    with b.when(b.equal(lengths.rank, 2)):
        lengths.sizes[0] = length
    with b.loop(0, tensors.count_of(b, lengths)) as item:
        Ref(b, ctypes.c_int64, lengths.data)[item] = length


@routine
def fill_buffer(
    b: Code, held: Ref[Held], slot: Ref[Slot], source: Ref[Tensor], length: Int, room: Int
) -> Flag:
    """Gives `held` a new buffer that starts as `source` does, which may be its old one."""
    larger, shape = libc.zeroed_local(b, Held), local(b, Tensor)
    tensors.assign(b, shape, source)
    shape.sizes[slot.growing_axis] = room
    b.return_if(~allocate(b, larger, shape, slot), False)
    tensors.copy_first(b, larger.tensor, source, slot.growing_axis, length, slot.element_bytes)
    drop(b, held)
    tensors.assign(b, held.tensor, larger.tensor)
    held.memory = larger.memory
    return b.coerce(True)


@routine
def allocate(b: Code, held: Ref[Held], like: Ref[Tensor], slot: Ref[Slot]) -> Flag:
    """Replaces what is held by zeros, if there is memory for them."""
    nbytes = _bytes(b, like, slot)
    b.return_if(nbytes >= heap.IMPOSSIBLE_BYTES, False)
    memory = libc.calloc(b, nbytes + ALIGNMENT, 1)
    b.return_if(b.is_null(memory), False)
    drop(b, held)
    tensors.assign(b, held.tensor, like)
    held.memory = memory
    held.tensor.data = b.offset(memory, -b.as_integer(memory) & (ALIGNMENT - 1))
    return b.coerce(True)


@routine
def drop(b: Code, held: Ref[Held]) -> None:
    with b.when(b.is_null(held.memory)):
        heap.recycle(b, held.tensor.data)
    libc.free(b, held.memory)
    held.memory = held.tensor.data = None


@contextmanager
def _each_slot(
    b: Code, stream: Ref[NativeStream], plan: Ref[Plan]
) -> Iterator[tuple[Ref[Slot], Ref[Held]]]:
    with b.loop(0, stream.count) as number:
        yield plan.slots[number], stream.held[number]


def _shape(b: Code, slot: Ref[Slot]) -> Ref[Tensor]:
    """A tensor for the slot, whose sizes are all 0."""
    shape = libc.zeroed_local(b, Tensor)
    shape.dtype, shape.rank = slot.dtype, slot.rank
    return shape


def _bytes(b: Code, tensor: Ref[Tensor], slot: Ref[Slot]) -> Value:
    return tensors.times(b, tensors.count_of(b, tensor), slot.element_bytes)


def _room_for(least: Value) -> Value:
    """It is odd, so that the heads of a cache do not fall into one set of the CPU's."""
    return least + (-least & (LEAST_ROOM - 1)) + 1
