"""A task function of a kernel's own, for those that are no arrangement of routines."""

from tilewright.ir.dtypes import DType
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index
from tilewright.ir.sizes import Size, round_up
from tilewright.kernels.blocks import THREADS
from tilewright.kernels.launches import (
    TASK_PARAMETERS,
    CallSite,
    Header,
    Launch,
    enter_task,
    header_word,
    is_last_of,
    poll,
)
from tilewright.kernels.routines import Captures, Frame
from tilewright.runtime.abi import ALIGNMENT, Status
from tilewright.vector.ir import POINTER, STATUS, Module, Value

TRIPS_PER_POLL = 1 << 16


class Task(Frame):
    """One of the equal parts that a kernel's work is split into."""

    def __init__(self, module: Module, site: CallSite) -> None:
        super().__init__(module, site.name, TASK_PARAMETERS, site.target)
        self.site, self.body, self.keep = site, site.body, Captures()
        enter_task(self)
        self._shared_bytes: Size = 0
        for node, argument in site.inputs.items():
            self.elements.inputs[node] = self.word(self.keep.word(argument), POINTER)
        self.outputs = {
            node: [self.word(self.keep.word(x), POINTER) for x in arguments]
            for node, arguments in site.outputs.items()
        }
        pitches = [pitch for _, pitch in site.rows.values()]
        for symbol in (THREADS, *self.body.size_arguments(), *pitches):
            self.b.sizes[symbol] = self.word(self.keep.word(symbol))
        self.index = self.b.name(self.b.arguments[1])

    def scratch(self, dtype: DType, length: Size) -> Value:
        """Room that only this thread uses, and that holds junk when a task starts."""
        return self.room(self.site.reserve(dtype, length))

    def shared(self, dtype: DType, length: Size) -> Value:
        """Room that all tasks see, from the first launch to the second."""
        b = self.b
        start, pitch = header_word(b, Header.SCRATCH, POINTER), header_word(b, Header.PITCH)
        address = b.at(b.offset(start, pitch * b.size(THREADS)), self._shared_bytes)
        self._shared_bytes += round_up(length * dtype.itemsize, ALIGNMENT)
        return address

    def round(self) -> Value:
        return header_word(self.b, Header.ROUND)

    def is_second_launch(self) -> Value:
        return self.round() > 0

    def write(self, node: Node, index: Index, value: Value) -> None:
        """Stores an element of `node`, if that is an output."""
        for address in self.outputs.get(node, ()):
            self.elements.store(value, address, self.site.offset(node, index), node.dtype)

    def poll(self) -> None:
        poll(self.b, *self.b.arguments[2:])

    def poll_at(self, counter: Value, period: int = TRIPS_PER_POLL) -> None:
        with self.b.when(is_last_of(self.b, counter, period)):
            self.poll()

    def finish(self, tasks: Size, cycles: Size, second_tasks: Size = 0, rounds: Size = 1) -> Launch:
        self.b.finish(self.b.constant(Status.OK, STATUS))
        name, costs = self.site.name, (self.site.scratch_bytes, cycles, self._shared_bytes)
        closure = self.keep.close(name)
        return Launch(name, closure, tasks, *costs, second_tasks, (*self.callees,), rounds)
