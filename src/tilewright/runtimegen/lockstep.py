"""Several runs of one model in step, so that they read its weights once.

Each is a *member*, and calls the entry as it would alone, with sizes and memory of its own. But its
launches are put off. They then run by their numbers, the same launch of all members as one job:

    member 0    norm  product  attention, 1 query      product  ...
    member 1    norm  product  attention, 40 queries   product  ...
    member 2    norm  product  attention, 1 query      product  ...
                  ↓      ↓          ↓
                all their tasks, or one joint product of all their rows

So a member gets the bits that it would get alone. Where its entry must look at a tensor, as at the
condition of a branch, it first runs what it has put off, by itself.
"""

import ctypes

from tilewright.runtime.abi import Arguments, Joint, Status
from tilewright.runtime.native.records import LoadedModel
from tilewright.runtimegen import libc, pool
from tilewright.runtimegen import run as runs
from tilewright.runtimegen.context import Run, poll
from tilewright.runtimegen.heap import Block, block_of, data_of
from tilewright.runtimegen.language import (
    Code,
    Flag,
    Int,
    Int32,
    Pointer,
    Ref,
    field_address,
    routine,
    variable,
)
from tilewright.vector.ir import STATUS, Value

FIRST_NOTEBOOK = 1 << 17
LAST_NUMBER = (1 << 63) - 1


class Later(ctypes.Structure):
    """A launch that is put off. A copy of its arguments follows it."""

    _fields_ = (
        ("next", ctypes.c_void_p),  # Of the same member, and then in the same job.
        ("task", ctypes.c_void_p),
        ("count", ctypes.c_int64),
        ("threads", ctypes.c_int64),
    )


class Party(ctypes.Structure):
    """It starts as zeros, but for `run`. Launches are noted in blocks of that run, which double."""

    _fields_ = (
        ("run", ctypes.POINTER(Run)),  # It has the threads and the clock.
        ("notebook", ctypes.c_void_p),
        ("nbytes", ctypes.c_int64),
        ("used", ctypes.c_int64),
        ("used_by_others", ctypes.c_int64),  # By members before the one whose entry is running.
    )


class Member(Run):
    _fields_ = (
        ("party", ctypes.POINTER(Party)),
        ("first", ctypes.POINTER(Later)),
        ("end", ctypes.POINTER(ctypes.c_void_p)),  # The link that the next goes into.
    )


def join(b: Code, member: Ref[Member], party: Ref[Party], model: Ref[LoadedModel]) -> None:
    """`member` is zeros, and its entry is the next to be called."""
    runs.open_run(b, member, model)
    member.party, member.end, member.puts_off = party, field_address(member, "first"), 1
    member.parallel_for, member.wait = put_off, catch_up
    member.allocate, member.release = allocate, release
    party.used_by_others = party.used


@routine
def put_off(
    b: Code, member: Ref[Member], task: Pointer, arguments: Ref[Arguments], count: Int, threads: Int
) -> Int32:
    party = member.party
    b.return_if(count <= 0, b.constant(Status.OK, STATUS))
    nbytes = arguments.nbytes_in_all + ctypes.sizeof(Later)
    with b.when(party.used + nbytes > party.nbytes):
        party.nbytes = b.max(party.nbytes * 2, nbytes + FIRST_NOTEBOOK)
        party.notebook = runs.allocate(b, party.run, party.nbytes)
        b.return_if(b.is_null(party.notebook), Status.OUT_OF_MEMORY)
        party.used = party.used_by_others = 0
    later = Ref(b, Later, b.offset(party.notebook, party.used))
    party.used += nbytes
    later.next, later.task, later.count, later.threads = None, task, count, threads
    libc.memcpy(b, _arguments(b, later), arguments, arguments.nbytes_in_all)
    member.end.value, member.end = later, field_address(later, "next")
    return b.constant(Status.OK, STATUS)


@routine
def catch_up(b: Code, member: Ref[Member]) -> Int32:
    party = member.party
    status = run_together(b, party.run, member, 1)
    member.end, party.used = field_address(member, "first"), party.used_by_others
    each = variable(b, member.blocks)
    with b.repeat_while(lambda: ~b.is_null(each.value)):
        block = Ref(b, Block, each.value)
        each.value = block.next
        with b.when(block.spare_bytes >= 0):
            runs.release(b, member, data_of(b, block))
    return status


@routine
def allocate(b: Code, member: Ref[Member], nbytes: Int) -> Pointer:
    """The member's launches keep their order, so it may have a block again that it has released."""
    each = variable(b, member.blocks)
    with b.repeat_while(lambda: ~b.is_null(each.value)):
        block = Ref(b, Block, each.value)
        with b.when((block.spare_bytes >= nbytes) & (block.spare_bytes / 4 <= nbytes)):
            block.spare_bytes = -1
            b.return_now(data_of(b, block))
        each.value = block.next
    data = runs.allocate(b, member, nbytes)
    with b.when(~b.is_null(data)):
        block_of(b, data).spare_bytes = -1
    return data


@routine
def release(b: Code, member: Ref[Member], data: Pointer) -> None:
    with b.when(~b.is_null(data)):
        block = block_of(b, data)
        block.spare_bytes = block.nbytes - (b.as_integer(data) - b.as_integer(block))


@routine
def run_together(b: Code, run: Ref[Run], members: Ref[Member], count: Int) -> Int32:
    """Runs all that they have put off. The lowest number goes first, so that none gets ahead."""
    with b.repeat():
        lowest = variable(b, LAST_NUMBER)
        with b.loop(0, count) as i, b.when(~b.is_null(members[i].first)):
            lowest.value = b.min(lowest.value, _arguments(b, members[i].first).number)
        b.break_if(b.equal(lowest.value, LAST_NUMBER))
        status = run_launch(b, run, members, count, lowest.value)
        b.return_if(b.differ(status, Status.OK), status)
    return poll(b, run, 0)


@routine
def run_launch(b: Code, run: Ref[Run], members: Ref[Member], count: Int, number: Int) -> Int32:
    """For all the members whose next it is."""
    job, host, tasks, threads = variable(b, None), variable(b, None), variable(b, 0), variable(b, 0)
    with b.loop(0, count) as done:
        member = members[count - 1 - done]  # Lists grow at the front.
        later = member.first
        with b.when(~b.is_null(later)), b.when(b.equal(_arguments(b, later).number, number)):
            member.first = later.next
            threads.value += later.threads
            with b.when(~is_taken_along(b, host, later)):
                later.next, job.value = job.value, later
    with_tasks = variable(b, job.value)
    with b.repeat_while(lambda: ~b.is_null(with_tasks.value)):
        tasks.value += Ref(b, Later, with_tasks.value).count
        with_tasks.value = Ref(b, Later, with_tasks.value).next
    most = b.min(threads.value, run.threads)
    return pool.parallel_for(b, run, any_task, job.value, tasks.value, most)


@routine
def is_taken_along(b: Code, host: Ref[ctypes.c_void_p], later: Ref[Later]) -> Flag:
    """Adds its rows to the host's joint product. If they do not fit, it is the next host."""
    b.return_if(b.equal(_arguments(b, later).joint, 0), False)
    guest = _joint(b, later)
    b.return_if((guest.rows <= 0) | (guest.rows >= guest.most_rows), False)
    guest.all_rows = guest.rows
    with b.when(~b.is_null(host.value)):
        hosting = Ref(b, Later, host.value)
        joint = _joint(b, hosting)
        with b.when(joint.all_rows + guest.rows <= joint.most_rows):
            guest.next, joint.next = joint.next, _arguments(b, later)
            joint.all_rows, joint.guests = joint.all_rows + guest.rows, joint.guests + 1
            hosting.count = joint.tasks
            b.return_now(True)
    host.value = later
    return b.coerce(False)


@routine
def any_task(b: Code, job: Pointer, index: Int, thread: Int, run: Ref[Run]) -> Int32:
    each, rest = variable(b, job), variable(b, index)
    with b.repeat_while(lambda: rest.value >= Ref(b, Later, each.value).count):
        rest.value -= Ref(b, Later, each.value).count
        each.value = Ref(b, Later, each.value).next
    later = Ref(b, Later, each.value)
    return b.call_address(later.task, STATUS, _arguments(b, later), rest.value, thread, run)


def _arguments(b: Code, later: Ref[Later]) -> Ref[Arguments]:
    return Ref(b, Arguments, later[1])


def _joint(b: Code, later: Ref[Later]) -> Ref[Joint]:
    arguments = _arguments(b, later)
    start: Value = b.coerce(arguments)
    return Ref(b, Joint, b.offset(start, arguments.joint))
