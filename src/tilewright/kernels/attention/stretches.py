"""Cuts the keys into stretches, each of which lies within one page if the cache is in pages."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.ir.caches import PAGED
from tilewright.ir.dtypes import I64
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, flatten
from tilewright.ir.sizes import Size, ceil_div, maximum, minimum, product
from tilewright.kernels.blocks import Blocks, Span
from tilewright.kernels.task import Task
from tilewright.plans.kernels import AttentionKernel
from tilewright.plans.streams import PagedAttentionKernel, corner_of, first_key
from tilewright.runtime.abi import PAGE
from tilewright.vector.builder import Values
from tilewright.vector.ir import POINTER, Value

STRETCH = PAGE


class Stretches:
    """The cuts are the same for a cache in one piece, and so the bits are."""

    def __init__(self, task: Task, kernel: AttentionKernel) -> None:
        self._task, self._attention = task, kernel.anchor
        caches = kernel.caches if isinstance(kernel, PagedAttentionKernel) else ()
        self._axes = {task.body.inputs[position]: axis for position, axis in caches}
        firsts = (first_key(*x, self._attention) or 0 for x in self._axes.items())
        self._first: Size = next(firsts, 0)
        """The position of key 0, which a window moves on."""
        self._keys = self._attention.operands[1].shape[-2]
        self._skew = self._first % PAGE
        self.count = Blocks(self._keys, STRETCH).count
        if self._skew != 0:
            self.count = ceil_div(self._keys + self._skew, STRETCH) * minimum(self._keys, 1)

    def span(self, number: Size) -> Span:
        b = self._task.b
        if self._skew == 0:
            return Blocks(self._keys, STRETCH).span(b, number, STRETCH)
        start = b.let(maximum(number * STRETCH - self._skew, 0))
        end = minimum((number + 1) * STRETCH - self._skew, self._keys)
        return start, b.let(end - start, STRETCH + 1)

    @contextmanager
    def located(self, head: Index, number: Size) -> Iterator[None]:
        """Moves each cache's address, so that this stretch seems to be where one piece has it."""
        task, inputs = self._task, self._task.elements.inputs
        given = {cache: inputs[cache] for cache in self._axes}
        if given:
            page = self._first // PAGE + number

            def moved() -> Values:
                return [self._moved(cache, table, head, page) for cache, table in given.items()]

            is_paged = task.word(task.keep.word(PAGED)) > 0
            inputs |= zip(
                given, task.b.branch(is_paged, moved, lambda: [*given.values()]), strict=True
            )
        yield
        inputs |= given

    def _moved(self, cache: Node, table: Value, head: Index, page: Size) -> Value:
        b, axis = self._task.b, self._axes[cache]
        lane = flatten(corner_of(cache, self._attention, head)[:axis], cache.shape[:axis])
        room, row = cache.shape[axis], product(cache.shape[axis + 1 :])
        start = b.load(POINTER, b.at(table, lane * ceil_div(room, PAGE) + page, I64))
        return b.at(start, -(lane * room + page * PAGE) * row, cache.dtype)
