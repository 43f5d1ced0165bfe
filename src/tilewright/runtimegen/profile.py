"""Stand-ins for `parallel_for` that time launches and tasks, for `runtime.profile`."""

import ctypes

from tilewright.runtime.native.records import LaunchLine, Log, Tape, ThreadLine
from tilewright.runtimegen import pool
from tilewright.runtimegen.context import Run, poll
from tilewright.runtimegen.language import Code, Int, Int32, Pointer, Ref, local, routine, variable
from tilewright.runtimegen.platforms import system
from tilewright.runtimegen.pool.shares import run_tasks
from tilewright.vector.ir import STATUS


class Timed(ctypes.Structure):
    _fields_ = (
        ("task", ctypes.c_void_p),
        ("arguments", ctypes.c_void_p),
        ("threads", ctypes.POINTER(ThreadLine)),
    )


@routine
def recording_for(
    b: Code, run: Ref[Run], task: Pointer, arguments: Ref[ctypes.c_int64], count: Int, threads: Int
) -> Int32:
    log = Ref(b, Log, run.model.wrapper_state)
    launch, is_kernel = log.launches, variable(b, False)
    with b.when(count > 0):
        is_kernel.value = arguments[0] >= 0
    log.launches = b.select(is_kernel.value, launch + 1, launch)
    with b.when(~is_kernel.value | (launch >= log.capacity)):
        b.return_now(pool.parallel_for(b, run, task, arguments, count, threads))
    line, timed = Ref(b, LaunchLine, log.launch_lines)[launch], local(b, Timed)
    timed.task, timed.arguments = task, arguments
    timed.threads = Ref(b, ThreadLine, log.thread_lines)[launch * run.threads]
    line.number, line.tasks = arguments[0], count
    line.start = system(b).now()
    status = pool.parallel_for(b, run, timed_task, timed, count, threads)
    line.end = system(b).now()
    return status


@routine
def timed_task(b: Code, timed: Ref[Timed], index: Int, thread: Int, run: Ref[Run]) -> Int32:
    start = system(b).now()
    status = b.call_address(timed.task, STATUS, timed.arguments, index, thread, run)
    timed.threads[thread].busy += system(b).now() - start
    return status


@routine
def rehearsed_entry(
    b: Code, run: Ref[Run], weights: Pointer, inputs: Pointer, outputs: Pointer
) -> Int32:
    entry = Ref(b, Tape, run.model.wrapper_state).entry
    note(b, run, system(b).now())
    status = b.call_address(entry, STATUS, run, weights, inputs, outputs)
    note(b, run, system(b).now())
    return status


@routine
def rehearsing_for(
    b: Code, run: Ref[Run], task: Pointer, arguments: Ref[ctypes.c_int64], count: Int, threads: Int
) -> Int32:
    """Runs every task on this thread, however many the work was cut for."""
    with b.when(count > 0):
        for word in (arguments[0], b.min(count, threads), count, system(b).now()):
            note(b, run, word)
        is_reversed = Ref(b, Tape, run.model.wrapper_state).is_reversed > 0
        with b.loop(0, count) as turn:
            index = b.select(is_reversed, count - 1 - turn, turn)
            run_tasks(b, run, task, arguments, index, index + 1, 0)
            note(b, run, system(b).now())
    return poll(b, run, 0)


@routine
def note(b: Code, run: Ref[Run], word: Int) -> None:
    tape = Ref(b, Tape, run.model.wrapper_state)
    with b.when(tape.length < tape.capacity):
        tape.words[tape.length] = word
    tape.length += 1
