"""The runtime as Python calls it: NumPy arrays in and out, timeouts and signals.

Describing and wrapping the arrays here takes a tenth of the time that it takes through ctypes, and
leaves no moment at which an interrupt could lose an output. It uses the stable ABIs of CPython and
NumPy only.
"""

import ctypes

from tilewright.ir.dtypes import I64
from tilewright.runtime.abi import MAX_RANK, Status, Tensor
from tilewright.runtime.native.records import Binding, Controls, Functions
from tilewright.runtime.native.streams import NativeStream
from tilewright.runtimegen import heap, libc, moves, pool, stream
from tilewright.runtimegen.context import Run
from tilewright.runtimegen.language import (
    CFunction,
    Code,
    Flag,
    Int,
    Int32,
    Pointer,
    Ref,
    local,
    routine,
    variable,
)
from tilewright.runtimegen.platforms import system
from tilewright.runtimegen.platforms.x86 import try_amx
from tilewright.runtimegen.profile import recording_for, rehearsed_entry, rehearsing_for
from tilewright.runtimegen.run import run_model
from tilewright.vector.ir import STATUS, Value

_release_gil = CFunction("PyEval_SaveThread", Pointer)
_take_gil = CFunction("PyEval_RestoreThread", None, Pointer)
_check_signals = CFunction("PyErr_CheckSignals", Int32)
_call_object = CFunction("PyObject_CallNoArgs", Pointer, Pointer)
_is_true = CFunction("PyObject_IsTrue", Int32, Pointer)
_exception = CFunction("PyErr_Occurred", Pointer)
_clear_exception = CFunction("PyErr_Clear", None)
_hold = CFunction("Py_IncRef", None, Pointer)
_drop = CFunction("Py_DecRef", None, Pointer)
_build_value = CFunction("Py_BuildValue", Pointer, Pointer, ...)
_list_item = CFunction("PyList_GetItem", Pointer, Pointer, Int)
_new_tuple = CFunction("PyTuple_New", Pointer, Int)
_tuple_item = CFunction("PyTuple_GetItem", Pointer, Pointer, Int)
_set_tuple_item = CFunction("PyTuple_SetItem", Int32, Pointer, Int, Pointer)
_new_capsule = CFunction("PyCapsule_New", Pointer, Pointer, Pointer, Pointer)
_open_capsule = CFunction("PyCapsule_GetPointer", Pointer, Pointer, Pointer)
_set_base = CFunction("PyArray_SetBaseObject", Int32, Pointer, Pointer)
_new_array = CFunction(
    "PyArray_NewFromDescr",
    Pointer,
    Pointer,
    Pointer,
    Int32,
    Pointer,
    Pointer,
    Pointer,
    Int32,
    Pointer,
)

_NPY_ARRAY_CARRAY = 0x501


class Array(ctypes.Structure):
    """What follows the header of a Python object in a NumPy array."""

    _fields_ = (("data", ctypes.c_void_p), ("rank", ctypes.c_int32), ("sizes", ctypes.c_void_p))


class PythonRun(Run):
    _fields_ = (
        ("deadline", ctypes.c_int64),
        ("signal_interval", ctypes.c_int64),
        ("thread_state", ctypes.c_void_p),  # Python's.
        ("should_stop", ctypes.c_void_p),
    )


@routine
def list_functions(b: Code, functions: Ref[Functions]) -> None:
    functions.open_heap, functions.close_heap = heap.open_heap, heap.close_heap
    functions.parallel_for, functions.recording_for = pool.parallel_for, recording_for
    functions.rehearsed_entry, functions.rehearsing_for = rehearsed_entry, rehearsing_for
    functions.forget_workers, functions.count_cpus = pool.forget_workers, count_cpus
    functions.run, functions.run_streams = run, run_streams
    functions.copy_by_shares = copy_by_shares
    stream.list_functions(functions.stream)
    if (b.runtime.architecture, b.runtime.system) == ("x86-64", "linux"):
        functions.try_amx = try_amx


@routine
def copy_by_shares(b: Code, to: Pointer, source: Pointer, nbytes: Int, threads: Int) -> None:
    own = libc.zeroed_local(b, Run)
    own.threads, own.parallel_for = threads, pool.parallel_for
    moves.copy(b, own, to, source, 1, nbytes, nbytes)
    pool.leave(b, own)


@routine
def count_cpus(b: Code) -> Int:
    return system(b).count_cpus()


@routine
def run(
    b: Code,
    binding: Ref[Binding],
    arrays: Pointer,
    timeout: Int,
    signal_interval: Int,
    controls: Ref[Controls],
    state: Ref[NativeStream],
) -> Pointer:
    """Runs a model on a list of contiguous, aligned arrays of the right dtypes.

    It is entered with the GIL, and releases it for the run. Times are in nanoseconds. Returns a
    tuple of arrays, or the list [status, check, message, detail, detail], or null with the
    exception that a signal handler or `should_stop` raised. `controls` may be null.
    So is `state`, if the model has none. Otherwise the caller has yet to `finish` the call.
    """
    inputs, outputs = (local(b, Tensor, n) for n in (binding.array_count, binding.output_count))
    describe_inputs(b, binding, arrays, inputs, 1)
    call = _begin(b, timeout, signal_interval, controls)
    (status,) = b.branch(
        b.is_null(state),
        lambda: [run_model(b, call, binding, inputs, outputs)],
        lambda: [stream.step(b, call, binding, state, inputs, outputs)],
    )
    return end(b, call, binding, status, outputs, 1)


@routine
def run_streams(
    b: Code,
    binding: Ref[Binding],
    arrays: Pointer,
    timeout: Int,
    signal_interval: Int,
    controls: Ref[Controls],
    streams: Pointer,
    count: Int,
) -> Pointer:
    """As `run`. The arrays and the results of each stream follow those of the one before."""
    each = binding.array_count + binding.output_count
    inputs = Ref(b, Tensor, libc.calloc(b, count * each, ctypes.sizeof(Tensor)))
    outputs = inputs[count * binding.array_count]
    status = variable(b, b.constant(Status.OUT_OF_MEMORY, STATUS))
    with b.when(~b.is_null(inputs)):
        describe_inputs(b, binding, arrays, inputs, count)
    call, culprit = _begin(b, timeout, signal_interval, controls), local(b, ctypes.c_int64)
    with b.when(~b.is_null(inputs)):
        status.value = stream.step_all(b, call, binding, streams, count, inputs, outputs, culprit)
    results = end(b, call, binding, status.value, outputs, count)
    libc.free(b, inputs)
    return results


@routine
def describe_inputs(
    b: Code, binding: Ref[Binding], arrays: Pointer, inputs: Ref[Tensor], calls: Int
) -> None:
    with b.loop(0, calls) as call, b.loop(0, binding.array_count) as i:
        place = call * binding.array_count + i
        array = Ref(b, Array, b.offset(_list_item(b, arrays, place), binding.object_header))
        tensor = inputs[place]
        tensor.data, tensor.dtype, tensor.rank = array.data, binding.input_codes[i], array.rank
        axes = b.min(b.convert(array.rank, I64), MAX_RANK)  # The entry refuses any higher rank.
        libc.memcpy(b, tensor.sizes, array.sizes, axes * 8)


def _begin(b: Code, timeout: Value, interval: Value, controls: Ref[Controls]) -> Ref[PythonRun]:
    """Releases the GIL, until `end`."""
    call, time = libc.zeroed_local(b, PythonRun), system(b).now()
    call.deadline, call.signal_interval, call.on_alarm = time + timeout, interval, on_alarm
    with b.when(~b.is_null(controls)):
        call.should_stop = controls.should_stop
        call.flushes_subnormals = controls.flushes_subnormals
        call.run_number, call.seed = controls.run_number, controls.seed
    _set_alarm(b, call, time)
    call.thread_state = _release_gil(b)
    return call


@routine
def end(
    b: Code,
    call: Ref[PythonRun],
    binding: Ref[Binding],
    outcome: Int32,
    outputs: Ref[Tensor],
    calls: Int,
) -> Pointer:
    status = variable(b, outcome)
    _take_gil(b, call.thread_state)
    with b.when(b.equal(status.value, Status.OK)):
        results = wrap_outputs(b, binding, outputs, calls)
        b.return_if(~b.is_null(results), results)
        _clear_exception(b)
        status.value = Status.OUT_OF_MEMORY
    b.return_if(~b.is_null(_exception(b)), None)
    failure = status.value, call.check, call.message, call.details[0], call.details[1]
    return _build_value(b, "[iLyLL]", *failure)


def _set_alarm(b: Code, call: Ref[PythonRun], time: Value) -> None:
    call.alarm = b.min(call.deadline, time + call.signal_interval)


@routine
def on_alarm(b: Code, call: Ref[PythonRun], time: Int) -> Flag:
    """Cancels at the deadline.

    Before it, lets Python run its signal handlers, and cancels if one raises, as Ctrl-C's does,
    or if `should_stop` says so.
    """
    b.return_if(time >= call.deadline, True)
    _take_gil(b, call.thread_state)
    stops = should_stop(b, call)
    _release_gil(b)
    with b.when(~stops):
        _set_alarm(b, call, system(b).now())
    return stops


@routine
def should_stop(b: Code, call: Ref[PythonRun]) -> Flag:
    b.return_if(b.differ(_check_signals(b), 0), True)
    b.return_if(b.is_null(call.should_stop), False)
    answer = _call_object(b, call.should_stop)
    b.return_if(b.is_null(answer), True)
    truth = _is_true(b, answer)
    _drop(b, answer)
    return b.differ(truth, 0)


@routine
def wrap_outputs(b: Code, binding: Ref[Binding], tensors: Ref[Tensor], calls: Int) -> Pointer:
    """A tuple of arrays that own the outputs. On failure, null, with every output recycled."""
    results = variable(b, _new_tuple(b, calls * binding.result_count))
    with b.loop(0, calls) as call, b.loop(0, binding.result_count) as i:
        tensor = tensors[call * binding.output_count + i]
        array = wrap_tensor(b, tensor, _tuple_item(b, binding.output_dtypes, i))
        with b.when(b.is_null(array) | b.is_null(results.value)):
            _drop(b, array)
            _drop(b, results.value)
            results.value = None
        with b.when(~b.is_null(results.value)):
            _set_tuple_item(b, results.value, call * binding.result_count + i, array)
    return b.coerce(results.value)


@routine
def wrap_tensor(b: Code, tensor: Ref[Tensor], dtype: Pointer) -> Pointer:
    """An array whose base is a capsule that recycles the data. On failure, null, and it has."""
    owner = _new_capsule(b, tensor.data, None, recycle_capsule)
    with b.when(b.is_null(owner)):
        heap.recycle(b, tensor.data)
        b.return_now(None)
    _hold(b, dtype)
    kind, rank, sizes = b.imported("PyArray_Type"), tensor.rank, tensor.sizes
    array = _new_array(b, kind, dtype, rank, sizes, None, tensor.data, _NPY_ARRAY_CARRAY, None)
    with b.when(b.is_null(array)):
        _drop(b, owner)
        b.return_now(None)
    _set_base(b, array, owner)
    return array


@routine
def recycle_capsule(b: Code, capsule: Pointer) -> None:
    heap.recycle(b, _open_capsule(b, capsule, None))
