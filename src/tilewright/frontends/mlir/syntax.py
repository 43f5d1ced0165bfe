"""A parsed file, as plain records.

An op looks the same whichever syntax it was written in: attributes have their generic names.
Nothing here is verified yet, so the accessors check what they return.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import ml_dtypes
import numpy as np

from tilewright.errors import Error
from tilewright.ir import dtypes
from tilewright.ir.dtypes import INTEGERS, Array, DType
from tilewright.ir.graph import expect
from tilewright.ir.sizes import Size, Symbol, substitute
from tilewright.records import record

T = TypeVar("T")

MAX_ELEMENTS = 2**40

GLOBALS = ("util.global", "ml_program.global")

DYNAMIC = -(2**63)
"""In a list of offsets or sizes, this stands for the next operand."""


def bit_width(dtype: DType) -> int:
    """Of an integer or boolean type."""
    return 1 if dtype == dtypes.BOOL else int(ml_dtypes.iinfo(dtype).bits)  # type: ignore[no-untyped-call]


TYPE_NAMES: dict[DType, str] = {
    **{dtype: f"i{bit_width(dtype)}" for dtype in [dtypes.BOOL, *dtypes.SIGNED]},
    **{dtype: f"ui{bit_width(dtype)}" for dtype in dtypes.UNSIGNED},
    dtypes.F16: "f16",
    dtypes.BF16: "bf16",
    dtypes.F32: "f32",
    dtypes.F64: "f64",
    **{d: "f" + d.name.removeprefix("float").replace("_", "").upper() for d in dtypes.MINIFLOATS},
}


def integer_type(like: DType, signed: bool) -> DType:
    """The signed or unsigned type as wide as `like`."""
    return np.dtype(f"{'int' if signed else 'uint'}{bit_width(like)}")


@record
class Type:
    text: str
    dtype: DType | None
    """None for a type that Tilewright lacks. A signless integer is signed, and `index` is i64."""
    shape: tuple[int | None, ...] | None = ()
    """None for an unranked tensor."""
    is_tensor: bool = False

    def __repr__(self) -> str:
        return self.text


@record
class Literal:
    """A typed number or tensor. `data` is one element for a splat, or the name of a resource."""

    type: Type
    data: Array | str


def placeholder(position: int) -> Symbol:
    """An affine map's dimension or symbol, of which nothing is known."""
    return Symbol(f"d{position}", stage=1, signed=True)


@record
class AffineMap:
    arity: int
    results: tuple[Size, ...]

    @classmethod
    def selecting(cls, arity: int, positions: Sequence[int]) -> AffineMap:
        return cls(arity, tuple(map(placeholder, positions)))

    def __call__(self, arguments: Sequence[Size]) -> tuple[Size, ...]:
        expect(len(arguments) == self.arity, f"a map takes {self.arity}, not {len(arguments)}")
        values = {placeholder(position): value for position, value in enumerate(arguments)}
        return tuple(substitute(result, values) for result in self.results)


@dataclass
class Block:
    arguments: list[tuple[str, Type]]
    operations: list[Operation]


@dataclass
class Operation:
    name: str
    place: str = ""
    """`file:line:column`"""
    results: list[str] = field(default_factory=list)
    operands: list[str] = field(default_factory=list)
    attributes: dict[str, object] = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)
    operand_types: dict[str, Type] = field(default_factory=dict)
    """Those that the syntax spells out."""
    result_types: list[Type] = field(default_factory=list)
    """Empty if the syntax leaves them implied."""

    @property
    def label(self) -> str:
        """`%5`, or the op's name if it has no result."""
        return self.results[0].partition("#")[0] if self.results else self.name

    @property
    def body(self) -> Block:
        expect(len(self.blocks) == 1, "it needs a body of one block")
        return self.blocks[0]

    @property
    def result_type(self) -> Type:
        expect(len(self.result_types) == 1, "it needs one result type")
        return self.result_types[0]

    def nested(self) -> Iterator[Operation]:
        for block in self.blocks:
            for op in block.operations:
                yield op
                yield from op.nested()

    def attribute(self, name: str, kind: type[T], default: T | None = None) -> T:
        return _checked(name, self.attributes.get(name, default), kind)

    def items(self, name: str, kind: type[T]) -> list[T]:
        return [_checked(name, item, kind) for item in self.attribute(name, list)]

    def integer(self, name: str, default: int | None = None) -> int:
        return _checked(name, _plain(self.attributes.get(name, default)), int)

    def integers(self, name: str, default: list[int] | None = None) -> list[int]:
        values = _checked(name, _plain(self.attributes.get(name, default)), list)
        return [_checked(name, value, int) for value in values]

    def groups(self, name: str) -> list[list[int]]:
        return [[_checked(name, _plain(x), int) for x in row] for row in self.items(name, list)]


def _checked(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise Error(f"the attribute '{name}' is {'missing' if value is None else 'malformed'}")
    return value


def _plain(value: object) -> object:
    """Short integer literals as Python's ints and lists."""
    match value:
        case list():
            return [_plain(item) for item in value]
        case Literal(Type(shape=() | (int(),) as shape), np.ndarray() as data):
            sizes = [size for size in shape if size is not None and size <= 64]
            if data.dtype in INTEGERS | {dtypes.BOOL} and len(sizes) == len(shape):
                return np.broadcast_to(data, sizes).astype(dtypes.I64).tolist()
    return value


@dataclass
class Module:
    path: str
    operations: list[Operation]
    resources: dict[str, bytes]
    """Each starts with four bytes that give its alignment."""


def decode(raw: bytes | memoryview, dtype: DType, shape: Sequence[int]) -> Array:
    """A tensor from its bytes. One element stands for all, and booleans may be packed."""
    count = int(np.prod(shape, dtype=object))
    data = np.frombuffer(raw, np.uint8)
    if dtype == dtypes.BOOL and len(data) == (count + 7) // 8 != count:
        data = np.unpackbits(data, count=count, bitorder="little")
    fits = len(data) in (count * dtype.itemsize, dtype.itemsize)
    expect(fits, f"{len(data)} bytes do not hold {count} elements of {TYPE_NAMES[dtype]}")
    if dtype in INTEGERS and bit_width(dtype) < 8:
        data = data & (2 ** bit_width(dtype) - 1)
    values = data != 0 if dtype == dtypes.BOOL else data.view(dtype)
    return values.reshape(shape if len(values) == count else ())
