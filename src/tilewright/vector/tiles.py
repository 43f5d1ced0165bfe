"""Tiles as legalization hands them to the part of a machine that holds them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, Protocol

from tilewright.errors import UnsupportedError
from tilewright.ir.dtypes import DType
from tilewright.records import record
from tilewright.vector import ir
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import Function, Type, Value

if TYPE_CHECKING:
    from tilewright.vector.instructions import ProductInstruction


class Machine(Protocol):
    """What legalization asks of a target."""

    @property
    def baseline(self) -> str: ...

    @property
    def multiplies_by_lane(self) -> bool: ...

    @property
    def fence(self) -> str: ...

    @property
    def tuning(self) -> str: ...

    @property
    def instructions(self) -> Sequence[ProductInstruction]: ...

    def lanes(self, dtype: DType) -> int: ...

    def multiply_add(self, dtype: DType) -> ProductInstruction: ...


@record
class TileAccess:
    """Where a tile lies in memory: the operands of a `ReadTile` or a `WriteTile`."""

    type: Type
    address: Value
    stride: Value
    bounds: Values
    transposed: bool
    rows: Values = ()
    """The address of each row, if they have no stride."""
    panels: Values = ()
    """The address of each equal part of the columns, if they lie apart."""


@record
class TileLine:
    """A row or a column of a frozen read, of which each user loads the part that it needs."""

    source: TileAccess
    line: ir.Line
    type: Type

    def part(self, b: Builder, load: Callable[[TileLine], Value]) -> Value:
        return load(self)


@record
class ComputedLine:
    """An elementwise op on such lines and on scalars, which waits for its user too."""

    op: ir.Convert | ir.Bitcast | ir.Arith | ir.Intrinsic
    operands: tuple[Factor, ...]
    type: Type

    def part(self, b: Builder, load: Callable[[TileLine], Value]) -> Value:
        parts = [x if isinstance(x, Value) else x.part(b, load) for x in self.operands]
        if isinstance(self.op, ir.Arith):
            return b.arith(self.op.name, *parts)
        if isinstance(self.op, ir.Intrinsic):
            return b.emit(self.op, parts, parts[0].type)
        convert = b.convert if isinstance(self.op, ir.Convert) else b.bitcast
        return convert(parts[0], self.type.dtype)


Factor = Value | TileLine | ComputedLine


@record
class Contraction:
    """The operands of a `Contract`: a run of steps of K, each a column of A and a row of B."""

    columns: Sequence[Factor]
    rows: Sequence[Factor]
    sources: tuple[TileAccess | None, TileAccess | None]
    """Where A and B lie, unless they are computed."""
    tile: Type
    pieces: Values
    """Of the sums so far."""
    bounds: Values

    def plane(self, b: Builder, step: int) -> Values:
        """The rows and columns that count in one step. A step beyond the depth has no rows."""
        if len(self.bounds) < 3:
            return self.bounds
        rows, columns, depth = self.bounds
        return [b.select(depth > step, rows, 0), columns]


class TileHolder(ABC):
    """The part of a machine that holds tiles. One is made for each function."""

    streams: ClassVar[bool] = False
    """Whether its functions run in a mode with scalable vectors, and so with scalable tiles."""
    computes: ClassVar[bool] = False
    """Whether it has arithmetic beyond products, such as scaling its sums."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def begin(self, b: Builder) -> None:
        """Whatever a function must do before it uses a tile."""
        return

    @abstractmethod
    def piece(self, tile: Type) -> Type:
        """The 2-D type that `tile` is cut into."""

    def register(self, piece: Type) -> Type:
        """The type that holds a piece."""
        return piece

    @abstractmethod
    def splat(self, b: Builder, scalar: Value, piece: Type) -> Value:
        """A new piece, in the type that holds it, with `scalar` in every element."""

    @abstractmethod
    def read(self, b: Builder, source: TileAccess) -> Values: ...

    @abstractmethod
    def write(self, b: Builder, pieces: Values, destination: TileAccess) -> None: ...

    def spread(self, b: Builder, line: Factor, axis: int, tile: Type) -> Values:
        raise UnsupportedError(f"a matrix unit cannot spread a vector over {tile}")

    @abstractmethod
    def outer_product(
        self,
        b: Builder,
        instruction: ProductInstruction,
        column: Factor,
        row: Factor,
        pieces: Values,
        tile: Type,
        bounds: Values,
    ) -> Values: ...

    def finish(self, function: Function) -> Function:
        """Whatever else the legalized function needs, such as places for its pieces."""
        return function


def piece_offsets(tile: Type, piece: Type) -> list[tuple[int, int]]:
    """The row and column at which each piece starts.

    A fixed side gets as many scalable pieces as the shortest vectors need, and masks do the rest.
    """
    for axis, (side, part) in enumerate(zip(tile.shape, piece.shape, strict=True)):
        is_masked = piece.scalable and not tile.is_scaled(axis)
        if not is_masked and (side % part or tile.is_scaled(axis) != piece.scalable):
            raise UnsupportedError(f"the tile {tile} is no multiple of the target's {piece}")
    rows, columns = (range(0, tile.shape[axis], piece.shape[axis]) for axis in (0, 1))
    return [(row, column) for row in rows for column in columns]
