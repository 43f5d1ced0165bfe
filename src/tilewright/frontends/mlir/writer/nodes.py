"""How each op is printed."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from tilewright.frontends.mlir.writer import scalars
from tilewright.frontends.mlir.writer.text import (
    Function,
    Value,
    element_type,
    joined,
    tensor_type,
)
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.composites import Conv, Softmax
from tilewright.ir.dtypes import FLOATS, SIGNED
from tilewright.ir.folding import scalar_of
from tilewright.ir.graph import Node, Op, TensorType
from tilewright.ir.indexing import matching_runs
from tilewright.ir.sizes import Shape, Size, Symbol, known_le, product

Kind = TypeVar("Kind", bound=Op)
Writer: TypeAlias = Callable[[Function, Kind, Node], Value | None]

WRITERS: dict[type[Op], Callable[[Function, Node], None]] = {ops.Constant: lambda f, node: None}
"""Constants are printed where they are first used."""

_NAMED_FOR_INTEGERS = {fn.ADD, fn.SUB, fn.MUL, fn.SELECT}
_NAMED_FOR_SIGNED = {*_NAMED_FOR_INTEGERS, fn.MAX, fn.MIN}
_NAMED_FOR_FLOATS = {
    *_NAMED_FOR_SIGNED,
    *(fn.ABS, fn.CEIL, fn.DIV, fn.ERF, fn.EXP, fn.FLOOR, fn.LOG, fn.NEG, fn.POW, fn.SQRT, fn.TANH),
}

CONVOLUTIONS = {3: "conv_1d_nwc_wcf", 4: "conv_2d_nhwc_hwcf", 5: "conv_3d_ndhwc_dhwcf"}
"""By the rank of the image."""


def writes(kind: type[Kind]) -> Callable[[Writer[Kind]], Writer[Kind]]:
    def register(writer: Writer[Kind]) -> Writer[Kind]:
        def write(f: Function, node: Node) -> None:
            op: Any = node.op
            is_empty = 0 in node.shape and not op.binds
            if value := f.empty(node.type) if is_empty else writer(f, op, node):
                f.values[node] = value

        WRITERS[kind] = write
        return writer

    return register


@writes(ops.Sizes)
def sizes(f: Function, op: ops.Sizes, node: Node) -> Value:
    elements, type = joined(f.as_i64(f.size(size)) for size in op.values), tensor_type(node.type)
    return f.emit(f"tensor.from_elements {elements} : {type}", type)


@writes(ops.Iota)
def iota(f: Function, op: ops.Iota, node: Node) -> Value:
    return f.generic([], node.type, lambda: f.as_i64(f.position(0)))


@writes(ops.BindSize)
def bind_size(f: Function, op: ops.BindSize, node: Node) -> None:
    f.symbols[op.symbol] = f.converted("arith.index_cast", f.element(node.operands[0]), "index")


@writes(ops.Elementwise)
def elementwise(f: Function, op: ops.Elementwise, node: Node) -> Value:
    function, dtype = op.function, node.operands[-1].dtype
    named = _NAMED_FOR_SIGNED if dtype in SIGNED else _NAMED_FOR_INTEGERS
    if function not in (_NAMED_FOR_FLOATS if dtype in FLOATS else named):
        return f.generic(
            node.operands, node.type, lambda *xs: scalars.compute(f, function, dtype, *xs)
        )
    name = f"linalg.{function.name}{'f' if function in (fn.NEG, fn.POW) else ''}"
    return f.named(name, [f[x] for x in node.operands], f.empty(node.type))


@writes(ops.Cast)
def cast(f: Function, op: ops.Cast, node: Node) -> Value:
    (x,) = node.operands
    if element_type(x.dtype) == element_type(op.dtype):
        return f[x]
    return f.generic([x], node.type, lambda value: scalars.cast(f, value, x.dtype, op.dtype))


@writes(ops.Bitcast)
def bitcast(f: Function, op: ops.Bitcast, node: Node) -> Value:
    type = element_type(op.dtype)
    return f.generic(node.operands, node.type, lambda x: f.converted("arith.bitcast", x, type))


@writes(ops.Transpose)
def transpose(f: Function, op: ops.Transpose, node: Node) -> Value:
    clause = f"permutation = {list(op.permutation)}"
    return f.named("linalg.transpose", [f[node.operands[0]]], f.empty(node.type), clause)


def _groups(runs: Sequence[slice]) -> list[list[int]]:
    return [list(range(run.start, run.stop)) for run in runs]


def _reshaped(f: Function, x: Value, old: TensorType, shape: Shape) -> Value:
    """A collapse and an expansion where the sizes allow, and otherwise `tensor.reshape`."""
    type = tensor_type(TensorType(old.dtype, shape))
    if old.count != product(shape):
        sizes = f"tensor<{len(shape)}xindex>"
        target = f.emit(f"tensor.from_elements {joined(map(f.size, shape))} : {sizes}", sizes)
        return f.emit(f"tensor.reshape {x}({target}) : ({x.type}, {sizes}) -> {type}", type)
    runs = matching_runs(old.shape, shape) if old.shape and shape else ()
    if len(runs) < old.rank:
        common = tensor_type(
            TensorType(old.dtype, tuple(product(old.shape[run]) for run, _ in runs))
        )
        groups = _groups([run for run, _ in runs])
        x = f.emit(f"tensor.collapse_shape {x} {groups} : {x.type} into {common}", common)
    if len(runs) < len(shape):
        expansion = f"{_groups([run for _, run in runs])} output_shape {f.mixed(shape)}"
        x = f.emit(f"tensor.expand_shape {x} {expansion} : {x.type} into {type}", type)
    return x


@writes(ops.Reshape)
def reshape(f: Function, op: ops.Reshape, node: Node) -> Value:
    (x,) = node.operands
    return _reshaped(f, f[x], x.type, op.shape)


def indexed_view(f: Function, op: ops.View, node: Node) -> Value:
    """Any view, element by element."""
    (x,) = node.operands
    source = f[x]
    loops = [Symbol(f"loop{axis}", size) for axis, size in enumerate(node.shape)]

    def element() -> Value:
        f.symbols |= {loop: f.position(axis) for axis, loop in enumerate(loops)}
        index = op.source_index(tuple(loops), x.shape)
        return f.extract(source, [f.size(position) for position in index], x.dtype)

    return f.generic([], node.type, element)


writes(ops.Windows)(indexed_view)


@writes(ops.Broadcast)
def broadcast(f: Function, op: ops.Broadcast, node: Node) -> Value:
    (x,) = node.operands
    if (value := scalar_of(x)) is not None:
        return f.splat(node.type, value)
    if [size for size in x.shape if size != 1] == [size for size in op.shape if size != 1]:
        return _reshaped(f, f[x], x.type, op.shape)
    kept = [(axis, size) for axis, size in zip(op.axes, x.shape, strict=True) if size != 1]
    if any(size != op.shape[axis] for axis, size in kept):  # It stretches only if it is 1.
        return indexed_view(f, op, node)
    source = _reshaped(f, f[x], x.type, tuple(size for _, size in kept))
    added = [axis for axis in range(node.rank) if axis not in dict(kept)]
    return f.named("linalg.broadcast", [source], f.empty(node.type), f"dimensions = {added}")


@writes(ops.Slice)
def slice_(f: Function, op: ops.Slice, node: Node) -> Value:
    if not all(known_le(1, step) for step in op.steps):
        return indexed_view(f, op, node)
    x, type = f[node.operands[0]], tensor_type(node.type)
    ranges = " ".join(map(f.mixed, (op.starts, op.shape, op.steps)))
    return f.emit(f"tensor.extract_slice {x}{ranges} : {x.type} to {type}", type)


@writes(ops.Concat)
def concat(f: Function, op: ops.Concat, node: Node) -> Value:
    parts, type = [f[x] for x in node.operands], tensor_type(node.type)
    signature = f"({joined(x.type for x in parts)}) -> {type}"
    return f.emit(f"tensor.concat dim({op.axis}) {joined(parts)} : {signature}", type)


@writes(ops.Pad)
def pad(f: Function, op: ops.Pad, node: Node) -> Value:
    x, fill, type = f[node.operands[0]], f.element(node.operands[1]), tensor_type(node.type)
    opening = f"tensor.pad {x} low{f.mixed(op.before)} high{f.mixed(op.after)}"
    return f.with_region(
        opening, ["index"] * node.rank, lambda *_: fill, f": {x.type} to {type}", type
    )


@writes(ops.Gather)
def gather(f: Function, op: ops.Gather, node: Node) -> Value:
    data, *indices = node.operands
    source, zero, limits = f[data], f.size(0), [f.size(size) for size in data.shape]
    loops = [_iota_axis(x, size) for x, size in zip(indices, data.shape, strict=True)]

    def checked(value: Value, limit: Value) -> Value:
        index = f.converted("arith.index_cast", value, "index")
        wrapped = f.apply("arith.addi", index, limit)
        index = f.apply("arith.select", f.compare("slt", index, zero), wrapped, index)
        f.require(f.compare("ult", index, limit), "an index is out of range")
        return index

    def element(*values: Value) -> Value:
        given = iter(values)
        index = [
            checked(next(given), limit) if loop is None else f.position(loop)
            for loop, limit in zip(loops, limits, strict=True)
        ]
        return f.extract(source, index, data.dtype)

    computed = [x for x, loop in zip(indices, loops, strict=True) if loop is None]
    return f.generic(computed, node.type, element)


def _iota_axis(index: Node, limit: Size) -> int | None:
    """The axis along which `index` counts up, if it does and stays below `limit`."""
    if isinstance(index.op, ops.Broadcast) and isinstance(iota := index.operands[0].op, ops.Iota):
        (axis,) = index.op.axes
        return axis if iota.size == index.shape[axis] and known_le(iota.size, limit) else None
    return None


@writes(ops.Reduce)
def reduce(f: Function, op: ops.Reduce, node: Node) -> Value:
    x, start = f[node.operands[0]], f.filled(node.type, op.combiner.identity(node.dtype))
    name = f"linalg.reduce {{ {scalars.op_name(op.combiner.value, node.dtype)} }}"
    return f.named(name, [x], start, f"dimensions = {list(op.axes)}")


@writes(ops.MatMul)
def matmul(f: Function, op: ops.MatMul, node: Node) -> Value:
    name = "linalg.matmul" if node.rank == 2 else "linalg.batch_matmul"
    return f.named(name, [f[x] for x in node.operands], f.filled(node.type, 0))


@writes(Conv)
def convolution(f: Function, op: Conv, node: Node) -> Value:
    steps = {"dilations": op.dilations, "strides": op.strides}
    attributes = joined(f"{k} = dense<{list(v)}> : tensor<{len(v)}xi64>" for k, v in steps.items())
    name = f"linalg.{CONVOLUTIONS[node.rank]} {{{attributes}}}"
    return f.named(name, [f[x] for x in node.operands], f.filled(node.type, 0))


@writes(Softmax)
def softmax(f: Function, op: Softmax, node: Node) -> Value:
    name = f"linalg.softmax dimension({op.axes[0]})"
    return f.named(name, [f[node.operands[0]]], f.empty(node.type))
