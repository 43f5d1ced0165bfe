"""The life of a worker."""

import ctypes

from tilewright.runtimegen import libc
from tilewright.runtimegen.language import Code, Flag, Int, Order, Pointer, Ref, routine, variable
from tilewright.runtimegen.platforms import cpu, system
from tilewright.runtimegen.pool import board, shares
from tilewright.runtimegen.pool.board import BOARD, LINE, Worker

STACK_BYTES = 8 << 20
"""As much as a main thread has. The default on macOS is a sixteenth of it."""

PATIENCE_BETWEEN_RUNS = 200_000
"""Nanoseconds that a worker spins before it sleeps. This bridges two calls in a loop."""

PATIENCE_IN_A_RUN = 5_000_000
"""After so long, a wake-up costs next to nothing."""


@routine
def ensure_workers(b: Code, wanted: Int) -> Int:
    """Starts workers until there are so many, if it can at once. Gives how many there are."""
    count, is_hiring = BOARD(b).worker_count, BOARD(b).is_hiring
    present = count.load(Order.ACQUIRE)
    b.return_if((present >= wanted) | b.differ(is_hiring.load(), 0), present)
    b.return_if(b.differ(is_hiring.swap(1, Order.ACQUIRE), 0), present)
    cpu(b).prepare_atomics()
    with b.loop(count.load(), wanted) as number:
        b.return_if(~start_worker(b, number), number)
        count.store(number + 1, Order.RELEASE)
    is_hiring.store(0, Order.RELEASE)
    return b.coerce(count.load(Order.ACQUIRE))


@routine
def start_worker(b: Code, number: Int) -> Flag:
    nbytes = -(-ctypes.sizeof(Worker) // LINE) * LINE
    worker = Ref(b, Worker, system(b).allocate(nbytes, LINE))
    b.return_if(b.is_null(worker), False)
    libc.memset(b, worker, 0, nbytes)
    worker.number = number
    system(b).prepare(worker.bed)
    BOARD(b).workers[number] = worker
    return system(b).start_thread(live, worker, STACK_BYTES)


@routine
def live(b: Code, worker: Ref[Worker]) -> Pointer:
    cpu(b).swap_float_mode(cpu(b).default_float_mode)
    with b.repeat():
        slot = await_job(b, worker)
        ticket = board.new_ticket(b, worker, slot)
        with b.when(b.differ(ticket, 0)):
            member = shares.join(b, BOARD(b).jobs[slot], ticket, worker)
            with b.when(shares.work(b, member)):
                worker.served[slot] = ticket
    return b.coerce(None)


@routine
def await_job(b: Code, worker: Ref[Worker]) -> Int:
    """Spins, and then sleeps, until a slot has a new ticket for the worker. Gives that slot."""
    slot, spins, since = variable(b, 0), variable(b, 0), variable(b, 0)
    with b.repeat():
        slot.value = board.slot_to_serve(b, worker)
        b.break_if(slot.value >= 0)
        with b.when(board.spin(b, spins)):
            time = system(b).now()
            since.value = b.select(b.equal(since.value, 0), time, since.value)
            is_in_run = b.differ(BOARD(b).taken.load(), 0)
            patience = b.select(is_in_run, PATIENCE_IN_A_RUN, PATIENCE_BETWEEN_RUNS)
            with b.when(time - since.value >= patience):
                board.sleep(b, worker)
                spins.value, since.value = 0, 0
    return b.coerce(slot.value)
