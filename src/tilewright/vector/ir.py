"""Types, instructions and functions.

A function is a tree of blocks in SSA form: loops and branches hold blocks, and pass values through
block arguments and results. A value is a scalar, a 1-D vector or a 2-D tile. Tiles may be larger
than any register, and `legalize` removes them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Protocol, TypeAlias

import numpy as np

from tilewright.ir.dtypes import I32, I64, DType, Scalar, short_name
from tilewright.records import record

ADDRESS: DType = np.dtype("V8")


_TYPES: dict[tuple[object, ...], Type] = {}


@dataclass(frozen=True, eq=False, init=False)
class Type:
    """Equal types are one object, since every instruction compares and hashes a few."""

    dtype: DType
    shape: tuple[int, ...]
    scalable: bool
    """Whether its sizes are multiplied by the vector length, in units of 128 bits."""
    fixed_axis: int | None
    """The side of a scalable tile that is not."""

    def __new__(
        cls,
        dtype: DType,
        shape: tuple[int, ...] = (),
        scalable: bool = False,
        fixed_axis: int | None = None,
    ) -> Type:
        key = dtype, shape, scalable, fixed_axis
        if (known := _TYPES.get(key)) is not None:
            return known
        new = super().__new__(cls)
        vars(new).update(dtype=dtype, shape=shape, scalable=scalable, fixed_axis=fixed_axis)
        return _TYPES.setdefault(key, new)

    def __reduce__(self) -> tuple[object, ...]:
        return Type, (self.dtype, self.shape, self.scalable, self.fixed_axis)

    @classmethod
    def mixed(cls, dtype: DType, shape: tuple[int, ...], scaled: Sequence[bool]) -> Type:
        is_mixed = any(scaled) and not all(scaled)
        return cls(dtype, shape, any(scaled), scaled.index(False) if is_mixed else None)

    def is_scaled(self, axis: int) -> bool:
        return self.scalable and axis != self.fixed_axis

    def side(self, axis: int) -> Type:
        """The vector that runs along an axis."""
        return Type(self.dtype, (self.shape[axis],), self.is_scaled(axis))

    @cached_property
    def is_tile(self) -> bool:
        return len(self.shape) == 2

    def of(self, dtype: DType) -> Type:
        return Type(dtype, self.shape, self.scalable, self.fixed_axis)

    def reinterpreted(self, dtype: DType) -> Type:
        """The same bytes as elements of `dtype`."""
        if not self.shape:
            return self.of(dtype)
        last = self.shape[-1] * self.dtype.itemsize // dtype.itemsize
        return Type(dtype, (*self.shape[:-1], last), self.scalable, self.fixed_axis)

    def __repr__(self) -> str:
        sizes = (f"[{n}]x" if self.is_scaled(i) else f"{n}x" for i, n in enumerate(self.shape))
        opaque = {ADDRESS: "ptr", np.dtype("V16"): "i128"}
        return "".join(sizes) + (opaque.get(self.dtype) or short_name(self.dtype))


POINTER = Type(ADDRESS)
INDEX = Type(I64)
STATUS = Type(I32)

Operand: TypeAlias = "Value | Scalar"


class Emitter(Protocol):
    """What a value needs of the builder that made it."""

    def constant(self, value: Scalar, type: Type) -> Value: ...

    def arith(self, name: str, *operands: Operand) -> Value: ...

    def compare(self, name: str, a: Operand, b: Operand) -> Value: ...


@dataclass(eq=False, slots=True)
class Value:
    """Python's operators add instructions to the builder that made the value."""

    type: Type
    block: Block
    constant: Scalar | None = None
    """If set, every element has this value, and no instruction defines it."""

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    def __add__(self, other: Operand) -> Value:
        return self.block.builder.arith("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.block.builder.arith("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.block.builder.arith("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.block.builder.arith("mul", self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Value:
        return self.block.builder.arith("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.block.builder.arith("div", other, self)

    def __and__(self, other: Operand) -> Value:
        return self.block.builder.arith("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.block.builder.arith("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.block.builder.arith("xor", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return self.block.builder.arith("shl", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return self.block.builder.arith("shr", self, other)

    def __neg__(self) -> Value:
        return self.block.builder.arith("neg", self)

    def __abs__(self) -> Value:
        return self.block.builder.arith("abs", self)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lt__(self, other: Operand) -> Value:
        return self.block.builder.compare("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return self.block.builder.compare("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.block.builder.compare("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return self.block.builder.compare("le", other, self)


@record
class Op:
    pure: ClassVar[bool] = False
    """Whether it has no effect and cannot fault, so that it may be shared and hoisted."""


@record
class Pure(Op):
    pure = True


@record
class Arith(Pure):
    """add sub mul div rem neg abs min max and or xor shl shr fma sqrt floor ceil round

    `max(a, b)` is `a if a > b else b`, and `min` likewise, so both give `b` if either is NaN.
    Integer operands of div, rem and the shifts must be ones for which the result is defined.
    """

    name: str


@record
class MathCall(Pure):
    """A function of the C maths library, by its name for doubles, applied to each element."""

    name: str


@record
class Compare(Pure):
    """eq ne lt le. Only `ne` holds for NaN."""

    name: str


@record
class Select(Pure):
    """`(condition, if true, if false)`"""


@record
class Convert(Pure):
    """As C converts. f16 goes to and from f32 only, and bf16 only to f32."""


@record
class Bitcast(Pure):
    """A vector may become one of more, narrower lanes."""


@record
class Splat(Pure):
    pass


@record
class Step(Pure):
    """The vector 0, 1, 2…"""


@record
class VectorScale(Pure):
    """What scalable sizes are multiplied by."""


@record
class FirstLanes(Pure):
    """`(count)` gives a mask of so many lanes. The count may be too large, but not negative."""


@record
class Part(Pure):
    """Some lanes of a scalable vector. `start` is scaled too."""

    start: int


@record
class Extract(Pure):
    lane: int


@record
class Shuffle(Pure):
    """Picks lanes from two vectors laid end to end."""

    lanes: tuple[int, ...]


@record
class AnyLane(Pure):
    pass


@record
class Offset(Pure):
    """`(address, bytes)`. A vector of offsets gives a vector of addresses."""


@record
class AddressOf(Pure):
    """A function of the module."""

    name: str


@record
class Text(Pure):
    """The address of a C string."""

    text: str


@record
class Data(Pure):
    """The address of constant bytes, which is a multiple of 8."""

    content: bytes


@record
class Line(Pure):
    """A row (axis 0) or a column (axis 1) of a tile."""

    axis: int
    position: int


@record
class Spread(Pure):
    """A tile in which every row (axis 0) or every column (axis 1) is the given vector."""

    axis: int


@record
class OuterProduct(Pure):
    """`(column, row, tile[, rows, columns])` adds `column[i] * row[j]` within those bounds.

    In a widening product the vectors are `w` times as long as the tile's sides, and of a narrower
    type: the term is the sum over `q < w` of `column[w*i + q] * row[w*j + q]`.
    """


@record
class Stack(Pure):
    """A tile whose rows are the given lines."""


@record
class Contract(Pure):
    """`(left, right, tile[, rows, columns[, depth]])` adds `left @ right` within those bounds.

    The factors are frozen reads, or `right` is a stack, and the axis that they share is fixed. The
    bounds are a mask of rank 3, of which each step along the depth takes one plane.
    """

    instruction: str = ""
    """The name of one of the target's. The factors are then matrices of its words."""


@record
class Intrinsic(Pure):
    """One of the target's instructions, by LLVM's name for it."""

    name: str


@record
class Load(Op):
    """`(address[, mask])`. A vector of addresses gathers. Masked lanes are not read, and are 0."""


@record
class Store(Op):
    """`(value, address[, mask])`. A vector of addresses scatters."""


@record
class ReadTile(Op):
    """`(address, stride[, rows, columns])`: what lies past those bounds is not read, and is 0.

    Element `(i, j)` is `i*stride + j` elements on, or `j*stride + i` if `transposed`. `frozen`
    promises that nothing writes there while the function runs, so the read may be delayed.
    """

    transposed: bool = False
    frozen: bool = False


@record
class ReadRows(Op):
    """`(*addresses)`: a frozen read of a tile, each of whose rows lies at an address of its own."""


@record
class ReadPanels(Op):
    """`(stride, *addresses)`: a frozen read of a tile, whose columns lie in several equal parts."""


@record
class WriteTile(Op):
    """`(tile, address, stride[, rows, columns])`, laid out as for `ReadTile`."""

    transposed: bool = False


@record
class NewTile(Op):
    """One tile of a matrix unit, which holds junk unless it is `zeroed`."""

    zeroed: bool = False


@record
class OnTile(Op):
    """An instruction of a matrix unit, by LLVM's name. It gives its tile again if it changes it."""

    name: str


@record
class Prefetch(Op):
    """Asks for a line in the second-level cache. Any address will do."""


@record
class Fence(Op):
    """`(*vectors)` are computed before any later load. It is no instruction.

    In a loop that has no register to spare, it keeps LLVM from loading ahead until sums spill.
    """

    registers: str
    """LLVM's letter for their kind."""


@record
class Reserve(Op):
    """Stack space, for a function's outermost block."""

    nbytes: int
    alignment: int = 16


@record
class Call(Op):
    """Calls a function of the module or of libc; without a name, the first operand."""

    name: str | None


@record
class For(Op):
    """`(start, stop, step, *carried)`. The block takes the counter and the carried values."""


@record
class If(Op):
    """`(condition)`, with a block for each case."""


@record
class ReturnIf(Op):
    """`(condition, value)` leaves the function early."""


@dataclass(eq=False, slots=True)
class Instruction:
    op: Op
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    blocks: tuple[Block, ...] = ()


@dataclass(eq=False)
class Block:
    builder: Emitter
    depth: int
    arguments: tuple[Value, ...] = ()
    instructions: list[Instruction] = field(default_factory=list)
    results: tuple[Value, ...] = ()
    open: bool = True
    """Whether it is still being built, and so whether its values are in scope."""


@dataclass(eq=False)
class Function:
    name: str
    body: Block
    exported: bool = False
    cold: bool = False
    """Whether it runs too little to be worth optimising."""
    streaming: bool = False
    """Whether it runs in the matrix unit's mode, which has scalable vectors and no others."""
    attributes: str = ""
    support: str = ""
    """In LLVM's words: what its unit needs of the function, and of the module around it."""


Module: TypeAlias = dict[str, Function]
