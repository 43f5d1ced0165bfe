"""A model's constants, packed into one block of memory. They never pass through LLVM."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tilewright.bufferize.draining import Drain, trim_heap
from tilewright.ir import ops
from tilewright.ir.dtypes import Array
from tilewright.ir.graph import Node
from tilewright.ir.layouts import MixAndPack, Pack
from tilewright.ir.sizes import ints
from tilewright.runtime.derived import Mixture
from tilewright.runtime.memory import Bytes, weights_buffers

LARGE_MATRIX = 32 << 20
"""In bytes. Such a one is packed in parts."""
_PARTS = 8
_TRIM_EVERY = 16 << 20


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

    @property
    def mixtures(self) -> tuple[Mixture, ...]:
        """The constants that can be worked out from others."""
        return tuple(
            Mixture(number, self._numbers[key], ints(node.shape)[1], node.op.matrix)
            for number, node in enumerate(self._nodes)
            if isinstance(node.op, MixAndPack)
            and (key := (Pack(node.op.width), _source(node))) in self._numbers
        )

    def packing(self, consume: bool = False) -> tuple[list[Bytes], list[Callable[[], None]]]:
        """Empty memory for each constant, and the jobs that fill it in, one after another.

        With `consume` the graph gives up its data, so that a weight is freed once it is packed.
        """
        sources = list(map(_source, self._nodes))
        pending = {number: source.value for number, source in enumerate(sources)}
        for source in sources if consume else ():
            source.release()
        rooms = weights_buffers(list(map(_nbytes, self._nodes)))

        jobs: list[Callable[[], None]] = []
        untrimmed = 0
        for number, (node, room) in enumerate(zip(self._nodes, rooms, strict=True)):
            jobs.append(partial(_pack, node, room, partial(pending.pop, number)))
            if consume and (untrimmed := untrimmed + room.size) >= _TRIM_EVERY:
                jobs.append(trim_heap)
                untrimmed = 0
        return rooms, jobs


def _pack(node: Node, room: Bytes, take: Callable[[], Array]) -> None:
    destination = room.view(node.dtype).reshape(ints(node.shape))
    fill = node.op.fill if isinstance(node.op, Pack) else np.copyto
    (source,) = node.operands or [node]
    if source.rank != 2 or node.rank > 3 or _nbytes(source) < LARGE_MATRIX:
        fill(destination, take())
        return
    drain, step = Drain(take), -(-len(destination) // _PARTS)
    # A part is some panels, which hold columns, or else some rows.
    axis, width = (1, node.op.width) if isinstance(node.op, Pack) else (0, 1)
    for start in range(0, len(destination), step):
        done, end = start * width, (start + step) * width
        _, part, _ = np.split(drain.array, [done, end], axis)
        fill(destination[start : start + step], part)
        drain.free(np.split(drain.array, [end], axis)[0])


def _nbytes(node: Node) -> int:
    return ints([node.type.nbytes])[0]


def _source(node: Node) -> ops.Constant:
    (source,) = node.operands or [node]
    assert isinstance(source.op, ops.Constant)
    return source.op
