"""The interface between generated code and whatever runs it. Saved models depend on it for good.

    int32_t entry(Context *, const void *const *weights, const Tensor *inputs, Tensor *outputs);
    int32_t task(const int64_t *arguments, int64_t index, int64_t thread, Context *);

`weights` has the address of each constant. Code of versions 1 and 2 may take one block instead.
The entry checks its inputs, runs every kernel, fills in its outputs and returns a `Status`. Each
output's data is a block of its own from `allocate`. The entry may leave other blocks unreleased,
so the runtime tracks the blocks of a run. A task returns a `Status` too.

    int32_t parallel_for(Context *, task *, const int64_t *arguments, int64_t count,
                         int64_t threads);
    void *allocate(Context *, int64_t bytes);    // aligned to ALIGNMENT; null if it cannot
    void release(Context *, void *block);

`parallel_for` calls the task once for each index below `count`, on at most `threads` threads,
which it numbers from 0. It stops early at a failed task or a cancelled run, and returns that
status. It notices cancellation even when `count` is 0. The arguments start as `Arguments`.
Only the entry's thread may call these and the next three, and never a task.

    int32_t copy(Context *, void *to, const void *source, int64_t rows, int64_t bytes,
                 int64_t pitch);
    int32_t append(Context *, const Appending *, void *buffer, const void *new,
                   const int64_t *starts, void *whole);
    int32_t wait(Context *);

`copy` puts rows that lie end to end `pitch` bytes apart. `append` is the op of that name, and then
copies the buffer's pages into one piece at `whole`. That and `starts` may be null.

For code whose interface says that it `shares_steps`, a runtime may put off launches, copies and
appends, in their order. So the entry calls `wait` before it reads or writes a tensor itself.

    int32_t poll(Context *, int64_t thread);

A task that may run for long calls `poll` now and then, and returns its status unless that is `OK`.
On thread 0, which is the entry's, it also watches the clock and signals.

A version only adds, so a runtime serves the code of every earlier one. Version 2 added `poll`, and
the last argument of a task. Version 3 added `check` and all that follows it, and all of `Arguments`
but the number.
"""

import ctypes
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, ClassVar, TypeAlias

VERSION = 3
MAX_RANK = 16
ALIGNMENT = 64
PAGE = 128
"""The positions in a page of a cache. The data of a buffer in pages is a table of their addresses.
It has a row for each index of the axes before the one that grows, long enough for the room."""
BAD_CALL = -1
"""The number of every check that no variant of the code would pass."""

Fields: TypeAlias = Sequence[Any]
"""Those of a record that another extends."""


class Status(IntEnum):
    OK = 0
    BAD_INPUT = 1
    OUT_OF_MEMORY = 2
    CANCELLED = 3
    WRONG_VERSION = 4
    WRONG_WEIGHTS = 5
    """This and the next come only from the functions of a C export."""
    WRONG_CPU = 6


class Tensor(ctypes.Structure):
    """A contiguous row-major array, aligned to its elements."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("sizes", ctypes.c_int64 * MAX_RANK),
    )


class Context(ctypes.Structure):
    """One for each run. A runtime may keep its own state after these fields.

    On `BAD_INPUT` the entry sets `message` to a printf format. It holds `%1$ld` and `%2$ld`, for
    the two `details`, and `%%`, and no other directive; the second never appears without the first.
    It also sets `check`: to n if the nth of the code's guards failed, from 1, or to `BAD_CALL`.
    """

    _fields_: ClassVar[Fields] = (
        ("version", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("parallel_for", ctypes.c_void_p),
        ("allocate", ctypes.c_void_p),
        ("release", ctypes.c_void_p),
        ("cancelled", ctypes.c_int64),
        ("message", ctypes.c_char_p),
        ("details", ctypes.c_int64 * 2),
        ("poll", ctypes.c_void_p),
        ("check", ctypes.c_int64),
        ("copy", ctypes.c_void_p),
        ("append", ctypes.c_void_p),
        ("wait", ctypes.c_void_p),
        ("is_paged", ctypes.c_int64),  # 1 if all the state that may be in pages is, and else 0.
        ("run_number", ctypes.c_int64),  # Random operators with a seed draw anew for each.
        ("seed", ctypes.c_int64),  # For the other ones. With 0 they ask the system.
    )


class Arguments(ctypes.Structure):
    """The first words of those of a task. They hold no address of each other, so they may move."""

    _fields_: ClassVar[Fields] = (
        ("number", ctypes.c_int64),  # Of the launch.
        ("nbytes_in_all", ctypes.c_int64),
        ("joint", ctypes.c_int64),  # How many bytes on their `Joint` lies, or 0 if they have none.
    )


class Joint(ctypes.Structure):
    """Lets one launch of a product, the host, multiply the rows of the same launch in other runs.

    The runtime fills in the last three, and then runs so many `tasks` of the host alone.
    """

    _fields_ = (
        ("rows", ctypes.c_int64),  # Its own, or 0 if it cannot take part.
        ("most_rows", ctypes.c_int64),
        ("tasks", ctypes.c_int64),
        ("guests", ctypes.c_int64),
        ("all_rows", ctypes.c_int64),
        ("next", ctypes.c_void_p),  # The arguments of a guest, whose own `next` goes on.
    )


class Appending(ctypes.Structure):
    """The buffer is `[items, lanes, room]` rows of `width` bytes. `new` has `count` a lane."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("items", "lanes", "room", "width", "count", "held", "length", "is_paged")
    )


DTYPE_CODES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "bfloat16": 16,
    "float8_e4m3fn": 17,
    "float8_e4m3fnuz": 18,
    "float8_e5m2": 19,
    "float8_e5m2fnuz": 20,
    "uint4": 21,
    "int4": 22,
    "float4_e2m1fn": 23,
    "float8_e8m0fnu": 24,
    "uint2": 25,
    "int2": 26,
}
"""ONNX's numbers, by NumPy's names. An element narrower than a byte takes a whole byte."""
