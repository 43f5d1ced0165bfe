"""Where a tensor lies in its storage, which only `as_strided` and its relatives can see."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.symbols import Symbols
from tilewright.frontends.torch.tensors import memory_order
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import I64
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Size
from tilewright.records import record


def is_view(node: Any) -> bool:
    return bool(
        is_view(node.args[0])
        if node.target is operator.getitem
        else getattr(node.target, "is_view", False)
    )


def root_of(node: Any) -> Any:
    """The input or the computed tensor whose storage `node` shares."""
    while is_view(node):
        node = node.args[0]
    return node


def is_strided(node: Any) -> bool:
    return str(node.target).startswith("aten.as_strided")


def strided_nodes(graph: Any) -> list[Any]:
    return [node for node in graph.nodes if is_strided(node)]


def stated_offset(node: Any) -> Any:
    """The offset that one of `strided_nodes` counts from the start of the storage, if any."""
    names = (argument.name for argument in node.target._schema.arguments)
    return (dict(zip(names, node.args, strict=False)) | node.kwargs).get("storage_offset")


@record
class Location:
    """A storage as a vector, and the position in it of a tensor's first element."""

    memory: Node
    offset: Size

    def positions(self, b: Builder, shape: Sequence[Size], strides: Sequence[Size]) -> Node:
        positions = b.full(shape, self.offset, I64)
        for axis, stride in enumerate(strides):
            positions = b.add(positions, b.mul(b.iota(shape, axis), stride))
        return positions

    def view(self, b: Builder, shape: Sequence[Size], strides: Sequence[Size]) -> Node:
        return b.gather(self.memory, [self.positions(b, shape, strides)])


class Locations:
    """An input's offset is known only at the call, so a traced one counts only in a difference."""

    def __init__(self, b: Builder, symbols: Symbols, values: dict[Any, Any]) -> None:
        self._b, self._symbols, self._values = b, symbols, values
        self.known: dict[Any, Location] = {}

    def of(self, node: Any) -> Location:
        if node not in self.known:
            self.known[node] = self._of_view(node) if is_view(node) else self._of_computed(node)
        return self.known[node]

    def _of_view(self, node: Any) -> Location:
        parent = node.args[0].args[0] if node.target is operator.getitem else node.args[0]
        view, base, location = node.meta["val"], parent.meta["val"], self.of(parent)
        if view.dtype != base.dtype:
            raise UnsupportedError("as_strided cannot take a view that has changed its dtype")
        shift = self._symbols.size(view.storage_offset() - base.storage_offset())
        return replace(location, offset=location.offset + shift)

    def _of_computed(self, node: Any) -> Location:
        x, order = self._values[node], memory_order(node.meta["val"])
        if order is None:
            raise UnsupportedError("as_strided cannot take a computed tensor that has gaps")
        return Location(self._b.reshape(self._b.transpose(x, order), [x.type.count]), 0)
