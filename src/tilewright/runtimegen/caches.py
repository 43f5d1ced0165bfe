"""The positions of a cache, in one piece or in pages, and how a write to them is taken back.

A *lane* is one index of the axes before the one that grows, such as one head of one item. A page
has `PAGE` positions of one lane, and a count of the tables that list it. Streams share pages until
one of them writes: it then gets a copy of its own (copy on write).
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.runtime.abi import ALIGNMENT, PAGE
from tilewright.runtimegen import libc
from tilewright.runtimegen.language import (
    Atomic,
    Code,
    Flag,
    Int,
    Order,
    Pointer,
    Ref,
    routine,
    variable,
)
from tilewright.runtimegen.platforms import system
from tilewright.vector.ir import Value


class Cache(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),  # The elements, or else the table of pages.
        ("is_paged", ctypes.c_int64),
        ("room", ctypes.c_int64),
        ("width", ctypes.c_int64),  # The bytes of a position in a lane.
        ("held", ctypes.c_int64),  # The positions whose contents matter.
        ("saved", ctypes.POINTER(ctypes.c_void_p)),  # The list for what is overwritten, or null.
    )


class Saved(ctypes.Structure):
    """What was at `address` follows it."""

    _fields_ = (
        ("earlier", ctypes.c_void_p),
        ("address", ctypes.c_void_p),
        ("nbytes", ctypes.c_int64),
    )


def pages_for(positions: Value) -> Value:
    return (positions + (PAGE - 1)) / PAGE


def retain(b: Code, page: Value) -> None:
    _references(b, page).add(1)


@routine
def release(b: Code, entry: Ref[ctypes.c_void_p]) -> None:
    """Empties an entry of a table."""
    page = entry.value
    b.return_if(b.is_null(page))
    entry.value = None
    with b.when(b.equal(_references(b, page).add(-1, Order.ACQUIRE_RELEASE), 1)):
        system(b).free(b.offset(page, -ALIGNMENT))


@routine
def write(b: Code, cache: Ref[Cache], lane: Int, first: Int, end: Int, source: Pointer) -> Flag:
    """Fills these positions, with zeros if `source` is null. False if there is no memory."""
    with _pieces(b, cache, first, end) as (position, count):
        with b.when(b.differ(cache.is_paged, 0)):
            b.return_if(~own_page(b, cache, lane, position), False)
        to, width = _address(b, cache, lane, position), cache.width
        with b.when((position < cache.held) & ~b.is_null(cache.saved)):
            lost = b.min(count, cache.held - position)
            b.return_if(~save(b, cache.saved, to, lost * width), False)
        with b.when(b.is_null(source)):
            libc.memset(b, to, 0, count * width)
        with b.when(~b.is_null(source)):
            libc.memcpy(b, to, b.offset(source, (position - first) * width), count * width)
    return b.coerce(True)


@routine
def read(b: Code, cache: Ref[Cache], lane: Int, length: Int, to: Pointer) -> None:
    """Copies the first positions of a lane."""
    with _pieces(b, cache, b.constant(0), length) as (position, count):
        source = _address(b, cache, lane, position)
        libc.memcpy(b, b.offset(to, position * cache.width), source, count * cache.width)


@routine
def own_page(b: Code, cache: Ref[Cache], lane: Int, position: Int) -> Flag:
    """Makes sure that the position has a page, and that no one else lists it."""
    entry = Ref(b, ctypes.c_void_p, _entry(b, cache, lane, position))
    with b.when(~b.is_null(entry.value)):
        b.return_if(b.equal(_references(b, entry.value).load(Order.ACQUIRE), 1), True)
    memory = system(b).allocate(cache.width * PAGE + ALIGNMENT, ALIGNMENT)
    b.return_if(b.is_null(memory), False)
    page = b.offset(memory, ALIGNMENT)
    _references(b, page).store(1)
    with b.when(~b.is_null(entry.value)):
        kept = b.min(b.max(cache.held - (position & -PAGE), 0), PAGE)
        libc.memcpy(b, page, entry.value, kept * cache.width)
    release(b, entry)
    entry.value = page
    return b.coerce(True)


@routine
def save(b: Code, latest: Ref[ctypes.c_void_p], address: Pointer, nbytes: Int) -> Flag:
    saved = Ref(b, Saved, libc.calloc(b, nbytes + ctypes.sizeof(Saved), 1))
    b.return_if(b.is_null(saved), False)
    saved.earlier, saved.address, saved.nbytes = latest.value, address, nbytes
    libc.memcpy(b, saved[1], address, nbytes)
    latest.value = saved
    return b.coerce(True)


@routine
def clear_saved(b: Code, latest: Ref[ctypes.c_void_p], restores: Flag) -> None:
    with b.repeat_while(lambda: ~b.is_null(latest.value)):
        saved = Ref(b, Saved, latest.value)
        with b.when(restores):
            libc.memcpy(b, saved.address, saved[1], saved.nbytes)
        latest.value = saved.earlier
        libc.free(b, saved)


@contextmanager
def _pieces(b: Code, cache: Ref[Cache], first: Value, end: Value) -> Iterator[tuple[Value, Value]]:
    """The start and the length of each run of positions that lie side by side."""
    position = variable(b, first)
    with b.repeat_while(lambda: position.value < end):
        start = position.value
        stop = b.select(b.equal(cache.is_paged, 0), end, b.min(end, (start & -PAGE) + PAGE))
        yield start, stop - start
        position.value = stop


def _entry(b: Code, cache: Ref[Cache], lane: Value, position: Value) -> Value:
    number = lane * pages_for(cache.room) + position / PAGE
    return b.offset(cache.data, number * ctypes.sizeof(ctypes.c_void_p))


def _address(b: Code, cache: Ref[Cache], lane: Value, position: Value) -> Value:
    def in_page() -> list[Value]:
        page = Ref(b, ctypes.c_void_p, _entry(b, cache, lane, position)).value
        return [b.offset(page, (position & (PAGE - 1)) * cache.width)]

    def in_one_piece() -> list[Value]:
        return [b.offset(cache.data, (lane * cache.room + position) * cache.width)]

    return b.branch(b.differ(cache.is_paged, 0), in_page, in_one_piece)[0]


def _references(b: Code, page: Value) -> Atomic:
    return Atomic(b, b.offset(page, -ALIGNMENT))
