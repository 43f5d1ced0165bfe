"""`copy` and `append` of `abi.Context`. Each is a task, so it can be put off like a launch."""

import ctypes

from tilewright.runtime.abi import Appending, Arguments, Status
from tilewright.runtimegen import caches, libc
from tilewright.runtimegen.caches import Cache
from tilewright.runtimegen.context import Run
from tilewright.runtimegen.language import Code, Int, Int32, Pointer, Ref, Routine, local, routine
from tilewright.vector.ir import STATUS, Value

BEFORE_ANY_LAUNCH = -1
"""A move's number."""


class Copy(Arguments):
    _fields_ = (
        ("to", ctypes.c_void_p),
        ("source", ctypes.c_void_p),
        ("rows", ctypes.c_int64),
        ("nbytes", ctypes.c_int64),
        ("pitch", ctypes.c_int64),
    )


class Append(Arguments):
    _fields_ = (
        ("sizes", Appending),
        ("cache", Cache),
        ("new", ctypes.c_void_p),
        ("starts", ctypes.POINTER(ctypes.c_int64)),
        ("whole", ctypes.c_void_p),
    )


@routine
def copy(
    b: Code, run: Ref[Run], to: Pointer, source: Pointer, rows: Int, nbytes: Int, pitch: Int
) -> Int32:
    move = local(b, Copy)
    move.to, move.source, move.rows, move.nbytes, move.pitch = to, source, rows, nbytes, pitch
    return _start(b, run, copy_rows, b.coerce(move), ctypes.sizeof(Copy))


@routine
def append(
    b: Code,
    run: Ref[Run],
    sizes: Ref[Appending],
    buffer: Pointer,
    new: Pointer,
    starts: Pointer,
    whole: Pointer,
) -> Int32:
    move = local(b, Append)
    libc.memcpy(b, move.sizes, sizes, ctypes.sizeof(Appending))
    move.new, move.starts, move.whole, cache = new, starts, whole, move.cache
    cache.data, cache.is_paged, cache.saved = buffer, sizes.is_paged, run.saved
    cache.room, cache.width, cache.held = sizes.room, sizes.width, sizes.held
    return _start(b, run, append_rows, b.coerce(move), ctypes.sizeof(Append))


def _start(b: Code, run: Ref[Run], task: Routine[Value], move: Value, nbytes: int) -> Value:
    def later() -> list[Value]:
        header = Ref(b, Arguments, move)
        header.number, header.nbytes_in_all, header.joint = BEFORE_ANY_LAUNCH, nbytes, 0
        return [b.call_address(run.parallel_for, STATUS, run, task, move, 1, 1)]

    return b.branch(b.differ(run.puts_off, 0), later, lambda: [task(b, move, 0, 0, run)])[0]


@routine
def copy_rows(b: Code, move: Ref[Copy], index: Int, thread: Int, run: Ref[Run]) -> Int32:
    with b.loop(0, move.rows) as row:
        to, source = b.offset(move.to, row * move.pitch), b.offset(move.source, row * move.nbytes)
        libc.memcpy(b, to, source, move.nbytes)
    return b.constant(Status.OK, STATUS)


@routine
def append_rows(b: Code, move: Ref[Append], index: Int, thread: Int, run: Ref[Run]) -> Int32:
    sizes, cache = move.sizes, move.cache
    count, held, length, width = sizes.count, sizes.held, sizes.length, sizes.width
    with b.loop(0, sizes.items) as item:
        (start,) = b.branch(b.is_null(move.starts), lambda: [held], lambda: [move.starts[item]])
        b.return_if((start < 0) | (start > b.min(held, length - count)), Status.BAD_INPUT)
        with b.loop(item * sizes.lanes, (item + 1) * sizes.lanes) as lane:
            new, end = b.offset(move.new, lane * count * width), start + count
            has_memory = caches.write(b, cache, lane, start, end, new)
            has_memory &= caches.write(b, cache, lane, b.max(end, held), length, None)
            b.return_if(~has_memory, Status.OUT_OF_MEMORY)
            with b.when(~b.is_null(move.whole)):
                caches.read(b, cache, lane, length, b.offset(move.whole, lane * sizes.room * width))
    return b.constant(Status.OK, STATUS)
