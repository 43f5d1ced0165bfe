"""The memory of what a stream holds in one slot: how it is made, shared, read and freed."""

import ctypes

from tilewright.runtime.abi import ALIGNMENT, Status, Tensor
from tilewright.runtime.native.streams import NONE, Held, NativeStream, Plan, Slot
from tilewright.runtimegen import caches, heap, libc, tensors
from tilewright.runtimegen.caches import Cache, pages_for
from tilewright.runtimegen.language import (
    Atomic,
    Code,
    Flag,
    Int,
    Int32,
    Order,
    Pointer,
    Ref,
    local,
    routine,
    variable,
)
from tilewright.vector.ir import STATUS, Value

LEAST_ROOM = 256
_WORD = ctypes.sizeof(ctypes.c_void_p)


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
    b.return_if(~open_slot(b, stream, plan, source, number, length), Status.OUT_OF_MEMORY)
    slot, held = plan.slots[number], stream.held[number]
    with b.when(b.equal(slot.lengths, NONE)):
        b.return_if(~allocate(b, held, source, slot), Status.OUT_OF_MEMORY)
        libc.memcpy(b, held.tensor.data, source.data, _bytes(b, source, slot))
    with b.when(b.differ(slot.lengths, NONE)):
        room, paged = stream.held[slot.lengths].room, is_paged(b, stream, slot)
        b.return_if(~fill_buffer(b, held, slot, source, length, room, paged), Status.OUT_OF_MEMORY)
    stream.length = b.max(stream.length, length_of(b, stream, plan, number))
    return b.constant(Status.OK, STATUS)


@routine
def share(
    b: Code,
    stream: Ref[NativeStream],
    plan: Ref[Plan],
    other: Ref[NativeStream],
    number: Int,
    items: Ref[ctypes.c_int64],
    count: Int,
) -> Int32:
    """As `put`, from the same slot of `other`, whose memory it shares if it can.

    Of a buffer in pages it takes only so many `items` of the batch, unless that is null.
    """
    slot, source = plan.slots[number], other.held[number]
    length = length_of(b, other, plan, number)
    with b.when(is_paged(b, other, slot)):
        shape = local(b, Tensor)
        tensors.assign(b, shape, source.tensor)
        with b.when(~b.is_null(items)):
            shape.sizes[slot.batch_axis] = count
        b.return_if(~open_slot(b, stream, plan, shape, number, length), Status.OUT_OF_MEMORY)
        shape.sizes[slot.growing_axis] = stream.held[slot.lengths].room
        has_table = list_pages(b, stream.held[number], slot, shape, source.tensor, length, items)
        b.return_if(~has_table, Status.OUT_OF_MEMORY)
        stream.length = b.max(stream.length, length)
        b.return_now(Status.OK)
    # A call replaces any other state and leaves its memory alone, but `truncate` does not.
    with b.when(b.differ(slot.growing_axis, NONE)):
        b.return_now(put(b, stream, plan, source.tensor, number, length))
    with b.when(b.is_null(source.sharers)):
        source.sharers = libc.calloc(b, 1, _WORD)
    b.return_if(b.is_null(source.sharers) | ~open_slots(b, stream, plan), Status.OUT_OF_MEMORY)
    Atomic(b, source.sharers).add(1)
    libc.memcpy(b, stream.held[number], source, ctypes.sizeof(Held))
    return b.constant(Status.OK, STATUS)


@routine
def read_pages(
    b: Code, stream: Ref[NativeStream], plan: Ref[Plan], number: Int, to: Pointer
) -> None:
    """Copies all that a buffer in pages holds, with no room to spare."""
    slot, tensor = plan.slots[number], stream.held[number].tensor
    cache, length = _in_pages(b, tensor, slot), length_of(b, stream, plan, number)
    with b.loop(0, _lanes(b, tensor, slot)) as lane:
        caches.read(b, cache, lane, length, b.offset(to, lane * length * cache.width))


@routine
def drop_pages(b: Code, held: Ref[Held], slot: Ref[Slot], length: Int) -> None:
    """Those that lie wholly beyond `length`."""
    pitch = pages_for(held.tensor.sizes[slot.growing_axis])
    with b.loop(0, held.pages, pitch) as first, b.loop(pages_for(length), pitch) as page:
        caches.release(b, b.offset(held.tensor.data, (first + page) * _WORD))


@routine
def length_of(b: Code, stream: Ref[NativeStream], plan: Ref[Plan], number: Int) -> Int:
    """How many positions a slot holds, or 0 if it does not grow."""
    slot, tensor = plan.slots[number], stream.held[number].tensor
    b.return_if(b.equal(slot.growing_axis, NONE) | b.is_null(tensor.data), 0)
    b.return_if(b.equal(slot.lengths, NONE), tensor.sizes[slot.growing_axis])
    return longest(b, stream.held[slot.lengths].tensor)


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
def open_slots(b: Code, stream: Ref[NativeStream], plan: Ref[Plan]) -> Flag:
    with b.when(b.is_null(stream.held)):
        stream.held = libc.calloc(b, plan.slot_count, ctypes.sizeof(Held))
        b.return_if(b.is_null(stream.held), False)
        stream.count = plan.slot_count
    return b.coerce(True)


@routine
def open_slot(
    b: Code, stream: Ref[NativeStream], plan: Ref[Plan], like: Ref[Tensor], number: Int, length: Int
) -> Flag:
    """If it is a buffer, gives it its lengths."""
    b.return_if(~open_slots(b, stream, plan), False)
    slot = plan.slots[number]
    b.return_if(b.equal(slot.lengths, NONE), True)
    kind, lengths = plan.slots[slot.lengths], stream.held[slot.lengths]
    shape = empty_shape(b, kind)
    with b.when(b.equal(kind.rank, 1)):
        items = like.sizes[b.max(slot.batch_axis, 0)]
        shape.sizes[0] = b.select(b.equal(slot.batch_axis, NONE), 1, items)
    b.return_if(~allocate(b, lengths, shape, kind), False)
    set_lengths(b, lengths.tensor, length)
    lengths.room = room_for(length + 1)
    return b.coerce(True)


@routine
def resize(b: Code, held: Ref[Held], slot: Ref[Slot], length: Int, room: Int, paged: Flag) -> Flag:
    """Gives a buffer another room."""
    with b.when(~paged):
        b.return_now(fill_buffer(b, held, slot, held.tensor, length, room, False))
    return list_pages(
        b, held, slot, _with_room(b, held.tensor, slot, room), held.tensor, length, None
    )


@routine
def fill_buffer(
    b: Code,
    held: Ref[Held],
    slot: Ref[Slot],
    source: Ref[Tensor],
    length: Int,
    room: Int,
    paged: Flag,
) -> Flag:
    """Gives `held` a new buffer that starts as `source` does, which may be its old one."""
    new, shape, axis = (
        libc.zeroed_local(b, Held),
        _with_room(b, source, slot, room),
        slot.growing_axis,
    )
    with b.when(~paged):
        b.return_if(~allocate(b, new, shape, slot), False)
        tensors.copy_first(b, new.tensor, source, axis, length, slot.element_bytes)
    with b.when(paged):
        b.return_if(~allocate_table(b, new, shape, slot), False)
        cache = _in_pages(b, new.tensor, slot)
        with b.loop(0, _lanes(b, shape, slot)) as lane:
            start = b.offset(source.data, lane * source.sizes[axis] * cache.width)
            with b.when(~caches.write(b, cache, lane, 0, length, start)):
                drop(b, new)
                b.return_now(False)
    _replace(b, held, new)
    return b.coerce(True)


@routine
def list_pages(
    b: Code,
    held: Ref[Held],
    slot: Ref[Slot],
    shape: Ref[Tensor],
    source: Ref[Tensor],
    length: Int,
    items: Ref[ctypes.c_int64],
) -> Flag:
    """Gives `held` a new table, of the pages that hold the first `length` positions of `source`."""
    new = libc.zeroed_local(b, Held)
    b.return_if(~allocate_table(b, new, shape, slot), False)
    table, old_table = (Ref(b, ctypes.c_void_p, x.data) for x in (new.tensor, source))
    pitch, old_pitch = (pages_for(x.sizes[slot.growing_axis]) for x in (shape, source))
    with b.loop(0, _lanes(b, shape, slot)) as lane:
        old = variable(b, lane)
        with b.when(~b.is_null(items)):
            inner = tensors.volume(b, shape, slot.batch_axis + 1, slot.growing_axis)
            count, old_count = (x.sizes[slot.batch_axis] for x in (shape, source))
            item = lane / inner / count * old_count + items[b.remainder(lane / inner, count)]
            old.value = item * inner + b.remainder(lane, inner)
        with b.loop(0, pages_for(length)) as number:
            table[lane * pitch + number] = page = old_table[old.value * old_pitch + number]
            caches.retain(b, page)
    _replace(b, held, new)
    return b.coerce(True)


@routine
def allocate_table(b: Code, held: Ref[Held], like: Ref[Tensor], slot: Ref[Slot]) -> Flag:
    """It has no pages yet."""
    pages = tensors.times(b, _lanes(b, like, slot), pages_for(like.sizes[slot.growing_axis]))
    b.return_if(~hold_zeros(b, held, like, tensors.times(b, pages, _WORD)), False)
    held.pages = pages
    return b.coerce(True)


def allocate(b: Code, held: Ref[Held], like: Ref[Tensor], slot: Ref[Slot]) -> Value:
    return hold_zeros(b, held, like, _bytes(b, like, slot))


@routine
def hold_zeros(b: Code, held: Ref[Held], like: Ref[Tensor], nbytes: Int) -> Flag:
    """Replaces what is held, if there is memory."""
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
    with b.when(~b.is_null(held.sharers)):
        others = Atomic(b, held.sharers).add(-1, Order.ACQUIRE_RELEASE)
        with b.when(others > 0):
            held.sharers = held.memory = held.tensor.data = None
        libc.free(b, held.sharers)
    with b.loop(0, held.pages) as number:
        caches.release(b, b.offset(held.tensor.data, number * _WORD))
    with b.when(b.is_null(held.memory)):
        heap.recycle(b, held.tensor.data)
    libc.free(b, held.memory)
    held.sharers = held.memory = held.tensor.data = None
    held.pages = 0


def is_paged(b: Code, stream: Ref[NativeStream], slot: Ref[Slot]) -> Value:
    return b.differ(stream.is_paged & slot.may_be_paged, 0)


def empty_shape(b: Code, slot: Ref[Slot]) -> Ref[Tensor]:
    """A tensor for the slot, whose sizes are all 0."""
    shape = libc.zeroed_local(b, Tensor)
    shape.dtype, shape.rank = slot.dtype, slot.rank
    return shape


def room_for(least: Value) -> Value:
    """It is odd, so that the heads of a cache do not fall into one set of the CPU's."""
    return least + (-least & (LEAST_ROOM - 1)) + 1


def _replace(b: Code, held: Ref[Held], new: Ref[Held]) -> None:
    drop(b, held)
    tensors.assign(b, held.tensor, new.tensor)
    held.memory, held.pages = new.memory, new.pages


def _with_room(b: Code, tensor: Ref[Tensor], slot: Ref[Slot], room: Value) -> Ref[Tensor]:
    shape = local(b, Tensor)
    tensors.assign(b, shape, tensor)
    shape.sizes[slot.growing_axis] = room
    return shape


def _in_pages(b: Code, tensor: Ref[Tensor], slot: Ref[Slot]) -> Ref[Cache]:
    cache, axis = libc.zeroed_local(b, Cache), slot.growing_axis
    cache.data, cache.is_paged, cache.room = tensor.data, 1, tensor.sizes[axis]
    row = tensors.volume(b, tensor, axis + 1, tensors.rank_of(b, tensor))
    cache.width = row * slot.element_bytes
    return cache


def _lanes(b: Code, tensor: Ref[Tensor], slot: Ref[Slot]) -> Value:
    return tensors.volume(b, tensor, 0, slot.growing_axis)


def _bytes(b: Code, tensor: Ref[Tensor], slot: Ref[Slot]) -> Value:
    return tensors.times(b, tensors.count_of(b, tensor), slot.element_bytes)
