"""Times each launch of a run, and each thread's share of it."""

import ctypes
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tilewright.runtime import native
from tilewright.runtime.arrays import as_arrays, in_order
from tilewright.runtime.instance import Unrunnable, instantiate
from tilewright.runtime.memory import weights_buffer
from tilewright.runtime.model import Model
from tilewright.runtime.native.records import LaunchLine, Log, ThreadLine
from tilewright.runtime.plan import StreamPlan
from tilewright.runtime.stream import Store


class TimedLaunch(NamedTuple):
    """Times are in seconds, and `start` and `end` count from the start of the first launch."""

    number: int
    """The entry's number for it, which recurs if it is in a loop."""
    start: float
    end: float
    tasks: int
    busy: tuple[float, ...]
    """The time that each thread spent in tasks."""


def profile(model: Model, feed: Mapping[str, Any]) -> list[TimedLaunch]:
    """The launches of one warm run, in order. Those with no tasks are left out.

    For a model with state, it is the first call of a stream.
    """
    executable = model._executable
    plan = StreamPlan(executable)
    arrays = as_arrays(plan.fed, in_order(plan.fed, feed))
    log, instance = Log(), instantiate(executable, model._threads)
    if isinstance(instance, Unrunnable):
        instance.run(arrays)
    instance.binding.parallel_for = native.functions().recording_for
    instance.binding.wrapper_state = ctypes.addressof(log)

    def run() -> None:
        store = Store(plan) if plan.states else None
        instance.run(arrays, None, store.address if store else None)

    run()  # With no room for lines, this counts the launches and fills the heap.

    capacity, threads = log.launches, model._threads
    launch_lines = np.zeros(capacity, np.dtype(LaunchLine))
    thread_lines = weights_buffer(capacity * threads * ctypes.sizeof(ThreadLine))
    thread_lines.fill(0)  # Take the page faults now.
    log.launch_lines, log.thread_lines = launch_lines.ctypes.data, thread_lines.ctypes.data
    log.launches, log.capacity = 0, capacity
    run()

    busy = thread_lines.view(np.dtype(ThreadLine))["busy"].reshape(capacity, threads) / 1e9
    lines = launch_lines[: log.launches].tolist()
    origin = lines[0][1] if lines else 0
    return [
        TimedLaunch(number, (start - origin) / 1e9, (end - origin) / 1e9, tasks, tuple(times))
        for (number, start, end, tasks), times in zip(lines, busy.tolist(), strict=False)
    ]
