"""The one block of memory that holds a model's constants. They never pass through LLVM."""

from collections.abc import Callable
from functools import partial

from tilewright.ir import ops
from tilewright.ir.dtypes import Array
from tilewright.ir.graph import Node
from tilewright.ir.layouts import Pack
from tilewright.ir.sizes import ints
from tilewright.runtime.abi import ALIGNMENT
from tilewright.runtime.memory import weights_buffer


class Weights:
    def __init__(self) -> None:
        self.nbytes = 0
        self._placed: dict[object, tuple[int, Node]] = {}

    def offset_of(self, node: Node) -> int:
        """Places a constant, or a packed one, after those that were asked for before it."""
        key = (node.op, *(x.op for x in node.operands))
        if key not in self._placed:
            self._placed[key] = (self.nbytes, node)
            self.nbytes += -(-max(_nbytes(node), 1) // ALIGNMENT) * ALIGNMENT
        return self._placed[key][0]

    @property
    def extents(self) -> dict[int, int]:
        """The length of the constant at each offset."""
        return {offset: _nbytes(node) for offset, node in self._placed.values()}

    def packing(self) -> tuple[Array, list[Callable[[], None]]]:
        """An empty block, and a job for each constant that fills in its part."""
        block = weights_buffer(self.nbytes)
        return block, [partial(_pack, block[start:], node) for start, node in self._placed.values()]


def _nbytes(node: Node) -> int:
    return ints([node.type.nbytes])[0]


def _pack(room: Array, node: Node) -> None:
    (source,) = node.operands or [node]
    assert isinstance(source.op, ops.Constant)
    destination = room[: _nbytes(node)].view(node.dtype).reshape(ints(node.shape))
    if isinstance(node.op, Pack):
        node.op.fill(destination, source.op.value)
    else:
        destination[...] = source.op.value
