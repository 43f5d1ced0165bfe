"""`copy` and `append` of `abi.Context`. They are tasks, so that threads can share them, and a
lockstep can put them off like launches.
"""

import ctypes
from typing import ClassVar

from tilewright.runtime.abi import Appending, Arguments, Fields, Status
from tilewright.runtimegen import caches, libc
from tilewright.runtimegen.caches import Cache
from tilewright.runtimegen.context import Run
from tilewright.runtimegen.language import (
    Code,
    Int,
    Int32,
    Pointer,
    Ref,
    Routine,
    local,
    routine,
    variable,
)
from tilewright.vector.ir import STATUS, Value

BEFORE_ANY_LAUNCH = -1
"""A move's number."""

BYTES_PER_THREAD = 64 << 10
"""Fewer take less time than a barrier."""


class Move(Arguments):
    _fields_: ClassVar[Fields] = (("tasks", ctypes.c_int64),)


class Copy(Move):
    _fields_ = (
        ("to", ctypes.c_void_p),
        ("source", ctypes.c_void_p),
        ("rows", ctypes.c_int64),
        ("nbytes", ctypes.c_int64),
        ("pitch", ctypes.c_int64),
    )


class Append(Move):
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
    move.tasks = _team(b, run, rows * nbytes)
    return _start(b, run, copy_rows, b.coerce(move), ctypes.sizeof(Copy))


@routine
def append(
    b: Code,
    run: Ref[Run],
    sizes: Ref[Appending],
    buffer: Pointer,
    new: Pointer,
    starts: Ref[ctypes.c_int64],
    whole: Pointer,
) -> Int32:
    move = local(b, Append)
    libc.memcpy(b, move.sizes, sizes, ctypes.sizeof(Appending))
    move.new, move.starts, move.whole, cache = new, starts, whole, move.cache
    cache.data, cache.is_paged, cache.saved = buffer, sizes.is_paged, run.saved
    cache.room, cache.width, cache.held = sizes.room, sizes.width, sizes.held
    lanes, positions = sizes.items * sizes.lanes, b.select(b.is_null(whole), 0, sizes.length)
    move.tasks = b.min(
        _team(b, run, lanes * (sizes.count + positions) * sizes.width), b.max(lanes, 1)
    )
    # What is overwritten goes on a list, which only one thread may extend.
    with b.when((move.tasks > 1) & ~b.is_null(starts)), b.loop(0, sizes.items) as item:
        move.tasks = b.select(starts[item] < sizes.held, 1, move.tasks)
    return _start(b, run, append_rows, b.coerce(move), ctypes.sizeof(Append))


def _team(b: Code, run: Ref[Run], nbytes: Value) -> Value:
    """Moves that are put off are shared anyway, with those of the other runs."""
    most = b.select(b.equal(run.puts_off, 0), run.threads, 1)
    return b.min(b.max(nbytes / BYTES_PER_THREAD, 1), most)


def _start(b: Code, run: Ref[Run], task: Routine[Value], move: Value, nbytes: int) -> Value:
    header = Ref(b, Move, move)
    tasks = header.tasks

    def launch() -> list[Value]:
        header.number, header.nbytes_in_all, header.joint = BEFORE_ANY_LAUNCH, nbytes, 0
        return [b.call_address(run.parallel_for, STATUS, run, task, move, tasks, tasks)]

    is_launch = b.differ(run.puts_off, 0) | (tasks > 1)
    return b.branch(is_launch, launch, lambda: [task(b, move, 0, 0, run)])[0]


@routine
def copy_rows(b: Code, move: Ref[Copy], index: Int, thread: Int, run: Ref[Run]) -> Int32:
    nbytes = move.nbytes
    first, end = _share(move, index, move.rows * nbytes)
    done, row = variable(b, first), variable(b, first / b.max(nbytes, 1))
    with b.repeat_while(lambda: done.value < end):
        start, stop = row.value * nbytes, b.min((row.value + 1) * nbytes, end)
        to = b.offset(move.to, row.value * move.pitch + done.value - start)
        libc.memcpy(b, to, b.offset(move.source, done.value), stop - done.value)
        done.value, row.value = stop, row.value + 1
    return b.constant(Status.OK, STATUS)


@routine
def append_rows(b: Code, move: Ref[Append], index: Int, thread: Int, run: Ref[Run]) -> Int32:
    sizes, cache = move.sizes, move.cache
    count, held, length, width = sizes.count, sizes.held, sizes.length, sizes.width
    first, stop = _share(move, index, sizes.items * sizes.lanes)
    with b.loop(0, sizes.items) as item:
        (start,) = b.branch(b.is_null(move.starts), lambda: [held], lambda: [move.starts[item]])
        b.return_if((start < 0) | (start > b.min(held, length - count)), Status.BAD_INPUT)
        with b.loop(
            b.max(item * sizes.lanes, first), b.min((item + 1) * sizes.lanes, stop)
        ) as lane:
            new, end = b.offset(move.new, lane * count * width), start + count
            has_memory = caches.write(b, cache, lane, start, end, new)
            has_memory &= caches.write(b, cache, lane, b.max(end, held), length, None)
            b.return_if(~has_memory, Status.OUT_OF_MEMORY)
            with b.when(~b.is_null(move.whole)):
                caches.read(b, cache, lane, length, b.offset(move.whole, lane * sizes.room * width))
    return b.constant(Status.OK, STATUS)


def _share(move: Ref[Copy] | Ref[Append], index: Value, total: Value) -> tuple[Value, Value]:
    return total * index / move.tasks, total * (index + 1) / move.tasks
