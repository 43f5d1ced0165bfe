"""How the threads of a team divide a job, and learn that it is done.

The indices are cut into pieces, of one index unless there are very many, and each thread has a
contiguous share of those. Whoever opens a share takes its pieces in order, as kernels prefetch for
the next one. Anyone else takes them from the far end.

Nobody deals the shares out. A range that bears an earlier job's serial number is whole, and the
first claim writes the new one. A job ends only when all its ranges are empty, so a thread that
is late by any number of jobs can claim nothing, and nobody has to wait for it to leave.

The shares form a tree. Opening one wakes the threads of its children, and finishing one counts
towards its parent. So neither takes any thread more than a few steps for each level.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.ir.dtypes import I64
from tilewright.runtimegen.context import Run, poll
from tilewright.runtimegen.language import (
    Code,
    Flag,
    Int,
    Order,
    Pointer,
    Ref,
    local,
    routine,
    variable,
)
from tilewright.runtimegen.platforms import cpu
from tilewright.runtimegen.pool import board
from tilewright.runtimegen.pool.board import BOARD, Job, Share, Worker, pack, unpack
from tilewright.vector.ir import STATUS, Value

CHILDREN = 4


class Member(ctypes.Structure):
    """One thread's view of one job, which stays the same when the next is posted."""

    _fields_ = (
        ("job", ctypes.POINTER(Job)),
        ("ticket", ctypes.c_int64),
        ("pieces", ctypes.c_int64),  # It may be a later job's, but then no claim succeeds.
        ("shares", ctypes.POINTER(Share)),
        ("thread", ctypes.c_int64),
        ("worker", ctypes.POINTER(Worker)),  # Null for the run's own thread.
    )


def join(b: Code, job: Ref[Job], ticket: Value, worker: Ref[Worker] | None = None) -> Ref[Member]:
    member = local(b, Member)
    member.job, member.ticket, member.worker = job, ticket, worker
    member.pieces, member.shares = job.pieces.load(), job.shares
    member.thread = 0 if worker is None else board.thread_in(ticket, worker)
    return member


def is_replaced(b: Code, member: Ref[Member]) -> Value:
    return b.differ(member.job.ticket.load(), member.ticket)


def is_done(b: Code, member: Ref[Member]) -> Value:
    """Whether every task has returned."""
    return b.equal(member.shares[0].done.load(Order.ACQUIRE), _parts(b, member, b.constant(0)))


def _pieces(member: Ref[Member], share: Value) -> tuple[Value, Value]:
    """The first piece of a share, and how many it has."""
    _, _, team = unpack(member.ticket)
    first = share * member.pieces / team
    return first, (share + 1) * member.pieces / team - first


def _children(b: Code, member: Ref[Member], share: Value) -> tuple[Value, Value]:
    """The first, and the one after the last."""
    _, _, team = unpack(member.ticket)
    first = share * CHILDREN + 1
    return b.min(first, team), b.min(first + CHILDREN, team)


def _parts(b: Code, member: Ref[Member], share: Value) -> Value:
    """What `done` reaches when a share and all below it are finished."""
    first_child, end = _children(b, member, share)
    return _pieces(member, share)[1] + end - first_child


@routine
def work(b: Code, member: Ref[Member]) -> Flag:
    """Runs tasks until none is left to claim. Gives false if the worker is called home first.

    A range never grows, so one round of the shares is enough. Only the run's own thread must visit
    them all. A worker doubles its stride at each that it finds empty, since every look takes a
    cache line from that share's owner.
    """
    _, _, team = unpack(member.ticket)
    distance, stride, is_called = variable(b, 0), variable(b, 1), variable(b, False)
    with b.repeat_while(lambda: distance.value < team):
        ahead = member.thread + distance.value
        finished = drain(b, member, b.select(ahead < team, ahead, ahead - team), is_called)
        b.return_if(is_called.value, False)
        b.return_if(is_replaced(b, member), True)
        with b.when(b.is_null(member.worker)):
            b.return_if(is_done(b, member), True)
        stride.value = b.select(b.is_null(member.worker) | (finished > 0), 1, stride.value * 2)
        distance.value += stride.value
    return b.coerce(True)


@routine
def drain(b: Code, member: Ref[Member], share: Int, is_called: Ref[ctypes.c_bool]) -> Int:
    """As `work`, for one share. Gives how many pieces it ran."""
    job, unclaimed = member.job, member.shares[share].range
    serial, _, _ = unpack(member.ticket)
    first, length = _pieces(member, share)
    is_opener, finished = variable(b, False), variable(b, 0)
    with b.repeat_while(lambda: ~is_called.value):
        word = unclaimed.load(Order.ACQUIRE)
        # Another serial is an earlier one, if the ticket is still posted after the range is read.
        b.break_if(is_replaced(b, member))
        is_whole = b.differ(unpack(word)[0], serial)
        _, end, start = unpack(b.select(is_whole, pack(serial, length, 0), word))
        b.break_if(b.equal(start, end))
        in_order = is_whole | is_opener.value
        rest = b.select(in_order, pack(serial, end, start + 1), pack(serial, end - 1, start))
        with b.when(unclaimed.compare_swap(word, rest, Order.ACQUIRE_RELEASE)):
            with b.when(is_whole):
                is_opener.value = True
                _wake_children(b, member, share)
            index = (first + b.select(in_order, start, end - 1)) * job.piece_length
            stop = b.min(index + job.piece_length, job.count)
            with _in_float_mode(b, member):
                run_tasks(b, job.run, job.task, job.arguments, index, stop, member.thread)
            finished.value += 1
            with b.when(~b.is_null(member.worker)):
                is_called.value = board.is_called_home(b, member.worker, job)
    with b.when(finished.value > 0):
        report(b, member, share, finished.value)
    return b.coerce(finished.value)


@contextmanager
def _in_float_mode(b: Code, member: Ref[Member]) -> Iterator[None]:
    """Gives a worker the run's mode, which the run's own thread has throughout."""
    differs = b.differ(member.job.run.flushes_subnormals, 0) & ~b.is_null(member.worker)
    with b.when(differs):
        cpu(b).swap_float_mode(cpu(b).flushing_float_mode)
    yield
    with b.when(differs):
        cpu(b).swap_float_mode(cpu(b).default_float_mode)


def _wake_children(b: Code, member: Ref[Member], share: Value) -> None:
    _, first_worker, _ = unpack(member.ticket)
    with b.loop(*_children(b, member, share)) as thread:
        board.wake(b, BOARD(b).workers[first_worker + thread - 1])


@routine
def report(b: Code, member: Ref[Member], first_share: Int, pieces: Int) -> None:
    """Counts finished pieces. Whoever completes a share clears its count and tells its parent."""
    share, amount = variable(b, first_share), variable(b, pieces)
    with b.repeat():
        done = member.shares[share.value].done
        parts, is_root = _parts(b, member, share.value), b.equal(share.value, 0)
        with b.when(is_root | (amount.value < parts)):  # Or else nobody else has a part to count.
            total = done.add(amount.value, Order.ACQUIRE_RELEASE) + amount.value
            b.return_if(is_root | (total < parts))
            done.store(0)
        share.value, amount.value = (share.value - 1) / CHILDREN, 1


@routine
def run_tasks(
    b: Code, run: Ref[Run], task: Pointer, arguments: Pointer, start: Int, stop: Int, thread: Int
) -> None:
    """Those from `start` to `stop`, or fewer if the run has stopped."""
    with b.loop(start, stop) as index:
        b.return_if(b.differ(poll(b, run, thread), 0))
        status = b.call_address(task, STATUS, arguments, index, thread, run)
        with b.when(b.differ(status, 0)):
            run.stop.store(b.convert(status, I64))
