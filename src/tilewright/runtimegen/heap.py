"""The allocator. Fresh memory costs a page fault for every page, so each model has a heap that
keeps a few released blocks for its next runs.

- Nothing here takes a lock, so a fork cannot leave one held. A kept block is in one slot, and
  belongs to whoever swaps it out.
- A block serves requests down to half its size. One that serves none for `SLOTS` runs is freed
  within as many more, so memory follows recent need.
- Outputs may outlive their model. The heap lasts until its last block comes back.
"""

import ctypes

from tilewright.runtime.abi import ALIGNMENT
from tilewright.runtime.memory import HUGE_PAGE
from tilewright.runtimegen import libc
from tilewright.runtimegen.language import (
    AtomicWord,
    Code,
    Int,
    Order,
    Pointer,
    Ref,
    routine,
    variable,
)
from tilewright.runtimegen.platforms import system
from tilewright.vector.ir import Value

SLOTS = 16
SMALLEST_KEPT = 16384
IMPOSSIBLE_BYTES = 1 << 47
CLASSES_PER_DOUBLING = 4
"""So that a slowly growing size seldom needs a new block."""


class Heap(ctypes.Structure):
    _fields_ = (
        ("slots", AtomicWord * SLOTS),  # A kept block's address << 2 | its size class, or 0.
        ("stamps", AtomicWord * SLOTS),  # The value of `runs` when each slot was filled.
        ("runs", AtomicWord),
        ("references", AtomicWord),  # The model, and each block in use.
        ("is_closed", AtomicWord),  # Whether the model is gone.
    )


class Block(ctypes.Structure):
    """What lies `ALIGNMENT` bytes before a block's data."""

    _fields_ = (
        ("next", ctypes.c_void_p),  # In its run's list.
        ("link", ctypes.POINTER(ctypes.c_void_p)),  # The pointer in that list that points here.
        ("heap", ctypes.POINTER(Heap)),  # Null for a block too small to be worth keeping.
        ("nbytes", ctypes.c_int64),  # With this header.
        ("spare_bytes", ctypes.c_int64),  # For `lockstep`: those of its data, or -1 while in use.
    )


def data_of(b: Code, block: Ref[Block]) -> Value:
    return b.offset(b.coerce(block), ALIGNMENT)


def block_of(b: Code, data: Value) -> Ref[Block]:
    return Ref(b, Block, b.offset(data, -ALIGNMENT))


def _size_class(b: Code, nbytes: Value) -> tuple[Value, Value]:
    """The class, which is from 1 to 255, and its size in bytes."""
    shift = libc.highest_one(b, nbytes - 1) - 2
    leading = (nbytes - 1) >> shift  # From 4 to 7.
    return shift * CLASSES_PER_DOUBLING + leading, (leading + 1) << shift


def _class_in(word: Value) -> Value:
    return word & 255


def _block_in(b: Code, word: Value) -> Ref[Block]:
    return Ref(b, Block, b.as_address(word >> 2 & -ALIGNMENT))


@routine
def open_heap(b: Code) -> Ref[Heap]:
    """A heap with one reference, which `close_heap` gives up. Null if there is no memory."""
    heap = libc.new(b, Heap)
    with b.when(~b.is_null(heap)):
        heap.references.store(1)
    return heap


@routine
def close_heap(b: Code, heap: Ref[Heap]) -> None:
    heap.is_closed.store(1)
    empty_heap(b, heap)
    drop_reference(b, heap)


@routine
def new_block(b: Code, heap: Ref[Heap], data_bytes: Int) -> Ref[Block]:
    """Null if there is no memory."""
    b.return_if(~b.is_below(data_bytes, IMPOSSIBLE_BYTES), None)
    needed = data_bytes + ALIGNMENT
    with b.when(needed < SMALLEST_KEPT):
        b.return_now(fresh_block(b, None, needed))
    size_class, class_bytes = _size_class(b, needed)
    block = variable(b, kept_block(b, heap, size_class))
    with b.when(b.is_null(block.value)):
        block.value = fresh_block(b, heap, class_bytes)
        b.return_if(b.is_null(block.value), None)
    heap.references.add(1)
    return Ref(b, Block, block.value)


@routine
def recycle(b: Code, data: Pointer) -> None:
    """Takes back a block that is in no run's list, or null. Any thread may, at any time.

    When the slots are full the smallest block goes, as it is the cheapest to replace.
    """
    b.return_if(b.is_null(data))
    block = block_of(b, data)
    heap = block.heap
    with b.when(b.is_null(heap)):
        give_back(b, block)
        b.return_now()
    size_class, _ = _size_class(b, block.nbytes)
    unwanted = variable(b, b.as_integer(block) << 2 | size_class)
    slot = smallest_slot(b, heap, 0)
    is_larger = size_class > _class_in(heap.slots[slot].load())
    with b.when(is_larger & b.equal(heap.is_closed.load(), 0)):
        heap.stamps[slot].store(heap.runs.load())
        unwanted.value = heap.slots[slot].swap(unwanted.value, Order.ACQUIRE_RELEASE)
    give_back(b, _block_in(b, unwanted.value))
    drop_reference(b, heap)


@routine
def age_heap(b: Code, heap: Ref[Heap]) -> None:
    """Counts a run, and empties one slot, in rotation, if it has lain unused."""
    runs = heap.runs.add(1)
    slot = runs & (SLOTS - 1)
    with b.when(runs - heap.stamps[slot].load() >= SLOTS):
        empty_slot(b, heap, slot)


@routine
def kept_block(b: Code, heap: Ref[Heap], size_class: Int) -> Ref[Block]:
    """One of that class or up to twice its size, or null."""
    with b.repeat():
        slot = heap.slots[smallest_slot(b, heap, size_class)]
        word = slot.load()
        b.break_if(~b.is_below(_class_in(word) - size_class, CLASSES_PER_DOUBLING + 1))
        b.return_if(slot.compare_swap(word, 0, Order.ACQUIRE), _block_in(b, word))
    return Ref(b, Block, None)


@routine
def smallest_slot(b: Code, heap: Ref[Heap], least: Int) -> Int:
    """The slot with the smallest class that is at least `least`, or else any. Empty is class 0."""
    best, best_class = variable(b, 0), variable(b, 256)
    with b.loop(0, SLOTS) as slot:
        size_class = _class_in(heap.slots[slot].load())
        with b.when((size_class >= least) & (size_class < best_class.value)):
            best.value, best_class.value = slot, size_class
    return b.coerce(best.value)


@routine
def fresh_block(b: Code, heap: Ref[Heap], nbytes: Int) -> Ref[Block]:
    """Memory from the system, or null. From a huge page up, every class is whole pages."""
    (memory,) = b.branch(
        nbytes >= HUGE_PAGE,
        lambda: [system(b).map_pages(nbytes)],
        lambda: [system(b).allocate(nbytes, ALIGNMENT)],
    )
    block = Ref(b, Block, memory)
    with b.when(~b.is_null(block)):
        block.heap, block.nbytes = heap, nbytes
    return block


@routine
def give_back(b: Code, block: Ref[Block]) -> None:
    """Returns a block to the system. It may be null."""
    b.return_if(b.is_null(block))
    with b.when(block.nbytes >= HUGE_PAGE):
        system(b).unmap_pages(b.coerce(block), block.nbytes)
        b.return_now()
    system(b).free(b.coerce(block))


@routine
def empty_slot(b: Code, heap: Ref[Heap], slot: Int) -> None:
    give_back(b, _block_in(b, heap.slots[slot].swap(0, Order.ACQUIRE)))


@routine
def empty_heap(b: Code, heap: Ref[Heap]) -> None:
    with b.loop(0, SLOTS) as slot:
        empty_slot(b, heap, slot)


@routine
def drop_reference(b: Code, heap: Ref[Heap]) -> None:
    with b.when(b.equal(heap.references.add(-1, Order.ACQUIRE_RELEASE), 1)):
        empty_heap(b, heap)  # Of any block that came back while the heap was closing.
        libc.free(b, heap)
