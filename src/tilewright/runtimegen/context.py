"""The runtime's side of `abi.Context`, and how a run is stopped."""

import ctypes
from typing import ClassVar

from tilewright.ir.dtypes import I32
from tilewright.runtime import abi
from tilewright.runtime.native.records import LoadedModel
from tilewright.runtimegen.language import AtomicWord, Code, Int, Int32, Ref, routine
from tilewright.runtimegen.language.code import FLAG
from tilewright.runtimegen.platforms import system
from tilewright.vector.ir import Value


class Run(abi.Context):
    """One run, on its caller's stack. It starts as zeros, but for any alarm."""

    _fields_: ClassVar[abi.Fields] = (
        ("model", ctypes.POINTER(LoadedModel)),
        ("blocks", ctypes.c_void_p),  # The list of those allocated and not yet released.
        ("job", ctypes.c_void_p),  # Its place in the pool, from its first shared launch on.
        ("stop", AtomicWord),  # The status that ends it early, or 0.
        ("alarm", ctypes.c_int64),  # The time at which to call `on_alarm`, or 0 for never.
        ("on_alarm", ctypes.c_void_p),  # (run, now) says whether to cancel, and may set an alarm.
        ("flushes_subnormals", ctypes.c_int64),
        ("saved", ctypes.c_void_p),  # Its stream's list for what it overwrites, or null.
        ("puts_off", ctypes.c_int64),  # Whether it is a member of a `lockstep`.
    )


def status_of(b: Code, run: Ref[Run]) -> Value:
    return b.convert(run.stop.load(), I32)


def cancel(run: Ref[Run]) -> None:
    run.cancelled = 1
    run.stop.store(abi.Status.CANCELLED)


@routine
def poll(b: Code, run: Ref[Run], thread: Int) -> Int32:
    """Gives the first reason to stop, so that a late alarm does not hide a task's failure."""
    with b.when(b.equal(thread | run.stop.load(), 0)):
        watch_clock(b, run)
    return status_of(b, run)


@routine
def watch_clock(b: Code, run: Ref[Run]) -> None:
    """Cancels the run if its alarm is due and says so. Only the run's own thread may call this."""
    b.return_if(b.equal(run.alarm, 0))
    time = system(b).now()
    b.return_if(time < run.alarm)
    run.alarm = 0
    with b.when(b.call_address(run.on_alarm, FLAG, run, time)):
        cancel(run)
