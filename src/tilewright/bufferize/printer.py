"""The text form of a schedule."""

from collections.abc import Iterable, Iterator
from itertools import count

from tilewright.bufferize import schedule as s
from tilewright.bufferize.schedule import Buffer, Schedule, Step, Tensor
from tilewright.ir.sizes import maximum


def format_schedule(schedule: Schedule) -> str:
    """One line a step. A tensor is its home and its type, as in `slot0+64: f32[n, 8]`."""
    return "\n".join(_Printer().lines(schedule))


class _Printer:
    def __init__(self) -> None:
        self.blocks: dict[Buffer, int] = {}
        self.slots = count()

    def lines(self, schedule: Schedule) -> Iterator[str]:
        yield f"schedule({self._tensors(schedule.inputs)}):"
        for step in schedule.steps:
            yield from (f"  {line}" for line in self._step(step))
        yield f"  return {', '.join(self._home(x.buffer) for x in schedule.outputs)}"

    def _step(self, step: Step) -> Iterator[str]:
        match step:
            case s.Require(check):
                yield f"check {check.left} {'==' if check.equal else '<='} {check.right}"
            case s.Reserve(slots):
                for sizes in slots:
                    yield f"reserve slot{next(self.slots)}: {maximum(*sizes)} bytes"
            case s.Allocate(buffer):
                yield f"allocate {self._home(buffer)}: {buffer.nbytes} bytes"
            case s.Release(buffer):
                yield f"release {self._home(buffer)}"
            case s.Work(node, operands, results):
                name = "copy" if isinstance(step, s.Copy) else node.op.name
                name = f"launch {step.kernel.kind}" if isinstance(step, s.RunKernel) else name
                made = filter(None, [self._tensors(results), *map(str, node.op.binds)])
                yield f"{name}({self._tensors(operands)}) -> {', '.join(made)}"
        for region in step.regions if isinstance(step, s.Control) else ():
            yield from (f"  {line}" for line in _Printer().lines(region))

    def _tensors(self, tensors: Iterable[Tensor]) -> str:
        return ", ".join(map(self._tensor, tensors))

    def _tensor(self, tensor: Tensor) -> str:
        offset = f"+{tensor.offset}" if tensor.offset != 0 else ""
        rows = f" pitch {tensor.rows.pitch}" if tensor.rows else ""
        return f"{self._home(tensor.buffer)}{offset}: {tensor.type}{rows}"

    def _home(self, buffer: Buffer) -> str:
        match buffer.home:
            case s.InInput(position):
                return f"input{position}"
            case s.InOutput(position):
                return f"output{position}"
            case s.InWeights(number):
                return f"weight {number}"
            case s.InWorkspace(slot):
                return f"slot{slot}"
            case s.InBlock():
                return f"block{self.blocks.setdefault(buffer, len(self.blocks))}"
