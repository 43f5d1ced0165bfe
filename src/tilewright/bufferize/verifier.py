"""Follows a schedule step by step. A failure is a fault in bufferization, never in the model."""

from collections.abc import Iterable

from tilewright.bufferize import schedule as s
from tilewright.bufferize.schedule import Buffer, Schedule, Step, Tensor
from tilewright.ir import ops
from tilewright.ir.access import accesses
from tilewright.ir.graph import Node
from tilewright.ir.indexing import coordinates, flatten, without_remainders
from tilewright.ir.sizes import Size, symbols_in


class MalformedScheduleError(AssertionError):
    pass


def verify(schedule: Schedule) -> None:
    run = _Run(schedule)
    for number, step in enumerate(schedule.steps):
        source = f" from {step.node.sources}" if isinstance(step, s.Work) else ""
        run.subject = f"step {number} ({type(step).__name__}{source})"
        run.take(step)
    run.subject = "the schedule"
    homes = [s.InOutput(position) for position in range(len(schedule.outputs))]
    run.expect([x.buffer.home for x in schedule.outputs] == homes, "mixes up its outputs")
    run.expect(all(x.fills_buffer for x in schedule.outputs), "returns part of a block")
    run.expect(run.blocks == {x.buffer for x in schedule.outputs}, "loses or leaks a block")


class _Run:
    def __init__(self, schedule: Schedule) -> None:
        self.subject = ""
        self.unbound = set(schedule.binds)
        self.blocks: set[Buffer] = set()
        self.slots: list[set[Size]] = []
        self.tenants: dict[int, Buffer] = {}
        self.evicted: set[Buffer] = set()
        self.written: set[Buffer] = set()
        self.overwritten: set[Node] = set()
        """The values whose buffers a kernel has reused."""

    def expect(self, condition: bool, problem: str) -> None:
        if not condition:
            raise MalformedScheduleError(f"{self.subject} {problem}")

    def take(self, step: Step) -> None:
        match step:
            case s.Require(check):
                self._use(check.symbols)
            case s.Reserve(slots):
                self._use(size for sizes in slots for size in sizes)
                self.slots += map(set, slots)
            case s.Allocate(buffer):
                self._use([buffer.nbytes])
                self.expect(buffer not in self.blocks, "allocates a block twice")
                self.blocks.add(buffer)
            case s.Release(buffer):
                self.expect(buffer in self.blocks, "releases what is not allocated")
                self.blocks.remove(buffer)
            case s.Work():
                self._work(step)

    def _use(self, sizes: Iterable[Size]) -> None:
        self.expect(self.unbound.isdisjoint(symbols_in(sizes)), "uses a size before it is bound")

    def _work(self, step: s.Work) -> None:
        values = [] if isinstance(step, s.Copy) else [*map(_reshaped, step.node.operands)]
        self.expect(self.overwritten.isdisjoint(values), "reads a value that was overwritten")
        if isinstance(step, s.Control):
            self.blocks.update(x.buffer for x in step.results)
            for region in step.regions:
                verify(region)
        self.unbound.difference_update(step.node.op.binds)
        had_contents = [x.buffer in self.written for x in step.operands]
        is_in_place = isinstance(step, s.Append) and step.results[0] is step.operands[0]
        results = () if is_in_place else step.results
        for result in results:
            self._write(result)
        # After the writes, so that a result in an operand's slot is noticed.
        for operand, is_written in zip(step.operands, had_contents, strict=True):
            self._read(operand, is_written)
        for position, value in enumerate(values):
            operand = step.operands[position]
            if any(x.buffer is operand.buffer and x.fills_buffer for x in results):
                self.expect(_reads_in_step(step, position), "overwrites what it still needs")
                self.overwritten.add(value)

    def _write(self, tensor: Tensor) -> None:
        buffer, home = tensor.buffer, tensor.buffer.home
        self._use([tensor.offset, tensor.rows.pitch if tensor.rows else 0, *tensor.type.shape])
        self.expect(not isinstance(home, s.InInput | s.InWeights), "writes what it only borrows")
        if isinstance(home, s.InWorkspace):
            room = buffer.nbytes if home.room is None else home.room
            fits = home.slot < len(self.slots) and room in self.slots[home.slot]
            self.expect(fits, "writes to a slot that may be too small")
            if self.tenants.setdefault(home.slot, buffer) is not buffer:
                self.evicted.add(self.tenants[home.slot])
                self.tenants[home.slot] = buffer
        self._expect_live(buffer)
        self.written.add(buffer)

    def _read(self, tensor: Tensor, is_written: bool) -> None:
        self.expect(tensor.rows is None, "has an operand that is not dense")
        if not isinstance(tensor.buffer.home, s.InInput | s.InWeights):
            self.expect(is_written or tensor.type.nbytes == 0, "reads what nothing has written")
            self._expect_live(tensor.buffer)

    def _expect_live(self, buffer: Buffer) -> None:
        if isinstance(buffer.home, s.InWorkspace):
            self.expect(buffer not in self.evicted, "uses a buffer whose slot another has taken")
        else:
            self.expect(buffer in self.blocks, "uses a block that is not allocated")


def _reshaped(node: Node) -> Node:
    return _reshaped(node.operands[0]) if isinstance(node.op, ops.Reshape) else node


def _reads_in_step(step: s.Work, position: int) -> bool:
    """Whether the kernel reads each element of an operand just where it writes one."""
    if not isinstance(step, s.RunKernel) or step.kernel.description.anchors:
        return False
    body = step.kernel.body
    operand, shape = body.inputs[position], body.outputs[0].shape
    index = coordinates("i", shape)
    read = {flatten(own, x.shape) for x, own in accesses(body, index) if x is operand}
    return set(map(without_remainders, read)) == {flatten(index, shape)} or 0 in shape
