"""Values that are no tensors of numbers. They exist only in the reader, made of such tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, NamedTuple, Self, TypeAlias

from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import DType
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Shape
from tilewright.records import record
from tilewright.runtime import edges


class Packed(NamedTuple):
    """How a value leaves the model."""

    edge: edges.Edge
    tensors: tuple[Node, ...]
    dtype: DType
    shape: Shape | None


@record
class Compound:
    @property
    def kind(self) -> str:
        """What a message calls it."""
        raise NotImplementedError

    def packed(self, b: Builder) -> Packed:
        raise NotImplementedError

    def map(self, change: Callable[[Node], Node]) -> Self:
        """The same value, made of other tensors."""

        def changed(part: Any) -> Any:
            if isinstance(part, tuple):
                return tuple(map(changed, part))
            return mapped(part, change) if isinstance(part, Node | Compound) else part

        return replace(self, **{x.name: changed(getattr(self, x.name)) for x in fields(self)})


Value: TypeAlias = Node | Compound


def mapped(value: Value, change: Callable[[Node], Node]) -> Value:
    return change(value) if isinstance(value, Node) else value.map(change)


def kind_of(value: Value) -> str:
    return f"a tensor of {value.dtype}" if isinstance(value, Node) else value.kind


def packed(b: Builder, value: Value) -> Packed:
    if isinstance(value, Node):
        return Packed(edges.PLAIN, (value,), value.dtype, value.shape)
    return value.packed(b)


@record
class Text(Compound):
    """A tensor of strings, as their codes in the model's vocabulary."""

    codes: Node
    kind = "a tensor of strings"

    def packed(self, b: Builder) -> Packed:
        return Packed(edges.Strings(), (self.codes,), edges.TEXT, self.codes.shape)


@record
class Nothing(Compound):
    """An optional without an element. One with an element is just that element."""

    edge: edges.Edge
    dtype: DType
    kind = "an empty optional"

    def packed(self, b: Builder) -> Packed:
        return Packed(edges.Absent(self.edge), (), self.dtype, None)


@record
class Dictionary(Compound):
    """Two vectors of one length."""

    keys: Node | Text
    values: Node | Text
    kind = "a map"

    def packed(self, b: Builder) -> Packed:
        keys, values = packed(b, self.keys), packed(b, self.values)
        edge = edges.Map(keys.edge, values.edge)
        return Packed(edge, keys.tensors + values.tensors, values.dtype, None)


@record
class Records(Compound):
    """A sequence of maps with the same keys, as a matrix with a column for each."""

    keys: tuple[int, ...] | tuple[str, ...]
    table: Node
    kind = "a sequence of maps"

    def packed(self, b: Builder) -> Packed:
        return Packed(edges.Records(self.keys), (self.table,), self.table.dtype, None)
