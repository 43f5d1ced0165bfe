"""Times each launch of a run, and each thread's share of it or each of its tasks."""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from tilewright.runtime import native
from tilewright.runtime.arrays import as_arrays, in_order
from tilewright.runtime.executable import Executable
from tilewright.runtime.instance import Instance, Unrunnable, instantiate
from tilewright.runtime.memory import weights_buffer
from tilewright.runtime.model import Model
from tilewright.runtime.native.records import LaunchLine, Log, Tape, ThreadLine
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


class RehearsedLaunch(NamedTuple):
    number: int
    threads: int
    """How many it would have had."""
    tasks: tuple[float, ...]
    """The seconds that each took."""


class Rehearsal(NamedTuple):
    launches: list[RehearsedLaunch]
    serial: float
    """The seconds that the entry took outside them."""


def profile(model: Model, feed: Mapping[str, Any]) -> list[TimedLaunch]:
    """The launches of one warm run, in order. Those with no tasks are left out.

    For a model with state, it is the first call of a stream.
    """
    log, (instance, run) = Log(), _prepared(model._executable, feed, model._threads)
    instance.binding.parallel_for = native.functions().recording_for
    instance.binding.wrapper_state = ctypes.addressof(log)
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


def rehearsals(
    executable: Executable, feed: Mapping[str, Any], threads: int
) -> Iterator[Rehearsal]:
    """Warm runs without end, which are cut for `threads` and yet run on this one alone.

    Every other one takes each launch's tasks from the last to the first.
    """
    instance, run = _prepared(executable, feed, threads)
    binding, functions = instance.binding, native.functions()
    tape, words = Tape(entry=binding.entry), np.zeros(0, np.int64)
    binding.entry, binding.parallel_for = functions.rehearsed_entry, functions.rehearsing_for
    binding.wrapper_state = ctypes.addressof(tape)
    while True:
        tape.length = 0
        run()
        if tape.length <= tape.capacity:
            yield _played_back(words[: tape.length].tolist(), bool(tape.is_reversed))
            tape.is_reversed ^= 1
        else:
            words = np.ones(2 * tape.length, np.int64)  # Zeros would leave page faults for later.
            tape.words, tape.capacity = np.ctypeslib.as_ctypes(words), len(words)


def _played_back(words: list[int], is_reversed: bool) -> Rehearsal:
    serial, rest, launches = words[-1] - words[0], iter(words[1:-1]), []
    for number, threads, count in zip(rest, rest, rest, strict=True):
        times = list(islice(rest, count + 1))
        tasks = tuple((end - start) / 1e9 for start, end in pairwise(times))
        launches.append(RehearsedLaunch(number, threads, tasks[::-1] if is_reversed else tasks))
        serial -= times[-1] - times[0]
    return Rehearsal(launches, serial / 1e9)


def _prepared(
    executable: Executable, feed: Mapping[str, Any], threads: int
) -> tuple[Instance, Callable[[], None]]:
    """An instance that no model shares, and what runs it once."""
    plan = StreamPlan(executable)
    arrays = as_arrays(plan.fed, in_order(plan.fed, feed))
    instance = instantiate(executable, threads)
    if isinstance(instance, Unrunnable):
        instance.run(arrays)

    def run() -> None:
        store = Store(plan) if plan.states else None
        instance.run(arrays, None, store.address if store else None)

    return instance, run
