"""A stream, for Python and for C: the state that one run of a model hands to the next.

A call has two halves. `step` feeds the state to the code, and sets aside what the code gives back.
`finish` then makes that the state, or drops it. So a call can still fail after its run, as by an
interrupt, and leave the stream as it was.

A buffer's spare room starts as zeros, and `truncate` restores them, as older code counts on that.
The system gives those zeros no memory until they are written.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.ir.dtypes import U8
from tilewright.runtime.abi import MAX_RANK, Status, Tensor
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
from tilewright.runtimegen import caches, heap, libc, lockstep, tensors
from tilewright.runtimegen.context import Run
from tilewright.runtimegen.held import (
    allocate,
    drop,
    drop_pages,
    empty_shape,
    is_paged,
    length_of,
    longest,
    open_slots,
    put,
    read_pages,
    resize,
    room_for,
    set_lengths,
    share,
)
from tilewright.runtimegen.language import (
    Code,
    Flag,
    Int,
    Int32,
    Ref,
    field_address,
    local,
    routine,
    variable,
)
from tilewright.runtimegen.lockstep import Member, Party
from tilewright.runtimegen.run import call_entry, close_run, open_run, run_model, running
from tilewright.vector.ir import STATUS, Type


def list_functions(functions: Ref[StreamFunctions]) -> None:
    functions.finish, functions.finish_all = finish, finish_all
    functions.put, functions.share, functions.read_pages = put, share, read_pages
    functions.length_of, functions.truncate, functions.reset = length_of, truncate, reset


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
    fed = local(b, Tensor, model.input_count)
    b.return_if(~feed(b, run, model.plan, stream, inputs, fed), Status.OUT_OF_MEMORY)
    status = run_model(b, run, model, fed, outputs)
    with b.when(b.equal(status, Status.OK)):
        set_aside(b, model, stream, outputs)
    return status


@routine
def step_all(
    b: Code,
    run: Ref[Run],
    model: Ref[LoadedModel],
    streams: Ref[ctypes.c_void_p],
    count: Int,
    inputs: Ref[Tensor],
    outputs: Ref[Tensor],
    culprit: Ref[ctypes.c_int64],
) -> Int32:
    """`step` for each stream, whose tensors follow those of the one before. If one fails, it is the
    `culprit`, and none has outputs.

    Streams that fail in step are tried in turn. That shows which is wrong, and takes less memory.
    """
    plan, culprit.value = model.plan, 0
    with b.when((count > 1) & b.differ(plan.shares_steps, 0)):
        status = step_together(b, run, model, streams, count, inputs, outputs)
        b.return_if(b.equal(status, Status.OK) | b.equal(status, Status.CANCELLED), status)
        run.stop.store(0)
    with b.loop(0, count) as i:
        own = inputs[i * plan.input_count], outputs[i * model.output_count]
        status = step(b, run, model, streams[i], *own)
        with b.when(b.differ(status, Status.OK)):
            with b.loop(0, i * model.output_count) as earlier:
                heap.recycle(b, outputs[earlier].data)
            culprit.value = i
            b.return_now(status)
    return b.constant(Status.OK, STATUS)


@routine
def step_together(
    b: Code,
    run: Ref[Run],
    model: Ref[LoadedModel],
    streams: Ref[ctypes.c_void_p],
    count: Int,
    inputs: Ref[Tensor],
    outputs: Ref[Tensor],
) -> Int32:
    members = Ref(b, Member, libc.calloc(b, count, ctypes.sizeof(Member)))
    b.return_if(b.is_null(members), Status.OUT_OF_MEMORY)
    plan, party, fed = model.plan, libc.zeroed_local(b, Party), local(b, Tensor, model.input_count)
    status, party.run = variable(b, b.constant(Status.OK, STATUS)), run
    open_run(b, run, model)
    with running(b, run):
        with b.loop(0, count) as i, b.when(b.equal(status.value, Status.OK)):
            lockstep.join(b, members[i], party, model)
            status.value = Status.OUT_OF_MEMORY
            with b.when(feed(b, members[i], plan, streams[i], inputs[i * plan.input_count], fed)):
                status.value = call_entry(b, members[i], fed, outputs[i * model.output_count])
        with b.when(b.equal(status.value, Status.OK)):
            status.value = lockstep.run_together(b, run, members, count)
    has_succeeded = b.equal(status.value, Status.OK)
    with b.loop(0, count) as i:
        close_run(b, members[i], outputs[i * model.output_count], has_succeeded)
        with b.when(has_succeeded):
            set_aside(b, model, streams[i], outputs[i * model.output_count])
    close_run(b, run, None, False)
    heap.age_heap(b, model.heap)
    libc.free(b, members)
    return b.coerce(status.value)


@routine
def feed(
    b: Code,
    run: Ref[Run],
    plan: Ref[Plan],
    stream: Ref[NativeStream],
    inputs: Ref[Tensor],
    fed: Ref[Tensor],
) -> Flag:
    """Lists the inputs of the code. False if there is no memory."""
    b.return_if(~prepare(b, stream, plan, inputs), False)
    places = Ref(b, ctypes.c_int64, plan.slots[plan.slot_count])
    with b.loop(0, plan.input_count) as i:
        tensors.assign(b, fed[places[i]], inputs[i])
    with _each_slot(b, stream, plan) as (slot, held):
        tensors.assign(b, fed[slot.input], held.tensor)
    run.is_paged, run.saved = stream.is_paged, field_address(stream, "saved")
    return b.coerce(True)


@routine
def set_aside(
    b: Code, model: Ref[LoadedModel], stream: Ref[NativeStream], outputs: Ref[Tensor]
) -> None:
    plan = model.plan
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


@routine
def finish(b: Code, stream: Ref[NativeStream], plan: Ref[Plan], has_succeeded: Int) -> None:
    is_remade = variable(b, False)
    caches.clear_saved(b, field_address(stream, "saved"), b.equal(has_succeeded, 0))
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
def finish_all(
    b: Code, streams: Ref[ctypes.c_void_p], plan: Ref[Plan], count: Int, has_succeeded: Int
) -> None:
    with b.loop(0, count) as i:
        finish(b, streams[i], plan, has_succeeded)


@routine
def truncate(b: Code, stream: Ref[NativeStream], plan: Ref[Plan], length: Int) -> None:
    """All that grows must have the stream's length, and `length` be at most that."""
    with _each_slot(b, stream, plan) as (slot, held):
        axis, tensor, is_buffer = slot.growing_axis, held.tensor, b.differ(slot.lengths, NONE)
        with b.when(b.differ(slot.is_lengths, 0)):
            set_lengths(b, tensor, length)
        with b.when(is_paged(b, stream, slot)):
            drop_pages(b, held, slot, length)
        with b.when(is_buffer & ~is_paged(b, stream, slot)):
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
    caches.clear_saved(b, field_address(stream, "saved"), False)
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
            shape = empty_shape(b, slot)
            with b.loop(0, tensors.rank_of(b, shape)) as axis:
                shape.sizes[axis] = size_in_call(b, slot.start[axis], inputs)
            b.return_if(~allocate(b, held, shape, slot), False)
            held.is_new = 1
        with b.when(b.differ(slot.is_lengths, 0)):
            needed = longest(b, held.tensor) + size_in_call(b, slot.added, inputs)
            needed = b.max(needed, size_in_call(b, slot.least, inputs))
            held.room = b.select(needed > held.room, room_for(needed * 2), held.room)
        with b.when(b.differ(slot.lengths, NONE)):
            lengths = stream.held[slot.lengths]
            with b.when(b.differ(held.tensor.sizes[slot.growing_axis], lengths.room)):
                length, paged = longest(b, lengths.tensor), is_paged(b, stream, slot)
                with b.when(~resize(b, held, slot, length, lengths.room, paged)):
                    lengths.room = length  # A smaller call may still fit.
                    b.return_now(False)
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


@contextmanager
def _each_slot(
    b: Code, stream: Ref[NativeStream], plan: Ref[Plan]
) -> Iterator[tuple[Ref[Slot], Ref[Held]]]:
    with b.loop(0, stream.count) as number:
        yield plan.slots[number], stream.held[number]
