"""The thread pool: `parallel_for`, as the thread of a run sees it.

A model launches hundreds of jobs in a millisecond, so a launch makes no system call while the
workers are awake, does nothing for each of them, and waits only for tasks that have begun.

A run takes a slot of the `board` at its first shared launch, and keeps it to its end. It posts each
job there, and works on it as thread 0. `workers` come if they are free, and divide themselves among
the runs. `shares` says who runs which task.
"""

import ctypes

from tilewright.runtime.threads import MAX_THREADS
from tilewright.runtimegen import libc
from tilewright.runtimegen.context import Run, cancel, poll, status_of
from tilewright.runtimegen.language import (
    Code,
    Flag,
    Int,
    Int32,
    Order,
    Pointer,
    Ref,
    routine,
    variable,
)
from tilewright.runtimegen.pool import board, shares
from tilewright.runtimegen.pool.board import BOARD, FIELD_MAX, NEXT_SERIAL, SLOTS, Job, Share
from tilewright.runtimegen.pool.workers import ensure_workers
from tilewright.vector.ir import Value


@routine
def parallel_for(
    b: Code, run: Ref[Run], task: Pointer, arguments: Pointer, count: Int, threads: Int
) -> Int32:
    helpers = b.min(count, threads) - 1
    with b.when(helpers > 0):
        workers = ensure_workers(b, helpers)
        with b.when(workers > 0), b.when(enter(b, run)):
            job = Ref(b, Job, run.job)
            ticket = post(b, job, task, arguments, count, b.min(helpers, workers), workers)
            see_through(b, run, job, ticket)
            b.return_now(status_of(b, run))
    with b.when(count <= 0):
        poll(b, run, 0)
    shares.run_tasks(b, run, task, arguments, 0, count, 0)
    return status_of(b, run)


@routine
def post(
    b: Code,
    job: Ref[Job],
    task: Pointer,
    arguments: Pointer,
    count: Int,
    helpers: Int,
    workers: Int,
) -> Int:
    """Gives the job's ticket."""
    team = helpers + 1
    piece_length = _divide_up(count, team * FIELD_MAX)
    pieces = _divide_up(count, piece_length)
    # Small teams of different runs get different workers.
    first_worker = b.remainder(_slot_of(b, job) * helpers, workers - helpers + 1)
    serial, _, _ = board.unpack(job.ticket.load())
    ticket = board.pack(serial + NEXT_SERIAL, first_worker, team)
    # All at once, as the workers keep taking the line back to read it.
    job.task, job.arguments, job.count, job.piece_length = task, arguments, count, piece_length
    job.pieces.store(pieces)
    job.ticket.swap(ticket, Order.SEQUENTIAL)  # See `board.sleep`.
    return ticket


@routine
def see_through(b: Code, run: Ref[Run], job: Ref[Job], ticket: Int) -> None:
    """Works on the job, and keeps time while the workers finish their last tasks."""
    member, spins = shares.join(b, job, ticket), variable(b, 0)
    shares.work(b, member)
    with b.repeat_while(lambda: ~shares.is_done(b, member)), b.when(board.spin(b, spins)):
        poll(b, run, 0)
        # A signal handler has forked, and this is the child, which lacks the workers.
        with b.when(shares.is_replaced(b, member)):
            cancel(run)
            b.return_now()
    member.shares[0].done.store(0)


@routine
def enter(b: Code, run: Ref[Run]) -> Flag:
    """Gives whether the run has a slot now."""
    b.return_if(has_slot(b, run), True)
    taken, slot = BOARD(b).taken, variable(b, 0)
    with b.repeat():
        others = taken.load()
        slot.value = libc.lowest_one(b, ~others)
        b.return_if(slot.value >= SLOTS, False)
        with_ours = others | b.constant(1) << slot.value
        b.break_if(taken.compare_swap(others, with_ours, Order.SEQUENTIAL))
    job = BOARD(b).jobs[slot.value]
    run.job, job.run = job, run
    with b.when(b.is_null(job.shares)):
        job.shares = libc.new(b, Share, MAX_THREADS)
        with b.when(b.is_null(job.shares)):
            leave(b, run)
    return has_slot(b, run)


@routine
def leave(b: Code, run: Ref[Run]) -> None:
    """Gives up the run's slot, if it has one."""
    with b.when(has_slot(b, run)):
        bit = b.constant(1) << _slot_of(b, run.job)
        run.job = None
        BOARD(b).taken.add(-bit, Order.RELEASE)


@routine
def has_slot(b: Code, run: Ref[Run]) -> Flag:
    b.return_if(b.is_null(run.job), False)
    return b.equal(Ref(b, Job, run.job).run, run)  # Not so after `forget_workers`.


@routine
def forget_workers(b: Code) -> None:
    """For the child of a fork, which has none of the workers and none of the other runs."""
    for word in (BOARD(b).taken, BOARD(b).worker_count, BOARD(b).is_hiring):
        word.store(0)
    with b.loop(0, SLOTS) as slot:
        job = BOARD(b).jobs[slot]
        job.ticket.store(board.unpack(job.ticket.load())[0] + NEXT_SERIAL)
        job.run, job.shares = None, None  # The shares may be in any state.


def _slot_of(b: Code, job: Ref[Job] | Value) -> Value:
    return (b.as_integer(job) - b.as_integer(BOARD(b).jobs)) / ctypes.sizeof(Job)


def _divide_up(x: Value, divisor: Value) -> Value:
    return (x - 1) / divisor + 1
