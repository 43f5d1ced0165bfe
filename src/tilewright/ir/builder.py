"""Builds graphs with NumPy's conveniences: broadcasting, negative axes and Python scalars.

Whatever can be evaluated is folded on the spot, so a front end can read a reshape's target as
soon as it has built it. What operands must satisfy, and is not provable, becomes a `Check`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import count as counter
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import Error
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.dtypes import BOOL, I32, I64, INTEGERS, Array, DType, Scalar, working_type
from tilewright.ir.folding import fold, may_fold, origin_of, scalar_of, sizes_of
from tilewright.ir.functions import Combiner, Function
from tilewright.ir.graph import Check, Graph, Node, Op, Sources, TensorType, expect
from tilewright.ir.indexing import Index, unflatten
from tilewright.ir.sizes import (
    MAX_SIZE,
    Expr,
    Shape,
    Size,
    Symbol,
    abbreviated,
    bounds,
    complexity,
    is_static,
    known_le,
    named_atoms,
    product,
    substitute,
    symbols_in,
)
from tilewright.ir.stretching import cannot_stretch, common_size

Operand: TypeAlias = "Node | Scalar | Expr"
"""A scalar or a size takes the dtype of the nodes beside it."""

_ELEMENT_DEPTH = 4
"""Through how many pointwise ops a single element is followed."""

MOST_PARTS = 16
"""A kernel branches on each part of a concat, and compiles in more than linear time. So more parts
than this are joined in groups, which have one structure and so share their code."""

_stages = counter(1)


def run_time_symbol(signed: bool = False) -> Symbol:
    """A new size, for an op that binds it during the run."""
    stage = next(_stages)
    return Symbol(f"?n{stage}", stage=stage, signed=signed)


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted({normal_axis(axis, rank) for axis in axes}))


class Builder:
    """Adds nodes to `graph`, and credits them to `sources`."""

    def __init__(self, graph: Graph | None = None, sources: Sources = ()) -> None:
        self.graph = graph or Graph()
        self.sources = sources

    def emit(self, op: Op, *operands: Node) -> Node:
        """Adds `op` on exactly these operands, or its value if that is known."""
        if may_fold(op, operands):
            result = op.infer(*[x.type for x in operands])
            value = fold(op, operands, result)
            if value is not None and value.dtype == object:
                for size in value.flat if result.dtype == I32 else ():
                    self.require_at_most(size, MAX_SIZE, "the size <0> does not fit in int32")
                return self.sizes(value, result.dtype)
            if value is not None:
                return self.constant(value)
        return self.graph.add(op, operands, self.sources)

    def results(self, op: ops.MultiResult, *operands: Node) -> list[Node]:
        node = self.emit(op, *operands)
        return [self.emit(ops.Result(i, type), node) for i, type in enumerate(op.results)]

    def inline(self, graph: Graph, operands: Sequence[Node]) -> list[Node]:
        """Copies `graph` with `operands` for its inputs, and returns its outputs."""
        copies = dict(zip(graph.inputs, operands, strict=True))
        for node in graph.nodes()[len(graph.inputs) :]:
            builder = Builder(self.graph, node.sources or self.sources)
            copies[node] = builder.emit(node.op, *(copies[x] for x in node.operands))
        self.graph.checks.update(graph.checks)
        return [copies[output] for output in graph.outputs]

    def finish(self, *outputs: Node) -> Graph:
        self.graph.fresh += self.graph.outputs  # Nothing may need the earlier ones now.
        self.graph.outputs = list(outputs)
        self.graph.sweep()
        return self.graph

    # Conditions on sizes

    def require_equal(self, a: Size, b: Size, problem: str) -> None:
        """In `problem`, `<0>` and `<1>` stand for the two sizes."""
        if a != b:
            self._require(Check(a, b, True, problem, (a, b)))

    def require_at_most(self, a: Size, b: Size, problem: str) -> None:
        if not known_le(a, b):
            self._require(Check(a, b, False, problem, (a, b)))

    def _require(self, check: Check) -> None:
        low, high = bounds(check.left - check.right)
        if low > 0 or (check.equal and high < 0):
            raise Error(check.message(*check.shown))
        where = f"node '{self.sources[0]}': " if self.sources else ""
        located = Check(check.left, check.right, check.equal, where + check.problem, check.shown)
        self.graph.checks.setdefault(located)

    def _require_stretch(self, size: Size, target: Size) -> None:
        problem = "sizes <0> and <1> do not broadcast"
        if size in (1, target):
            return
        if cannot_stretch(size, target):
            self.require_equal(size, target, problem)
        else:
            self._require(Check((size - 1) * (size - target), 0, True, problem, (size, target)))

    def simplified(self, size: Size) -> Size:
        """`max(2*n-1, 0)` → `2*n-1`, if the checks so far have ruled out that `n` is 0."""
        symbols = symbols_in([size])
        least: dict[Symbol, int] = {}
        for check in self.graph.checks if symbols else ():
            if check.lower_bound and check.lower_bound[0] in symbols:
                symbol, low = check.lower_bound
                least[symbol] = max(least.get(symbol, 0), low)
        if not least:
            return size
        excess = {x: Symbol(f"?over {x.name}", x.limit, x.stage, x.signed) for x in least}
        # Going one level into named atoms is enough for one op, and keeps the work bounded.
        within = (part for atom in named_atoms([size]) for part in atom.operands)
        kept = {atom: atom for atom in named_atoms(within)}
        shifted = substitute(size, kept | {x: excess[x] + low for x, low in least.items()})
        return substitute(shifted, {excess[x]: x - low for x, low in least.items()})

    def shortened(self, x: Node) -> Node:
        """`x` with its long sizes abbreviated, which keeps a reader's sizes from piling up."""
        shape = tuple(map(abbreviated, x.shape))
        return x if shape == x.shape else self.emit(ops.Reshape(shape), x)

    def conform(self, x: Node, shape: Sequence[Size]) -> Node:
        """`x`, whose sizes must turn out to be `shape`."""
        if x.shape == tuple(shape):
            return x
        expect(x.rank == len(shape), f"{x.type} should have shape {list(shape)}")
        for size, wanted in zip(x.shape, shape, strict=True):
            self.require_equal(size, wanted, "a size is <0>, where <1> is needed")
        return self.emit(ops.Reshape(tuple(shape)), x)

    def read_sizes(self, x: Node, signed: bool = True) -> list[Size]:
        """The elements of a short integer tensor as sizes, bound during the run if need be.

        Without `signed`, the caller vouches that none is negative.
        """
        known = sizes_of(x)
        if known is not None:
            return [size if isinstance(size, Expr) else int(size) for size in known.flat]
        count = x.type.count
        expect(x.dtype in INTEGERS, f"{x.type} does not hold sizes")
        if not isinstance(count, int):
            raise Error(f"the number of sizes in {x.type} is not fixed")
        return [self._bind(self.cast(self.element(x, i), I64), signed) for i in range(count)]

    def element(self, x: Node, position: int) -> Node:
        """One element of a static tensor, in row-major order. It may be known where `x` is not."""
        return self._element(x, unflatten(position, x.shape), _ELEMENT_DEPTH)

    def _element(self, x: Node, index: Index, depth: int) -> Node:
        x, index = origin_of(x, index)
        if depth and x.type.count != 1 and isinstance(x.op, ops.Pointwise):
            operands = [self._element(operand, index, depth - 1) for operand in x.operands]
            if x.op == ops.Elementwise(fn.SELECT) and scalar_of(operands[0]) is not None:
                return operands[1 if scalar_of(operands[0]) else 2]
            return self.emit(x.op, *operands)
        for axis, position in enumerate(index):
            x = self.slice(x, axis, position, 1)
        return self.reshape(x, ())

    def _bind(self, scalar: Node, signed: bool) -> Size:
        if sizes_of(scalar) is not None:
            return self.read_sizes(scalar)[0]
        for user in scalar.users:
            if isinstance(user.op, ops.BindSize):
                return user.op.symbol
        symbol = run_time_symbol(signed)
        self.emit(ops.BindSize(symbol), scalar)
        return symbol

    # Leaves

    def input(self, dtype: DType, shape: Sequence[Size]) -> Node:
        node = self.emit(ops.Input(len(self.graph.inputs), TensorType(dtype, tuple(shape))))
        self.graph.inputs.append(node)
        return node

    def constant(self, value: Any, dtype: DType | None = None) -> Node:
        """A constant whose elements are all the same becomes a broadcast scalar."""
        array: Array = np.asarray(value) if dtype is None else _converted(value, dtype)
        if array.ndim and _is_uniform(array):
            first = array[(0,) * array.ndim] if array.size else np.zeros((), array.dtype)
            scalar = self.emit(ops.Constant(np.asarray(first, array.dtype)))
            return self.graph.add(ops.Broadcast(array.shape, ()), [scalar], self.sources)
        return self.emit(ops.Constant(array))

    def sizes(self, values: Any, dtype: DType = I64) -> Node:
        """A tensor that holds a size, or a (nested) sequence of sizes."""
        array = np.array(values, object)
        if is_static(array.flat):
            return self.constant(array.astype(I64).astype(dtype))
        flat = tuple(size if isinstance(size, Expr) else int(size) for size in array.flat)
        node = self.emit(ops.Sizes(flat, array.shape))
        return node if dtype == I64 else self.graph.add(ops.Cast(dtype), [node], self.sources)

    def scalar(self, value: Operand, dtype: DType) -> Node:
        if isinstance(value, Node):
            return value
        return self.sizes(value, dtype) if isinstance(value, Expr) else self.constant(value, dtype)

    def full(self, shape: Sequence[Size], value: Operand, dtype: DType) -> Node:
        return self.broadcast(self.scalar(value, dtype), shape)

    def iota(self, shape: Sequence[Size], axis: int) -> Node:
        """Each element's position along `axis`."""
        axis = normal_axis(axis, len(shape))
        return self.broadcast(self.emit(ops.Iota(shape[axis])), shape, [axis])

    # Elementwise

    def apply(self, function: Function, *operands: Operand) -> Node:
        typed = operands[1:] if function is fn.SELECT else operands
        dtype = next(x.dtype for x in typed if isinstance(x, Node))
        nodes = self.broadcast_together(*(self.scalar(x, dtype) for x in operands))
        return self.emit(ops.Elementwise(function), *nodes)

    def add(self, a: Operand, b: Operand) -> Node:
        return self.apply(fn.ADD, a, b)

    def sub(self, a: Operand, b: Operand) -> Node:
        return self.apply(fn.SUB, a, b)

    def mul(self, a: Operand, b: Operand) -> Node:
        return self.apply(fn.MUL, a, b)

    def div(self, a: Operand, b: Operand) -> Node:
        return self.apply(fn.DIV, a, b)

    def maximum(self, a: Operand, b: Operand) -> Node:
        return self.apply(fn.MAX, a, b)

    def minimum(self, a: Operand, b: Operand) -> Node:
        return self.apply(fn.MIN, a, b)

    def clamp(self, x: Node, low: Operand, high: Operand) -> Node:
        return self.minimum(self.maximum(x, low), high)

    def select(self, condition: Node, if_true: Operand, if_false: Operand) -> Node:
        expect(condition.dtype == BOOL, f"a condition is {condition.type}, not boolean")
        return self.apply(fn.SELECT, condition, if_true, if_false)

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype == dtype else self.emit(ops.Cast(dtype), x)

    def in_working_type(self, x: Node, compute: Callable[[Node], Node]) -> Node:
        """`compute(x)`, with no rounding of narrow floats along the way."""
        return self.cast(compute(self.cast(x, working_type(x.dtype))), x.dtype)

    # Views

    def joint_shape(self, *shapes: Sequence[Size]) -> Shape:
        """The shape that `shapes` broadcast to."""
        if len(distinct := {tuple(shape) for shape in shapes} - {()}) == 1:
            return distinct.pop()
        rank = max(map(len, shapes))
        padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
        result = tuple(common_size(sizes) for sizes in zip(*padded, strict=True))
        for shape in padded:
            for size, target in zip(shape, result, strict=True):
                self._require_stretch(size, target)
        return result

    def broadcast_together(self, *operands: Node) -> list[Node]:
        shape = self.joint_shape(*{x.shape: None for x in operands})
        return [self.broadcast(x, shape) for x in operands]

    def broadcast(self, x: Node, shape: Sequence[Size], axes: Iterable[int] | None = None) -> Node:
        """Axis `i` of `x` becomes axis `axes[i]`. By default the last axes line up."""
        shape = tuple(shape)
        if x.shape == shape:
            return x
        op = ops.Broadcast(
            shape, tuple(range(len(shape) - x.rank, len(shape)) if axes is None else axes)
        )
        op.infer(x.type)
        for size, axis in zip(x.shape, op.axes, strict=True):
            self._require_stretch(size, shape[axis])
        if isinstance(x.op, ops.Broadcast):
            op, x = ops.Broadcast(shape, tuple(op.axes[axis] for axis in x.op.axes)), x.operands[0]
        return self.emit(op, x)

    def reshape(self, x: Node, shape: Sequence[Size]) -> Node:
        shape = tuple(shape)
        if x.shape == shape:
            return x
        for size in shape:
            self.require_at_most(0, size, "a shape holds the negative size <1>")
        self.require_equal(x.type.count, product(shape), "<0> elements cannot be reshaped to <1>")
        return self.emit(ops.Reshape(shape), x)

    def unsqueeze(self, x: Node, axes: Sequence[int]) -> Node:
        """Adds axes of size 1. `axes` are positions in the result."""
        rank = x.rank + len(axes)
        added, sizes = normal_axes(axes, rank), iter(x.shape)
        expect(len(added) == len(axes), f"axes {list(axes)} repeat")
        shape = [1 if axis in added else next(sizes) for axis in range(rank)]
        return self.broadcast(x, shape, [axis for axis in range(rank) if axis not in added])

    def squeeze(self, x: Node, axes: Iterable[int]) -> Node:
        dropped = normal_axes(axes, x.rank)
        for axis in dropped:
            self.require_equal(x.shape[axis], 1, "an axis of size <0> cannot be squeezed")
        return self.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])

    def transpose(self, x: Node, permutation: Iterable[int]) -> Node:
        order = tuple(normal_axis(axis, x.rank) for axis in permutation)
        return x if order == tuple(range(x.rank)) else self.emit(ops.Transpose(order), x)

    def move_axis(self, x: Node, source: int, destination: int) -> Node:
        order = list(range(x.rank))
        order.insert(normal_axis(destination, x.rank), order.pop(normal_axis(source, x.rank)))
        return self.transpose(x, order)

    def slice(self, x: Node, axis: int, start: Size, count: Size, step: Size = 1) -> Node:
        """`count` elements along `axis`. The caller vouches that they lie within `x`."""
        axis = normal_axis(axis, x.rank)
        if (start, count, step) == (0, x.shape[axis], 1):
            return x

        def along(value: Size, others: Shape) -> Shape:
            return (*others[:axis], value, *others[axis + 1 :])

        op = ops.Slice(
            along(start, (0,) * x.rank), along(step, (1,) * x.rank), along(count, x.shape)
        )
        return self.emit(op, x)

    def flip(self, x: Node, axis: int) -> Node:
        size = x.shape[normal_axis(axis, x.rank)]
        return self.slice(x, axis, size - 1, size, -1)

    def index(self, x: Node, axis: int, position: Size) -> Node:
        """One position along `axis`, without that axis."""
        return self.squeeze(self.slice(x, axis, position, 1), [axis])

    # Movement

    def concat(self, operands: Sequence[Node], axis: int) -> Node:
        first = operands[0]
        axis = normal_axis(axis, first.rank)
        expect(all(x.rank == first.rank for x in operands), "the operands differ in rank")
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        parts = [self.conform(x, (*before, x.shape[axis], *after)) for x in operands]
        if len(parts) > MOST_PARTS:
            groups = (parts[i : i + MOST_PARTS] for i in range(0, len(parts), MOST_PARTS))
            return self.concat([self.shortened(self.concat(x, axis)) for x in groups], axis)
        return self.emit(ops.Concat(axis), *parts) if len(parts) > 1 else first

    def pad(
        self, x: Node, before: Sequence[Size], after: Sequence[Size], fill: Operand = 0
    ) -> Node:
        amounts = [*before, *after]
        for amount in amounts:
            self.require_at_most(0, amount, "a pad amount is <1>, which is negative")
        op = ops.Pad(tuple(before), tuple(after))
        return self.emit(op, x, self.scalar(fill, x.dtype)) if set(amounts) - {0} else x

    def gather(self, data: Node, indices: Sequence[Node]) -> Node:
        """`data[indices]`, with a tensor for every axis. They broadcast together."""
        together = self.broadcast_together(*(self.cast(index, I64) for index in indices))
        return self.emit(ops.Gather(), data, *together)

    def take(self, data: Node, indices: Node, axis: int) -> Node:
        """NumPy's `take`."""
        axis = normal_axis(axis, data.rank)
        expect(indices.dtype in INTEGERS, f"{indices.type} does not hold indices")
        shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
        end = axis + indices.rank
        chosen = self.broadcast(self.cast(indices, I64), shape, range(axis, end))
        before = [self.iota(shape, i) for i in range(axis)]
        after = [self.iota(shape, i) for i in range(end, len(shape))]
        return self.gather(data, [*before, chosen, *after])

    def indices_along(self, indices: Node, axis: int) -> list[Node]:
        """What `gather` and `scatter` need to act as NumPy's `take_along_axis` and its inverse."""
        axis = normal_axis(axis, indices.rank)
        return [indices if i == axis else self.iota(indices.shape, i) for i in range(indices.rank)]

    def scatter(
        self, data: Node, indices: Sequence[Node], updates: Node, combiner: Combiner | None = None
    ) -> Node:
        if data.dtype == BOOL and combiner:  # Booleans add up by `or`, and multiply by `and`.
            is_or = combiner in (Combiner.SUM, Combiner.MAXIMUM)
            combiner = Combiner.MAXIMUM if is_or else Combiner.MINIMUM
        spread = [self.broadcast(self.cast(index, I64), updates.shape) for index in indices]
        return self.emit(ops.Scatter(combiner), data, updates, *spread)

    # Contractions

    def reduce(self, combiner: Combiner, x: Node, axes: Iterable[int], keep: bool = False) -> Node:
        reduced = normal_axes(axes, x.rank)
        if not reduced:
            return x
        result = self.emit(ops.Reduce(combiner, reduced), x)
        return self.unsqueeze(result, reduced) if keep else result

    def sum(self, x: Node, axes: Iterable[int], keep: bool = False) -> Node:
        return self.reduce(Combiner.SUM, x, axes, keep)

    def mean(self, x: Node, axes: Iterable[int], keep: bool = False) -> Node:
        reduced = normal_axes(axes, x.rank)
        count = product(x.shape[axis] for axis in reduced)
        return self.in_working_type(x, lambda x: self.div(self.sum(x, reduced, keep), count))

    def matmul(self, a: Node, b: Node, dtype: DType | None = None) -> Node:
        """NumPy's `matmul`, vectors and broadcast batches included."""
        expect(a.rank > 0 and b.rank > 0, "a scalar cannot be multiplied as a matrix")
        if a.rank == 1:
            return self.squeeze(
                self.matmul(self.unsqueeze(a, [0]), b, dtype), [-2 if b.rank > 1 else -1]
            )
        if b.rank == 1:
            return self.squeeze(self.matmul(a, self.unsqueeze(b, [1]), dtype), [-1])
        self.require_equal(a.shape[-1], b.shape[-2], "the inner sizes <0> and <1> differ")
        depth = min(b.shape[-2], a.shape[-1], key=complexity)
        batch = self.joint_shape(a.shape[:-2], b.shape[:-2])
        a = self.broadcast(self.conform(a, (*a.shape[:-1], depth)), (*batch, a.shape[-2], depth))
        b = self.conform(b, (*b.shape[:-2], depth, b.shape[-1]))
        b = self.broadcast(b, (*batch, *b.shape[-2:]))
        return self.emit(ops.MatMul(a.dtype if dtype is None else dtype), a, b)


def _converted(value: Any, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(value, dtype)


def _is_uniform(array: Array) -> bool:
    if array.size <= 1:
        return True
    bits = array.view(f"u{array.itemsize}")
    first = bits.item(0)
    return first == bits.item(-1) and all((x == first).all() for x in (bits.flat[:64], bits))
