"""The lines of a function: names, types, constants, sizes and the regions of generics."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from itertools import count

import numpy as np

from tilewright.frontends.mlir.syntax import TYPE_NAMES, bit_width
from tilewright.ir import ops
from tilewright.ir.dtypes import BOOL, F64, FLOATS, I64, Array, DType, Scalar
from tilewright.ir.folding import scalar_of
from tilewright.ir.graph import Node, TensorType
from tilewright.ir.sizes import (
    Abbreviation,
    Atom,
    BroadcastSize,
    Maximum,
    Minimum,
    Quotient,
    Size,
    Symbol,
    atoms_in,
    is_static,
    known_le,
    terms,
)
from tilewright.records import record

SPELLED_OUT = 64
"""A constant with more elements than this is printed in hexadecimal."""


@record
class Value:
    name: str
    type: str

    def __str__(self) -> str:
        return self.name


def element_type(dtype: DType) -> str:
    return TYPE_NAMES[dtype].removeprefix("u")


def tensor_type(type: TensorType, element: str | None = None) -> str:
    sizes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in type.shape)
    return f"tensor<{sizes}{element or element_type(type.dtype)}>"


def joined(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def typed(values: Sequence[Value]) -> str:
    return f"{joined(values)} : {joined(x.type for x in values)}" if values else ""


def _number(element: Array) -> str:
    """The shortest text that reads back as the same value."""
    if element.dtype == BOOL:
        return str(bool(element)).lower()
    if element.dtype not in FLOATS:
        half: int = 2 ** (bit_width(element.dtype) - 1)
        return str((int(element) + half) % (2 * half) - half)
    if not math.isfinite(element):
        return f"0x{element.view(f'u{element.itemsize}').item():0{2 * element.itemsize}X}"
    mantissa, e, exponent = str(element.astype(F64 if element.dtype == F64 else "f4")).partition(
        "e"
    )
    return (mantissa if "." in mantissa else mantissa + ".0") + e + exponent


def _nested(array: Array) -> str:
    if array.ndim == 0:
        return _number(array)
    return f"[{joined(_nested(array[i, ...]) for i in range(len(array)))}]"


def _elements(array: Array) -> str:
    """Booleans are always spelled out, as releases disagree on how to pack them."""
    if array.size <= SPELLED_OUT or array.dtype == BOOL:
        return _nested(array)
    return f'"0x{array.tobytes().hex().upper()}"'


class Function:
    """Equal expressions are printed once in a scope."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.maps: dict[str, str] = {}
        self.values: dict[Node, Value] = {}
        self.symbols: dict[Symbol, Value] = {}
        self._printed: ChainMap[str, Value] = ChainMap()
        self._numbers = count()

    def line(self, text: str) -> None:
        self.lines.append("  " * (len(self._printed.maps) + 1) + text)

    def emit(self, text: str, type: str) -> Value:
        if text not in self._printed:
            self._printed[text] = Value(f"%{next(self._numbers)}", type)
            self.line(f"{self._printed[text]} = {text}")
        return self._printed[text]

    def apply(self, name: str, *operands: Value) -> Value:
        """An op whose result has the type of its last operand."""
        return self.emit(f"{name} {joined(operands)} : {operands[-1].type}", operands[-1].type)

    def compare(self, predicate: str, a: Value, b: Value) -> Value:
        kind = "cmpi" if a.type.startswith("i") else "cmpf"
        return self.emit(f"arith.{kind} {predicate}, {a}, {b} : {a.type}", "i1")

    def converted(self, name: str, x: Value, type: str) -> Value:
        return x if x.type == type else self.emit(f"{name} {x} : {x.type} to {type}", type)

    def require(self, condition: Value, problem: str) -> None:
        plain = (
            chr(c) if 32 <= c < 127 and c not in b'"\\' else f"\\{c:02X}" for c in problem.encode()
        )
        self.line(f'cf.assert {condition}, "{"".join(plain)}"')

    def terminate(self, name: str, *operands: Value) -> None:
        self.line(f"{name} {typed(operands)}".rstrip())

    def scalar(self, value: Scalar, dtype: DType) -> Value:
        type = element_type(dtype)
        text = _number(np.array(value, dtype)) + ("" if dtype == BOOL else f" : {type}")
        return self.emit(f"arith.constant {text}", type)

    def dense(self, array: Array, type: TensorType) -> Value:
        text = tensor_type(type)
        return self.emit(f"arith.constant dense<{_elements(array)}> : {text}", text)

    def __getitem__(self, node: Node) -> Value:
        """A constant is printed at its first use, as a splat or a fill may stand for it."""
        if isinstance(node.op, ops.Constant) and node not in self.values:
            self.values[node] = self.dense(node.op.value, node.type)
        return self.values[node]

    def element(self, node: Node) -> Value:
        """The scalar in a tensor of rank 0."""
        known = scalar_of(node)
        if known is None:
            return self.extract(self[node], [], node.dtype)
        return self.scalar(known, node.dtype)

    def extract(self, x: Value, index: Sequence[Value], dtype: DType) -> Value:
        return self.emit(f"tensor.extract {x}[{joined(index)}] : {x.type}", element_type(dtype))

    # Sizes

    def size(self, size: Size) -> Value:
        values: dict[Atom, Value] = {}
        for atom in atoms_in([size], lambda atom: True):
            values[atom] = self._atom(atom, [self._sum(x, values) for x in atom.operands])
        return self._sum(size, values)

    def _sum(self, size: Size, values: dict[Atom, Value]) -> Value:
        if isinstance(size, int):
            return self.emit(f"arith.constant {size} : index", "index")
        addends = []
        for atoms, factor in terms(size).items():
            scale = [self.size(factor)] if factor != 1 or not atoms else []
            addends.append(self._fold("arith.muli", [*(values[x] for x in atoms), *scale]))
        return self._fold("arith.addi", addends)

    def _fold(self, name: str, operands: Iterable[Value]) -> Value:
        return reduce(partial(self.apply, name), operands)

    def _atom(self, atom: Atom, parts: list[Value]) -> Value:
        if isinstance(atom, Symbol):
            return self.symbols[atom]
        if isinstance(atom, Abbreviation):
            return parts[0]
        if isinstance(atom, Minimum | Maximum):
            return self._fold("arith.minsi" if isinstance(atom, Minimum) else "arith.maxsi", parts)
        if isinstance(atom, BroadcastSize):
            one = self.size(1)
            return reduce(
                lambda a, b: self.apply("arith.select", self.compare("eq", a, one), b, a), parts
            )
        dividend, divisor = parts
        if not known_le(1, atom.parts[1]):
            divisor = self.apply("arith.maxsi", divisor, self.size(1))
        quotient = self.apply("arith.floordivsi", dividend, divisor)
        if isinstance(atom, Quotient):
            return quotient
        return self.apply("arith.subi", dividend, self.apply("arith.muli", quotient, divisor))

    def as_i64(self, index: Value) -> Value:
        return self.converted("arith.index_cast", index, element_type(I64))

    def mixed(self, sizes: Iterable[Size]) -> str:
        return f"[{joined(size if isinstance(size, int) else self.size(size) for size in sizes)}]"

    # Structured ops

    def empty(self, type: TensorType) -> Value:
        dynamic = joined(self.size(size) for size in type.shape if not isinstance(size, int))
        return self.emit(f"tensor.empty({dynamic}) : {tensor_type(type)}", tensor_type(type))

    def filled(self, type: TensorType, value: Scalar) -> Value:
        return self.named("linalg.fill", [self.scalar(value, type.dtype)], self.empty(type))

    def splat(self, type: TensorType, value: Scalar) -> Value:
        if is_static(type.shape):
            return self.dense(np.array(value, type.dtype), type)
        return self.filled(type, value)

    def named(self, name: str, ins: Sequence[Value], out: Value, clause: str = "") -> Value:
        """Ops that end in a clause, such as `dimensions = [1]`, leave their type unsaid."""
        ending = clause or f"-> {out.type}"
        return self.emit(f"{name} ins({typed(ins)}) outs({typed([out])}) {ending}", out.type)

    def with_region(
        self,
        opening: str,
        types: Sequence[str],
        body: Callable[..., Value],
        closing: str,
        type: str,
    ) -> Value:
        """`body` takes a value of each of `types`, and gives the one to yield."""
        result = Value(f"%{next(self._numbers)}", type)
        arguments = [Value(f"%in{position}", text) for position, text in enumerate(types)]
        self.line(f"{result} = {opening} {{")
        self.line(f"^bb0({joined(f'{x}: {x.type}' for x in arguments)}):")
        self._printed = self._printed.new_child()
        self.terminate(opening.partition(".")[0] + ".yield", body(*arguments))
        self._printed = self._printed.parents
        self.line(f"}} {closing}")
        return result

    def generic(self, ins: Sequence[Node], result: TensorType, body: Callable[..., Value]) -> Value:
        """A parallel loop nest over operands that have the shape of the result."""
        dims = joined(f"d{axis}" for axis in range(result.rank))
        alias = self.maps.setdefault(f"({dims}) -> ({dims})", f"#map{len(self.maps)}")
        maps, kinds = joined([alias] * (len(ins) + 1)), joined(['"parallel"'] * result.rank)
        inputs, out = f"ins({typed([self[x] for x in ins])}) " if ins else "", self.empty(result)
        return self.with_region(
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} "
            f"{inputs}outs({typed([out])})",
            [element_type(dtype) for dtype in (*(x.dtype for x in ins), result.dtype)],
            lambda *arguments: body(*arguments[:-1]),
            f"-> {out.type}",
            out.type,
        )

    def position(self, loop: int) -> Value:
        return self.emit(f"linalg.index {loop} : index", "index")
