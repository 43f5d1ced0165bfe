"""The records of a stream, which Python shares with the native runtime."""

import ctypes
from typing import TypeAlias

from tilewright.runtime.abi import MAX_RANK, Tensor

NONE = -1
"""In the place of a number of an input, an output, a slot or an axis."""

Addresses: TypeAlias = ctypes.Array[ctypes.c_void_p]
"""Those of several streams."""


class SizeRule(ctypes.Structure):
    """`factor`, times the size on `axis` of one of the caller's inputs unless `input` is `NONE`."""

    _fields_ = (("input", ctypes.c_int64), ("axis", ctypes.c_int64), ("factor", ctypes.c_int64))


class Slot(ctypes.Structure):
    """Describes one tensor that a stream feeds to the code. It is one of three kinds.

    - Plain state, which an output replaces.
    - A buffer, which the code appends to in place. It has no output, and has `lengths`.
    - The lengths of some buffers, one for each item. An output replaces them too.
    """

    _fields_ = (
        ("input", ctypes.c_int64),
        ("output", ctypes.c_int64),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("element_bytes", ctypes.c_int64),
        ("start", SizeRule * MAX_RANK),
        ("batch_axis", ctypes.c_int64),
        ("growing_axis", ctypes.c_int64),  # Only of state that gives the stream its length.
        ("lengths", ctypes.c_int64),  # The slot of a buffer's, which comes before it.
        ("is_lengths", ctypes.c_int64),
        ("added", SizeRule),  # For lengths: the most that a call adds.
        ("least", SizeRule),  # For lengths: what a call reaches whatever it adds.
        ("kept_if", ctypes.c_int64),  # The output that says whether an empty one is a placeholder.
        ("is_steady", ctypes.c_int64),
        ("may_be_paged", ctypes.c_int64),
    )


class Plan(ctypes.Structure):
    """How one piece of code takes its state. It holds no address, so it can be copied as bytes.

    After the slots comes an i64 for each input of the caller, which is its place among the code's.
    """

    _fields_ = (
        ("slot_count", ctypes.c_int64),
        ("input_count", ctypes.c_int64),  # The caller's.
        ("output_count", ctypes.c_int64),  # The caller's, which are the first of the code's.
        ("shares_steps", ctypes.c_int64),
        ("slots", Slot * 0),
    )


class Held(ctypes.Structure):
    """What a stream has for one slot."""

    _fields_ = (
        ("tensor", Tensor),  # Its data is null until it is first needed.
        ("memory", ctypes.c_void_p),  # From `calloc`, or null if the data was an output.
        ("next", Tensor),  # What the call under way will leave, unless its data is null.
        ("is_new", ctypes.c_int64),  # Whether that call made `tensor`, and so chose its sizes.
        ("room", ctypes.c_int64),  # For lengths: how many positions their buffers have.
        ("pages", ctypes.c_int64),  # For a buffer in pages: the entries of its table.
        ("sharers", ctypes.c_void_p),  # A count of the other streams that hold it, or null.
    )


class NativeStream(ctypes.Structure):
    """It starts as zeros."""

    _fields_ = (
        ("held", ctypes.POINTER(Held)),
        ("count", ctypes.c_int64),
        ("length", ctypes.c_int64),
        ("least_length", ctypes.c_int64),  # That after the last call to remake steady state.
        ("is_paged", ctypes.c_int64),  # Whether the buffers that may be in pages are.
        ("saved", ctypes.c_void_p),  # A list of what the call under way has overwritten.
    )


_ADDRESS, _INT, _STATUS = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int32


class StreamFunctions(ctypes.Structure):
    """Those of `runtimegen.stream` and `held`. Each takes a stream, and all but `reset` a plan.

    `finish_all` takes the addresses of several.
    """

    _fields_ = (
        ("finish", ctypes.PYFUNCTYPE(None, _ADDRESS, _ADDRESS, _INT)),
        ("finish_all", ctypes.PYFUNCTYPE(None, _ADDRESS, _ADDRESS, _INT, _INT)),
        ("put", ctypes.CFUNCTYPE(_STATUS, *[_ADDRESS] * 3, _INT, _INT)),
        ("share", ctypes.PYFUNCTYPE(_STATUS, *[_ADDRESS] * 3, _INT, _ADDRESS, _INT)),
        ("read_pages", ctypes.CFUNCTYPE(None, _ADDRESS, _ADDRESS, _INT, _ADDRESS)),
        ("length_of", ctypes.PYFUNCTYPE(_INT, _ADDRESS, _ADDRESS, _INT)),
        ("truncate", ctypes.PYFUNCTYPE(None, _ADDRESS, _ADDRESS, _INT)),
        ("reset", ctypes.PYFUNCTYPE(None, _ADDRESS)),
    )
