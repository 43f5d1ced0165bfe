"""The one block of memory that holds a model's constants. They never pass through LLVM."""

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
            self.nbytes += -(-ints([node.type.nbytes])[0] // ALIGNMENT) * ALIGNMENT
        return self._placed[key][0]

    def build(self) -> Array:
        block = weights_buffer(self.nbytes)
        for offset, node in self._placed.values():
            (end,) = ints([offset + node.type.nbytes])
            destination = block[offset:end].view(node.dtype).reshape(ints(node.shape))
            (source,) = node.operands or [node]
            assert isinstance(source.op, ops.Constant)
            if isinstance(node.op, Pack):
                node.op.fill(destination, source.op.value)
            else:
                destination[...] = source.op.value
        return block
