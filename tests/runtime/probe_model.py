"""A model that lets tests steer the runtime, written in the runtime's own language.

Its input is a `Plan`, as i64[5]. Its output is a `Row` for each task, as i64[tasks, 4].
"""

import ctypes

from tilewright.ir.dtypes import F64, I64
from tilewright.runtime.abi import DTYPE_CODES, Context, Status, Tensor
from tilewright.runtimegen import libc
from tilewright.runtimegen.language import (
    AtomicWord,
    Code,
    Int,
    Int32,
    Pointer,
    Ref,
    Runtime,
    local,
    routine,
    write_runtime,
)
from tilewright.vector.ir import POINTER, STATUS

SMALLEST_NORMAL = 1 << 52


class Plan(ctypes.Structure):
    _fields_ = (
        ("tasks", ctypes.c_int64),
        ("launches", ctypes.c_int64),
        ("work", ctypes.c_int64),  # The steps of a task.
        ("failing", ctypes.c_int64),  # The task that fails.
        ("workspace", ctypes.c_int64),  # Bytes, which it fills and never releases.
    )


class Row(ctypes.Structure):
    _fields_ = (
        ("runs", AtomicWord),
        ("thread", ctypes.c_int64),
        ("quotient", ctypes.c_int64),  # The bits of a subnormal one.
        ("first_weight", ctypes.c_int64),
    )


class Arguments(ctypes.Structure):
    _fields_ = (
        ("launch", ctypes.c_int64),
        ("plan", ctypes.POINTER(Plan)),
        ("rows", ctypes.POINTER(Row)),
        ("weights", ctypes.POINTER(ctypes.c_int64)),
        ("dividend", AtomicWord),  # Atomic, so that LLVM keeps the loop and the division.
        ("users", ctypes.POINTER(AtomicWord)),  # How many tasks have each thread number now.
    )


@routine
def task(b: Code, arguments: Ref[Arguments], index: Int, thread: Int, run: Ref[Context]) -> Int32:
    is_number_shared = arguments.users[thread].add(1) > 0
    with b.loop(0, arguments.plan.work) as step:
        arguments.dividend.load()
        with b.when(b.equal(step & 0xFFFF, 0xFFFF)):
            status = b.call_address(run.poll, STATUS, run, thread)
            b.return_if(b.differ(status, Status.OK), status)
    arguments.users[thread].add(-1)
    row = arguments.rows[index]
    row.runs.add(1)
    row.thread, row.first_weight = thread, arguments.weights[0]
    row.quotient = b.bitcast(b.bitcast(arguments.dividend.load(), F64) / 3.0, I64)
    return b.convert(b.equal(index, arguments.plan.failing) | is_number_shared, STATUS.dtype)


@routine
def entry(
    b: Code,
    run: Ref[Context],
    weights: Pointer,
    given: Ref[Tensor],
    output: Ref[Tensor],
    *,
    takes_block,
) -> Int32:
    with b.when(b.differ(given.rank, 1)):
        run.message = "input 'plan' has rank %1$ld, not %2$ld"
        run.details[0], run.details[1] = b.convert(given.rank, I64), 1
        b.return_now(Status.BAD_INPUT)

    def filled(nbytes, byte):
        block = b.call_address(run.allocate, POINTER, run, nbytes)
        b.return_if(b.is_null(block), Status.OUT_OF_MEMORY)
        libc.memset(b, block, byte, nbytes)
        return block

    plan, arguments = Ref(b, Plan, given.data), local(b, Arguments)
    arguments.plan, arguments.weights = plan, weights if takes_block else b.load(POINTER, weights)
    arguments.dividend.store(SMALLEST_NORMAL)
    arguments.rows = output.data = filled(plan.tasks * ctypes.sizeof(Row), 0)
    arguments.users = filled(run.threads * 8, 0)
    filled(plan.workspace, -1)
    output.dtype, output.rank = DTYPE_CODES["int64"], 2
    output.sizes[0], output.sizes[1] = plan.tasks, 4
    run.message, run.details[0] = "task %1$ld failed 100%%", plan.failing
    with b.loop(0, plan.launches) as launch:
        arguments.launch = launch
        operands = run, task, arguments, plan.tasks, run.threads
        status = b.call_address(run.parallel_for, STATUS, *operands)
        b.return_if(b.differ(status, Status.OK), status)
    return Status.OK


def llvm_text(takes_block=False):
    runtime = Runtime("any", "any")
    entry.export(runtime, "probe", takes_block=takes_block)
    return write_runtime(runtime)
