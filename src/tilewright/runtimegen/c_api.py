"""The functions of a C export's header, on top of the runtime."""

import ctypes
from dataclasses import dataclass

from tilewright.errors import UnsupportedError
from tilewright.ir.dtypes import I64, U8, U32
from tilewright.runtime.abi import ALIGNMENT, MAX_RANK, Status, Tensor
from tilewright.runtime.native.records import LoadedModel
from tilewright.runtime.native.streams import NativeStream
from tilewright.runtime.threads import MAX_THREADS
from tilewright.runtimegen import heap, libc, pool, stream
from tilewright.runtimegen.context import Run
from tilewright.runtimegen.language import (
    AtomicWord,
    Code,
    Flag,
    Global,
    Int,
    Int32,
    Pointer,
    Ref,
    Runtime,
    local,
    routine,
    variable,
)
from tilewright.runtimegen.language.code import Argument
from tilewright.runtimegen.platforms import cpu, system
from tilewright.runtimegen.run import run_model
from tilewright.vector.ir import STATUS, Type, Value

MESSAGE_BYTES = 1024

_MESSAGE = Global("message", ctypes.c_char * MESSAGE_BYTES, per_thread=True)
_WATCHES_FORKS = Global("watches_forks", AtomicWord)

_NULL_ARGUMENT = "an argument is null"
_NO_MEMORY = "there is not enough memory"


@dataclass(frozen=True)
class TargetCode:
    entry: str
    features: frozenset[str]
    first_constant: int


@dataclass(frozen=True)
class Exported:
    """What the functions know about their model."""

    targets: tuple[TargetCode, ...]
    """In order of preference."""
    input_count: int
    output_count: int
    constant_count: int
    """The weights start with so many offsets. With none, the entry takes their own address."""
    weights_bytes: int
    """A positive multiple of `ALIGNMENT`."""
    checksum: tuple[int, int]
    """Of the weights: the sum of their 32-bit words, and the sum of its running values."""
    plan: bytes | None
    """That of its streams, if it has state."""


class Handle(LoadedModel):
    _fields_ = (
        ("aligned_copy", ctypes.c_void_p),  # Of misaligned weights, or null.
        ("table", ctypes.c_void_p),  # The address of each constant.
    )


class OpenStream(ctypes.Structure):
    """The header's, which its caller owns."""

    _fields_ = (("handle", ctypes.POINTER(Handle)), ("state", NativeStream))


def add_c_api(runtime: Runtime, prefix: str, model: Exported) -> None:
    create.export(runtime, f"{prefix}_create", model=model)
    run.export(runtime, f"{prefix}_run", model=model)
    free_outputs.export(runtime, f"{prefix}_free_outputs", model=model)
    destroy.export(runtime, f"{prefix}_destroy")
    error.export(runtime, f"{prefix}_error")
    if model.plan:
        stream_open.export(runtime, f"{prefix}_stream_open")
        stream_run.export(runtime, f"{prefix}_stream_run", model=model)
        run_streams.export(runtime, f"{prefix}_run_streams", model=model)
        stream_length.export(runtime, f"{prefix}_stream_length")
        stream_reset.export(runtime, f"{prefix}_stream_reset")


@routine
def create(
    b: Code,
    weights: Pointer,
    size: Int,
    threads: Int32,
    result: Ref[ctypes.c_void_p],
    *,
    model: Exported,
) -> Int32:
    _fail_if(b, b.is_null(result), Status.BAD_INPUT, _NULL_ARGUMENT)
    result.value = None
    _fail_if(b, b.is_null(weights), Status.BAD_INPUT, _NULL_ARGUMENT)
    chosen = b.convert(threads, I64)
    problem = f"threads must be from 0 to {MAX_THREADS}, not %1$ld"
    _fail_if(b, ~b.is_below(chosen, MAX_THREADS + 1), Status.BAD_INPUT, problem, chosen)
    target = _choose_target(b, model)
    problem = f"the weights have %1$ld bytes, not {model.weights_bytes}"
    _fail_if(b, b.differ(size, model.weights_bytes), Status.WRONG_WEIGHTS, problem, size)
    problem = "the weights are damaged, or are another model's"
    _fail_if(b, ~has_checksum(b, weights, model=model), Status.WRONG_WEIGHTS, problem)

    with b.when(b.equal(_WATCHES_FORKS(b).value.swap(1), 0)):
        system(b).call_in_forked_children(pool.forget_workers)
    default = b.min(b.max(system(b).count_cpus(), 1), MAX_THREADS)
    chosen = b.select(chosen > 0, chosen, default)
    with b.when(chosen > 1):  # Workers outlive the model, and so must their code.
        system(b).keep_loaded(b.coerce(_WATCHES_FORKS(b)))
    result.value = new_handle(b, weights, chosen, target, model=model)
    _fail_if(b, b.is_null(result.value), Status.OUT_OF_MEMORY, _NO_MEMORY)
    return b.constant(Status.OK, STATUS)


@routine
def run(
    b: Code, handle: Ref[Handle], inputs: Ref[Tensor], outputs: Ref[Tensor], *, model: Exported
) -> Int32:
    return run_or_clear(b, handle, None, inputs, outputs, model=model)


@routine
def free_outputs(b: Code, outputs: Ref[Tensor], *, model: Exported) -> None:
    b.return_if(b.is_null(outputs))
    with b.loop(0, model.output_count) as i:
        heap.recycle(b, outputs[i].data)
    _clear(b, outputs, model)


@routine
def destroy(b: Code, handle: Ref[Handle]) -> None:
    b.return_if(b.is_null(handle))
    heap.recycle(b, handle.aligned_copy)
    with b.when(~b.is_null(handle.heap)):
        heap.close_heap(b, handle.heap)
    libc.free(b, handle.table)
    libc.free(b, handle)


@routine
def error(b: Code) -> Pointer:
    return b.coerce(_MESSAGE(b))


@routine
def stream_open(b: Code, opened: Ref[OpenStream], handle: Ref[Handle]) -> None:
    libc.memset(b, opened, 0, ctypes.sizeof(OpenStream))
    opened.handle = handle


@routine
def stream_run(
    b: Code, opened: Ref[OpenStream], inputs: Ref[Tensor], outputs: Ref[Tensor], *, model: Exported
) -> Int32:
    _fail_if(b, b.is_null(opened), Status.BAD_INPUT, _NULL_ARGUMENT)
    return run_or_clear(b, opened.handle, opened.state, inputs, outputs, model=model)


@routine
def run_streams(
    b: Code,
    opened: Ref[ctypes.c_void_p],
    count: Int,
    inputs: Ref[Tensor],
    outputs: Ref[Tensor],
    *,
    model: Exported,
) -> Int32:
    b.return_if(b.equal(count, 0), Status.OK)
    _fail_if(b, count < 0, Status.BAD_INPUT, "there cannot be %1$ld streams", count)
    _fail_if(b, b.is_null(outputs), Status.BAD_INPUT, _NULL_ARGUMENT)
    states = libc.calloc(b, count, ctypes.sizeof(ctypes.c_void_p))
    status = check_and_run_all(b, opened, states, count, inputs, outputs, model=model)
    libc.free(b, states)
    with b.when(b.differ(status, Status.OK)), b.loop(0, count) as i:
        _clear(b, outputs[i * model.output_count], model)
    return status


@routine
def stream_length(b: Code, opened: Ref[OpenStream]) -> Int:
    return b.coerce(opened.state.length)


@routine
def stream_reset(b: Code, opened: Ref[OpenStream]) -> None:
    stream.reset(b, opened.state)


@routine
def run_or_clear(
    b: Code,
    handle: Ref[Handle],
    state: Ref[NativeStream],
    inputs: Ref[Tensor],
    outputs: Ref[Tensor],
    *,
    model: Exported,
) -> Int32:
    """`state` is null for a run that is no stream's."""
    _fail_if(b, b.is_null(outputs), Status.BAD_INPUT, _NULL_ARGUMENT)
    status = check_and_run(b, handle, state, inputs, outputs, model=model)
    with b.when(b.differ(status, Status.OK)):
        _clear(b, outputs, model)
    return status


@routine
def check_and_run(
    b: Code,
    handle: Ref[Handle],
    state: Ref[NativeStream],
    inputs: Ref[Tensor],
    outputs: Ref[Tensor],
    *,
    model: Exported,
) -> Int32:
    _fail_if(b, b.is_null(handle), Status.BAD_INPUT, _NULL_ARGUMENT)
    count = b.constant(model.input_count)
    if model.plan:
        count = b.select(b.is_null(state), count, handle.plan.input_count)
    _check_inputs(b, inputs, count)
    call = libc.zeroed_local(b, Run)

    def plain() -> list[Value]:
        return [run_model(b, call, handle, inputs, outputs)]

    def streamed() -> list[Value]:
        status = stream.step(b, call, handle, state, inputs, outputs)
        stream.finish(b, state, handle.plan, b.convert(b.equal(status, Status.OK), I64))
        return [status]

    (status,) = b.branch(b.is_null(state), plain, streamed) if model.plan else plain()
    return explained(b, call, status, 0)


@routine
def check_and_run_all(
    b: Code,
    opened: Ref[ctypes.c_void_p],
    states: Ref[ctypes.c_void_p],
    count: Int,
    inputs: Ref[Tensor],
    outputs: Ref[Tensor],
    *,
    model: Exported,
) -> Int32:
    """`states` is room for an address for each stream, or null."""
    _fail_if(b, b.is_null(opened), Status.BAD_INPUT, _NULL_ARGUMENT)
    _fail_if(b, b.is_null(states), Status.OUT_OF_MEMORY, _NO_MEMORY)
    first = Ref(b, OpenStream, opened[0])
    with b.loop(0, count) as i:
        each = Ref(b, OpenStream, opened[i])
        _fail_if(b, b.is_null(each), Status.BAD_INPUT, "stream %1$ld is null", i)
        _fail_if(b, b.is_null(each.handle), Status.BAD_INPUT, "stream %1$ld has no model", i)
        problem = "stream %1$ld belongs to another model than stream 0"
        _fail_if(b, b.differ(each.handle, first.handle), Status.BAD_INPUT, problem, i)
        with b.loop(0, i) as earlier:
            is_repeated = b.equal(opened[earlier], each)
            _fail_if(b, is_repeated, Status.BAD_INPUT, "stream %1$ld is given twice", earlier)
        states[i] = each.state
    handle, call, culprit = first.handle, libc.zeroed_local(b, Run), local(b, ctypes.c_int64)
    _check_inputs(b, inputs, count * handle.plan.input_count)
    status = stream.step_all(b, call, handle, states, count, inputs, outputs, culprit)
    stream.finish_all(b, states, handle.plan, count, b.convert(b.equal(status, Status.OK), I64))
    b.return_if(b.equal(status, Status.OK), status)
    return explained(b, call, status, report(b, "stream %1$ld: ", culprit.value, 0, 0))


def _check_inputs(b: Code, inputs: Ref[Tensor], count: Value) -> None:
    with b.loop(0, count) as i:
        _fail_if(b, b.is_null(inputs), Status.BAD_INPUT, _NULL_ARGUMENT)
        problem = "input %1$ld has a negative size, or elements at null"
        _fail_if(b, ~is_sound(b, inputs[i]), Status.BAD_INPUT, problem, i)


@routine
def explained(b: Code, call: Ref[Run], status: Int32, kept: Int) -> Int32:
    """Reports any failure. A fault in the inputs follows the `kept` bytes of the message."""
    b.return_if(b.equal(status, Status.OK), status)
    _fail_if(b, b.equal(status, Status.OUT_OF_MEMORY), Status.OUT_OF_MEMORY, _NO_MEMORY)
    _fail_if(b, b.equal(status, Status.CANCELLED), Status.CANCELLED, "the run was stopped")
    report(b, call.message, call.details[0], call.details[1], kept)
    return status


@routine
def is_sound(b: Code, tensor: Ref[Tensor]) -> Flag:
    """Whether a tensor could be an array at all. The entry checks that it is the one it expects."""
    least = variable(b, 1)
    with b.loop(0, b.min(b.convert(tensor.rank, I64), MAX_RANK)) as axis:
        least.value = b.min(least.value, tensor.sizes[axis])
    return b.select(b.is_null(tensor.data), b.equal(least.value, 0), least.value >= 0)


@routine
def has_checksum(b: Code, weights: Pointer, *, model: Exported) -> Flag:
    total, totals, word = variable(b, 0), variable(b, 0), variable(b, b.constant(0, STATUS.of(U32)))
    with b.loop(0, model.weights_bytes, 4) as offset:
        libc.memcpy(b, word, b.offset(weights, offset), 4)  # They may be misaligned.
        total.value += b.convert(word.value, I64)
        totals.value += total.value
    return b.equal(total.value, model.checksum[0]) & b.equal(totals.value, model.checksum[1])


@routine
def new_handle(
    b: Code, weights: Pointer, threads: Int, target: Int, *, model: Exported
) -> Ref[Handle]:
    """Null if there is no memory."""
    handle = libc.new(b, Handle)
    b.return_if(b.is_null(handle), None)

    def require(address: Argument) -> None:
        with b.when(b.is_null(address)):
            destroy(b, handle)
            b.return_now(None)

    handle.weights = weights
    handle.input_count, handle.output_count = model.input_count, model.output_count
    handle.threads, handle.parallel_for = threads, pool.parallel_for
    handle.plan = b.data(model.plan) if model.plan else None
    handle.heap = heap.open_heap(b)
    require(handle.heap)
    with b.when(b.differ(b.as_integer(weights) & (ALIGNMENT - 1), 0)):
        block = heap.new_block(b, handle.heap, model.weights_bytes)
        require(block)
        handle.weights = handle.aligned_copy = heap.data_of(b, block)
        libc.memcpy(b, handle.weights, weights, model.weights_bytes)
    if model.constant_count:
        handle.table = libc.calloc(b, model.constant_count, ctypes.sizeof(ctypes.c_void_p))
        require(handle.table)
        with b.loop(0, model.constant_count) as i:
            offset = b.load(Type(I64), b.offset(handle.weights, i, I64))
            b.store(b.offset(handle.weights, offset), b.offset(handle.table, i, I64))
        handle.weights = handle.table
    for number, code in enumerate(model.targets):
        with b.when(b.equal(target, number)):
            handle.entry = b.imported(code.entry)
            handle.weights = b.offset(handle.weights, code.first_constant, I64)
    return handle


@routine
def report(b: Code, template: Pointer, first: Int, second: Int, kept: Int) -> Int:
    """Sets this thread's message, from a format of `abi.Context`. Windows' `printf` cannot.

    So many bytes of the last message are `kept` before it. Gives the length of the whole.
    """
    message, at, length = b.coerce(_MESSAGE(b)), variable(b, 0), variable(b, kept)

    def character(place: int) -> Value:
        return b.load(Type(U8), b.offset(template, at.value + place))

    with b.repeat_while(lambda: b.differ(character(0), 0) & (length.value < MESSAGE_BYTES - 24)):
        end, is_escape = b.offset(message, length.value), b.equal(character(0), ord("%"))
        is_number = is_escape & b.differ(character(1), ord("%"))
        with b.when(is_number):
            number = b.select(b.equal(character(1), ord("1")), first, second)
            length.value += b.convert(libc.snprintf(b, end, 24, "%lld", number), I64)
            at.value += len("%1$ld")
        with b.when(~is_number):
            b.store(character(0), end)
            length.value += 1
            at.value += b.convert(is_escape, I64) + 1
    b.store(b.constant(0, Type(U8)), b.offset(message, length.value))
    return b.coerce(length.value)


def _choose_target(b: Code, model: Exported) -> Value:
    """The number of the first that the CPU runs. With none, the caller fails."""
    chosen = variable(b, 0)
    for number, code in enumerate(model.targets):
        for feature in sorted(code.features):
            if feature not in cpu(b).features:
                raise UnsupportedError(f"a C export cannot check for the CPU feature '{feature}'")
            with b.when(b.equal(chosen.value, number)):
                is_missing = ~cpu(b).has_feature(feature)
                if number == len(model.targets) - 1:
                    problem = f"the model needs {feature}, which this CPU lacks"
                    _fail_if(b, is_missing, Status.WRONG_CPU, problem)
                chosen.value += b.convert(is_missing, I64)
    return b.coerce(chosen.value)


def _fail_if(b: Code, condition: Value, status: Status, problem: str, detail: Argument = 0) -> None:
    with b.when(condition):
        report(b, problem, detail, 0, 0)
        b.return_now(status)


def _clear(b: Code, outputs: Ref[Tensor], model: Exported) -> None:
    libc.memset(b, outputs, 0, model.output_count * ctypes.sizeof(Tensor))
