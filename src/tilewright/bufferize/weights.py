"""A model's constants, packed into one block of memory. They never pass through LLVM."""

from collections.abc import Callable
from functools import partial

from tilewright.ir import ops
from tilewright.ir.graph import Node
from tilewright.ir.layouts import Pack
from tilewright.ir.sizes import ints
from tilewright.runtime.memory import Bytes, weights_buffers


class Weights:
    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}
        self._nodes: list[Node] = []

    def number_of(self, node: Node) -> int:
        """The place of a constant, or a packed one, in the table that the entry takes."""
        key = (node.op, *(x.op for x in node.operands))
        if key not in self._numbers:
            self._numbers[key] = len(self._nodes)
            self._nodes.append(node)
        return self._numbers[key]

    @property
    def nbytes(self) -> int:
        return sum(map(_nbytes, self._nodes))

    def packing(self, consume: bool = False) -> tuple[list[Bytes], list[Callable[[], None]]]:
        """Empty memory for each constant, and a job for each that fills it in.

        With `consume` the graph gives up its data, so that a weight is freed once it is packed.
        """
        sources = list(map(_source, self._nodes))
        pending = {number: source.value for number, source in enumerate(sources)}
        for source in sources if consume else ():
            source.release()
        rooms = weights_buffers(list(map(_nbytes, self._nodes)))

        def pack(number: int) -> None:
            node, value = self._nodes[number], pending.pop(number)
            destination = rooms[number].view(node.dtype).reshape(ints(node.shape))
            if isinstance(node.op, Pack):
                node.op.fill(destination, value)
            else:
                destination[...] = value

        return rooms, [partial(pack, number) for number in pending]


def _nbytes(node: Node) -> int:
    return ints([node.type.nbytes])[0]


def _source(node: Node) -> ops.Constant:
    (source,) = node.operands or [node]
    assert isinstance(source.op, ops.Constant)
    return source.op
