"""The entry function of `runtime.abi`: checks the call, walks the schedule, describes outputs."""

import ctypes
from collections.abc import Iterator

from tilewright.bufferize.schedule import Schedule
from tilewright.codegen.context import Field, RunContext
from tilewright.codegen.launcher import Launcher
from tilewright.codegen.steps import StepEmitter
from tilewright.codegen.units import Units
from tilewright.errors import UnsupportedError
from tilewright.ir.caches import PAGED
from tilewright.ir.dtypes import I32, I64
from tilewright.ir.graph import TensorType
from tilewright.ir.origins import Origins
from tilewright.ir.program import Program
from tilewright.ir.sizes import MAX_SIZE, Size, Symbol
from tilewright.kernels.blocks import THREADS
from tilewright.runtime.abi import DTYPE_CODES, MAX_RANK, Status, Tensor
from tilewright.vector.builder import Values
from tilewright.vector.ir import INDEX, POINTER, STATUS, Function, Type, Value
from tilewright.vector.symbolic import SizeBuilder

ENTRY = "tilewright_entry"


def emit_entry(program: Program, schedule: Schedule, units: Units) -> Function:
    """`units` hold every kernel of the schedule."""
    b = SizeBuilder({}, ENTRY, [POINTER] * 4)
    b.function.exported = b.function.cold = True
    context_address, weights, inputs, outputs = b.arguments
    context = RunContext(b, context_address, units.target.system, program.guards)
    b.sizes[THREADS] = context.threads
    if program.interface.state:
        b.sizes[PAGED] = context.is_paged

    origins = Origins(program)
    launcher = Launcher(context, weights, units.launches, origins)
    emitter = StepEmitter(context, launcher, weights, origins)
    context.require_fields(inputs, list(_fixed_fields(program)))
    bound_by: dict[Symbol, str] = {}
    data = [
        _accept(context, b.offset(inputs, i * ctypes.sizeof(Tensor)), name, declared, bound_by)
        for i, (name, declared) in enumerate(program.inputs.items())
    ]
    for name, address in zip(program.inputs, data, strict=True):
        if name in program.lengths:
            _accept_lengths(context, address, name, program, bound_by)
    blocks = emitter.run(schedule, data)
    results = zip(program.output_names, program.graph.outputs, blocks, strict=True)
    for i, (name, node, block) in enumerate(results):
        if node.rank > MAX_RANK:
            raise UnsupportedError(
                f"output '{name}' has rank {node.rank}, and the limit is {MAX_RANK}"
            )
        _describe(b, b.offset(outputs, i * ctypes.sizeof(Tensor)), node.type, block)
    b.finish(b.constant(Status.OK, STATUS))
    return b.function


def _fixed_fields(program: Program) -> Iterator[Field]:
    for i, (name, declared) in enumerate(program.inputs.items()):
        start, subject, dtype = i * ctypes.sizeof(Tensor), f"input '{name}'", declared.dtype.name
        right = f"but must be {declared}"
        yield Field(
            start + Tensor.dtype.offset, 4, DTYPE_CODES[dtype], f"{subject} must be {dtype}"
        )
        yield Field(
            start + Tensor.rank.offset, 4, declared.rank, f"{subject} has rank <0>, {right}"
        )
        for axis, size in enumerate(declared.shape):
            if isinstance(size, int):
                problem = f"{subject} has size <0> on axis {axis}, {right}"
                yield Field(start + Tensor.sizes.offset + 8 * axis, 8, size, problem)


def _accept(
    context: RunContext, tensor: Value, name: str, declared: TensorType, bound_by: dict[Symbol, str]
) -> Value:
    """Checks one input's symbolic sizes, binds the new ones, and gives the address of its data."""
    b, subject = context.b, f"input '{name}'"
    for axis, size in enumerate(declared.shape):
        if isinstance(size, int):
            continue
        given = b.load(INDEX, b.offset(tensor, Tensor.sizes.offset + 8 * axis))
        problem = f"{subject} has size <0> on axis {axis}"
        if isinstance(size, Symbol) and size not in bound_by:
            b.sizes[size], bound_by[size] = given, name
            wrong, problem = (given < 0) | (given > MAX_SIZE), f"{problem}; the limit is {MAX_SIZE}"
        else:
            wrong = b.compare("ne", given, b.size(size))
            reason = (
                f"{size} is <1> in '{bound_by[size]}'"
                if isinstance(size, Symbol)
                else f"must be {declared}"
            )
            problem = f"{problem}, but {reason}"
        context.refuse_if(wrong, problem, [given, b.size(size)])
    return b.load(POINTER, b.offset(tensor, Tensor.data.offset))


def _accept_lengths(
    context: RunContext, lengths: Value, name: str, program: Program, bound_by: dict[Symbol, str]
) -> None:
    """Binds a size at the start, as an axis would, so that the workspace can be planned by it."""
    b, symbol, (items,) = context.b, program.lengths[name], program.inputs[name].shape

    def widen(item: Size, ends: Values) -> Values:
        length = b.load(INDEX, b.at(lengths, item, I64))
        return [b.min(ends[0], length), b.max(ends[1], length)]

    least, most = b.fold_each(items, [b.constant(MAX_SIZE), b.constant(0)], widen)
    if symbol not in bound_by:
        b.sizes[symbol], bound_by[symbol] = b.min(most, MAX_SIZE), name
    size = b.size(symbol)
    odd = b.select(least < size, least, most)
    problem = f"input '{name}' holds <0>, but {symbol} is <1> in '{bound_by[symbol]}'"
    context.refuse_if(b.compare("ne", odd, size), problem, [odd, size])


def _describe(b: SizeBuilder, tensor: Value, type: TensorType, data: Value) -> None:
    b.store(data, b.offset(tensor, Tensor.data.offset))
    b.store(
        b.constant(DTYPE_CODES[type.dtype.name], Type(I32)), b.offset(tensor, Tensor.dtype.offset)
    )
    b.store(b.constant(type.rank, Type(I32)), b.offset(tensor, Tensor.rank.offset))
    for axis, size in enumerate(type.shape):
        b.store(b.size(size), b.offset(b.offset(tensor, Tensor.sizes.offset), axis, I64))
