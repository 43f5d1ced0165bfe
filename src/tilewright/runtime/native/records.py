"""The records that Python shares with the native runtime, which is generated from them."""

import ctypes
from typing import ClassVar

from tilewright.runtime.abi import Fields
from tilewright.runtime.native.streams import Plan, StreamFunctions


class LoadedModel(ctypes.Structure):
    """What stays the same from one run of a model to the next."""

    _fields_: ClassVar[Fields] = (
        ("entry", ctypes.c_void_p),
        ("weights", ctypes.c_void_p),
        ("threads", ctypes.c_int64),
        ("heap", ctypes.c_void_p),
        ("input_count", ctypes.c_int64),
        ("output_count", ctypes.c_int64),
        ("parallel_for", ctypes.c_void_p),  # The pool's, or one that wraps it.
        ("wrapper_state", ctypes.c_void_p),
        ("plan", ctypes.POINTER(Plan)),
    )


class Binding(LoadedModel):
    """A model that takes and gives NumPy arrays. With state, those are only the caller's."""

    _fields_ = (
        ("array_count", ctypes.c_int64),
        ("result_count", ctypes.c_int64),
        ("input_codes", ctypes.POINTER(ctypes.c_int32)),
        ("output_dtypes", ctypes.py_object),  # A tuple.
        ("object_header", ctypes.c_int64),  # Its size, in any Python object.
    )


class Controls(ctypes.Structure):
    """What a caller may ask of a run beyond its timeout."""

    _fields_ = (
        ("should_stop", ctypes.py_object),  # Called now and then during the run, unless null.
        ("flushes_subnormals", ctypes.c_int64),
        ("run_number", ctypes.c_int64),  # These two are `abi.Context`'s.
        ("seed", ctypes.c_int64),
    )


_CALL: Fields = (ctypes.c_void_p, ctypes.py_object, *[ctypes.c_int64] * 2, *[ctypes.c_void_p] * 2)


class Functions(ctypes.Structure):
    _fields_ = (
        ("open_heap", ctypes.PYFUNCTYPE(ctypes.c_void_p)),
        ("close_heap", ctypes.PYFUNCTYPE(None, ctypes.c_void_p)),
        ("forget_workers", ctypes.PYFUNCTYPE(None)),
        ("count_cpus", ctypes.CFUNCTYPE(ctypes.c_int64)),
        ("copy_by_shares", ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)),
        ("parallel_for", ctypes.c_void_p),
        ("recording_for", ctypes.c_void_p),  # It wraps `parallel_for`, and its state is a `Log`.
        ("rehearsed_entry", ctypes.c_void_p),  # The state of these two is a `Tape`.
        ("rehearsing_for", ctypes.c_void_p),
        ("run", ctypes.PYFUNCTYPE(ctypes.py_object, *_CALL)),
        ("run_streams", ctypes.PYFUNCTYPE(ctypes.py_object, *_CALL, ctypes.c_int64)),
        ("stream", StreamFunctions),
        ("try_amx", ctypes.PYFUNCTYPE(ctypes.c_int64)),  # Only for Linux on x86-64.
    )


class Log(ctypes.Structure):
    _fields_ = (
        ("launches", ctypes.c_int64),  # So far.
        ("capacity", ctypes.c_int64),  # How many of them there are lines for.
        ("launch_lines", ctypes.c_void_p),
        ("thread_lines", ctypes.c_void_p),  # For each launch, one for each of the model's threads.
    )


class LaunchLine(ctypes.Structure):
    _fields_ = (
        ("number", ctypes.c_int64),
        ("start", ctypes.c_int64),
        ("end", ctypes.c_int64),
        ("tasks", ctypes.c_int64),
    )


class ThreadLine(ctypes.Structure):
    """It fills a cache line, so that timing does not slow the other threads."""

    _fields_ = (("busy", ctypes.c_int64), ("padding", ctypes.c_int64 * 7))


class Tape(ctypes.Structure):
    """The words of a rehearsal: the time at its start, its launches, and the time at its end.

    A launch is its number, its threads, its count of tasks, and the times around those.
    """

    _fields_ = (
        ("entry", ctypes.c_void_p),  # The model's own.
        ("is_reversed", ctypes.c_int64),  # Whether each launch's last task runs first.
        ("length", ctypes.c_int64),  # So far. Words beyond the capacity are only counted.
        ("capacity", ctypes.c_int64),
        ("words", ctypes.POINTER(ctypes.c_int64)),
    )
