"""Builds functions of the vector IR.

A pure instruction is placed in the outermost block that has its operands, and is shared with any
equal one. So kernels compute addresses where they use them, and loops still come out lean.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TypeAlias

import numpy as np

from tilewright.ir.dtypes import BOOL, FLOATS, DType, Scalar, working_type
from tilewright.vector import ir
from tilewright.vector.ir import (
    INDEX,
    POINTER,
    Block,
    Function,
    Instruction,
    Module,
    Op,
    Operand,
    Type,
    Value,
)

Values: TypeAlias = Sequence[Value]

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "shl": 0, "shr": 0}
_OFFSET = ir.Offset()
_arith = cache(ir.Arith)


class Builder:
    """Adds a function to `module`."""

    def __init__(self, module: Module, name: str, parameters: Sequence[Type]) -> None:
        self.module = module
        self.block = Block(self, 0)
        self.block.arguments = self.arguments = tuple(Value(x, self.block) for x in parameters)
        self.function = module[name] = Function(name, self.block)
        self._shared: dict[object, Value] = {}

    def finish(self, *results: Value) -> None:
        self.function.body.results = results

    def emit(self, op: Op, operands: Values, result: Type) -> Value:
        if not op.pure:
            return self.perform(op, operands, (result,))[0]
        key = (op, result, *operands)
        value = self._shared.get(key)
        if value is None:
            block = self.function.body
            for operand in operands:
                if operand.block.depth > block.depth:
                    block = operand.block
            value = self._shared[key] = Value(result, block)
            block.instructions.append(Instruction(op, tuple(operands), (value,)))
        return value

    def perform(
        self, op: Op, operands: Values, results: Sequence[Type] = (), blocks: Sequence[Block] = ()
    ) -> Values:
        values = tuple([Value(result, self.block) for result in results])
        self.block.instructions.append(Instruction(op, tuple(operands), values, tuple(blocks)))
        return values

    # Values

    def constant(self, value: Scalar, type: Type = INDEX) -> Value:
        """Floats are rounded to the type, and integers wrap."""
        is_int = value.__class__ is int
        key = (value if is_int else repr(value), type)  # -0.0 equals 0.0, and NaN nothing.
        known = self._shared.get(key)
        if known is None:
            is_exact = is_int and type is INDEX and abs(value) < 1 << 63
            exact = value if is_exact else _rounded(value, type.dtype)
            known = self._shared[key] = Value(type, self.function.body, exact)
        return known

    def value(self, x: Operand, type: Type = INDEX) -> Value:
        return x if isinstance(x, Value) else self.constant(x, type)

    def splat(self, x: Value, like: Type) -> Value:
        """`x` with the shape of `like`, if it is a scalar."""
        if x.type.shape or not like.shape:
            return x
        if x.constant is not None:
            return self.constant(x.constant, like.of(x.dtype))
        return self.emit(ir.Splat(), [x], like.of(x.dtype))

    def _alike(self, operands: Sequence[Operand]) -> list[Value]:
        """Numbers take the type of the first value of the highest rank, and scalars its shape."""
        widest: Type | None = None
        for x in operands:
            if isinstance(x, Value) and (widest is None or len(x.type.shape) > len(widest.shape)):
                widest = x.type
        type = widest or INDEX
        values = [x if isinstance(x, Value) else self.constant(x, type) for x in operands]
        return [self.splat(x, type) for x in values] if type.shape else values

    def arith(self, name: str, *operands: Operand) -> Value:
        values = self._alike(operands)
        first, last, neutral = values[0], values[-1], _NEUTRAL.get(name)
        if neutral is not None:
            if last.constant == neutral and first.dtype not in FLOATS:
                return first
            if first.constant == neutral and name in ("add", "mul") and first.dtype not in FLOATS:
                return last
        return self.emit(_arith(name), values, first.type)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        x, y, z = self._alike([a, b, c])
        return self.arith("fma", x, y, z) if x.dtype in FLOATS else x * y + z

    def min(self, a: Operand, b: Operand) -> Value:
        return self.arith("min", a, b)

    def max(self, a: Operand, b: Operand) -> Value:
        return self.arith("max", a, b)

    def math_call(self, name: str, *operands: Value) -> Value:
        values = self._alike(operands)
        if values[0].type.shape:  # A call for each lane is too dear to hoist out of a branch.
            return self.perform(ir.MathCall(name), values, [values[0].type])[0]
        return self.emit(ir.MathCall(name), values, values[0].type)

    def compare(self, name: str, a: Operand, b: Operand) -> Value:
        values = self._alike([a, b])
        return self.emit(ir.Compare(name), values, values[0].type.of(BOOL))

    def is_nan(self, x: Value) -> Value:
        return self.compare("ne", x, x)

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        a, b = (self.splat(x, condition.type) for x in self._alike([if_true, if_false]))
        return self.emit(ir.Select(), [condition, a, b], a.type)

    def convert(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.emit(ir.Convert(), [x], x.type.of(dtype))

    def bitcast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.emit(ir.Bitcast(), [x], x.type.reinterpreted(dtype))

    def step(self, width: int) -> Value:
        return self.emit(ir.Step(), [], Type(INDEX.dtype, (width,)))

    def scaled(self, size: int) -> Value:
        """A scalable size, as it is at run time."""
        return self.emit(ir.VectorScale(), [], INDEX) * size if size else self.constant(0)

    def extract(self, vector: Value, lane: int) -> Value:
        return self.emit(ir.Extract(lane), [vector], Type(vector.dtype))

    def shuffle(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        return self.emit(ir.Shuffle(tuple(lanes)), [a, b], Type(a.dtype, (len(lanes),)))

    def swap_quarters(self, a: Value, b: Value, bit: int) -> tuple[Value, Value]:
        """The lanes of `a` whose number has `bit` trade places with those of `b` that lack it."""
        count = a.type.shape[0]
        lanes = [(count if j & bit else 0) + (j & ~bit) for j in range(count)]
        return self.shuffle(a, b, lanes), self.shuffle(a, b, [lane | bit for lane in lanes])

    def any(self, mask: Value) -> Value:
        return self.emit(ir.AnyLane(), [mask], Type(BOOL)) if mask.type.shape else mask

    def combine_lanes(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combines the halves of a vector until one element is left."""
        while vector.type.shape:
            half = vector.type.shape[0] // 2
            if half == 0:
                return self.extract(vector, 0)
            low, high = (self.shuffle(vector, vector, range(i, i + half)) for i in (0, half))
            vector = combine(low, high)
        return vector

    def combine_each(
        self,
        vectors: Values,
        combine: Callable[[Value, Value], Value],
        across_pairs: Callable[[Value, Value], Value] | None = None,
    ) -> Value:
        """Lane `i` combines the lanes of vector `i`, in an order that does not depend on `i`.

        The last step joins the even pairs of lanes with the odd ones, by `across_pairs` if given.
        """
        rows = dict(enumerate(vectors))
        bits = [1 << i for i in range(len(vectors).bit_length() - 1)]
        for bit in sorted(bits, key=lambda bit: (bit == 2, -bit)):
            pairs = {
                i: self.swap_quarters(rows[i], rows[i | bit], bit) for i in rows if not i & bit
            }
            join = across_pairs if across_pairs and bit == 2 else combine
            rows = {i: join(*pair) for i, pair in pairs.items()}
        return rows[0]

    # Tiles

    def line(self, tile: Value, axis: int, position: int) -> Value:
        return self.emit(ir.Line(axis, position), [tile], tile.type.side(1 - axis))

    def spread(self, line: Value, axis: int, like: Type) -> Value:
        return self.emit(ir.Spread(axis), [line], like.of(line.dtype))

    def stack(self, rows: Values) -> Value:
        row = rows[0].type
        type = Type.mixed(row.dtype, (len(rows), *row.shape), [False, row.scalable])
        return self.emit(ir.Stack(), rows, type)

    def outer_product(
        self, column: Value, row: Value, tile: Value, bounds: Sequence[Operand] = ()
    ) -> Value:
        operands = [column, row, tile, *map(self.value, bounds)]
        return self.emit(ir.OuterProduct(), operands, tile.type)

    def contract(
        self, left: Value, right: Value, tile: Value, bounds: Sequence[Operand], instruction: str
    ) -> Value:
        operands = [left, right, tile, *map(self.value, bounds)]
        return self.emit(ir.Contract(instruction), operands, tile.type)

    def read_tile(
        self,
        type: Type,
        address: Value,
        stride: Operand,
        bounds: Sequence[Operand] = (),
        *,
        transposed: bool = False,
        frozen: bool = False,
    ) -> Value:
        operands = [address, *map(self.value, [stride, *bounds])]
        return self.emit(ir.ReadTile(transposed, frozen), operands, type)

    def read_rows(self, type: Type, addresses: Values) -> Value:
        return self.emit(ir.ReadRows(), addresses, type)

    def read_panels(self, type: Type, stride: Operand, addresses: Values) -> Value:
        return self.emit(ir.ReadPanels(), [self.value(stride), *addresses], type)

    def write_tile(
        self,
        tile: Value,
        address: Value,
        stride: Operand,
        bounds: Sequence[Operand] = (),
        *,
        transposed: bool = False,
    ) -> None:
        self.perform(ir.WriteTile(transposed), [tile, address, *map(self.value, [stride, *bounds])])

    # Memory

    def offset(self, address: Value, count: Operand, dtype: DType | None = None) -> Value:
        """The address `count` elements on, or `count` bytes without a dtype."""
        size = 1 if dtype is None else dtype.itemsize
        if isinstance(count, Value) and count.constant is not None and not count.type.shape:
            count = count.constant
        distance = self.value(count * size)
        if distance.constant == 0 and not distance.type.shape:
            return address
        return self.emit(_OFFSET, [address, distance], distance.type.of(POINTER.dtype))

    def data(self, content: bytes) -> Value:
        return self.emit(ir.Data(content), [], POINTER)

    def reserve(self, nbytes: int, alignment: int = 16) -> Value:
        """Stack space, which is the same in every trip of a loop."""
        body = self.function.body
        address = Value(POINTER, body)
        body.instructions.insert(0, Instruction(ir.Reserve(nbytes, alignment), (), (address,)))
        return address

    def load(self, type: Type, address: Value, mask: Value | None = None) -> Value:
        return self.emit(ir.Load(), [address, mask] if mask else [address], type)

    def store(self, value: Value, address: Value, mask: Value | None = None) -> None:
        self.perform(ir.Store(), [value, address, mask] if mask else [value, address])

    def prefetch(self, address: Value) -> None:
        self.perform(ir.Prefetch(), [address])

    # Control

    def call(self, callee: str | Value, arguments: Sequence[Operand], *results: Type) -> Values:
        values = [self.value(x) for x in arguments]
        if isinstance(callee, str):
            return self.perform(ir.Call(callee), values, results)
        return self.perform(ir.Call(None), [callee, *values], results)

    def return_if(self, condition: Value, value: Value) -> None:
        self.perform(ir.ReturnIf(), [condition, value])

    @contextmanager
    def nested(self, arguments: Sequence[Type] = ()) -> Iterator[Block]:
        outer = self.block
        block = self.block = Block(self, outer.depth + 1)
        block.arguments = tuple(Value(type, block) for type in arguments)
        yield block
        block.open = False
        self.block = outer

    def resume(self, block: Block) -> None:
        """Goes on at the end of a block that is being rewritten, sharing nothing with the rest."""
        self.block, self._shared = block, {}

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        with self.nested([INDEX]) as body:
            yield body.arguments[0]
        self.perform(ir.For(), [self.value(x) for x in (start, stop, step)], [], [body])

    def fold(
        self,
        start: Operand,
        stop: Operand,
        step: Operand,
        initial: Values,
        advance: Callable[[Value, Values], Values],
    ) -> Values:
        """A loop in which `advance(counter, carried)` gives the next carried values."""
        types = [x.type for x in initial]
        with self.nested([INDEX, *types]) as body:
            following = advance(body.arguments[0], body.arguments[1:])
            body.results = tuple(map(self.splat, following, types))
        return self.perform(
            ir.For(), [*map(self.value, (start, stop, step)), *initial], types, [body]
        )

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.nested() as then:
            yield
        with self.nested() as otherwise:
            pass
        self.perform(ir.If(), [condition], [], [then, otherwise])

    def branch(
        self, condition: Value, then: Callable[[], Values], otherwise: Callable[[], Values]
    ) -> Values:
        """The values of whichever case applies. A scalar is splatted to match the other case."""
        blocks = []
        for case in (then, otherwise):
            with self.nested() as block:
                block.results = tuple(case())
            blocks.append(block)
        first, second = blocks
        pairs = [self._alike(pair) for pair in zip(first.results, second.results, strict=True)]
        first.results, second.results = (tuple(pair[i] for pair in pairs) for i in (0, 1))
        return self.perform(ir.If(), [condition], [x.type for x in first.results], blocks)


def _rounded(value: Scalar, dtype: DType) -> Scalar:
    with np.errstate(all="ignore"):
        exact: Scalar = np.array(value).astype(dtype).astype(working_type(dtype)).item()
    return exact
