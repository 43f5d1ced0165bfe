"""Emits the calls that launch kernels."""

from collections.abc import Mapping, Sequence

from tilewright.bufferize import schedule
from tilewright.codegen.context import RunContext
from tilewright.ir.dtypes import I64
from tilewright.ir.origins import Origins
from tilewright.ir.sizes import Size, minimum
from tilewright.kernels.blocks import THREADS
from tilewright.kernels.launches import Header, Launch
from tilewright.kernels.routines import Argument, Routine, Word
from tilewright.vector import ir
from tilewright.vector.ir import POINTER, Value

CYCLES_PER_THREAD = 3000
"""Less work than this takes a second thread longer to pick up than to do."""

SECOND_LAUNCH_SHARE = 128
"""About so many times less work is left for a second launch."""


class Launcher:
    def __init__(
        self, context: RunContext, launches: Mapping[schedule.Launch, Launch], origins: Origins
    ) -> None:
        self.context, self.b, self.launches, self.origins = context, context.b, launches, origins
        self._numbers = {step: number for number, step in enumerate(launches)}
        self._arguments = ir.Instruction(ir.Reserve(0), (), (Value(POINTER, self.b.function.body),))
        self.b.function.body.instructions.insert(0, self._arguments)

    def launch(self, step: schedule.Launch, scratch: Value, addresses: Sequence[Value]) -> None:
        b, body, launch = self.b, step.kernel.body, self.launches[step]

        def value(word: Word) -> Value:
            if isinstance(word, Routine | str):
                name = word if isinstance(word, str) else word.name
                return b.emit(ir.AddressOf(name), [], POINTER)
            return addresses[word.position] if isinstance(word, Argument) else b.size(word)

        words = [b.constant(self._numbers[step]), scratch, b.size(launch.scratch), b.constant(0)]
        words += map(value, launch.closure)
        (arguments,) = self._arguments.results
        assert isinstance(self._arguments.op, ir.Reserve)
        self._arguments.op = ir.Reserve(max(self._arguments.op.nbytes, 8 * len(words)))
        for i, word in enumerate(words):
            b.store(word, b.offset(arguments, i, I64))
        if fault := self.origins.index_fault(step.node):
            self.context.explain(fault.problem, [b.size(size) for size in fault.shown])
        any_elements: Size = minimum(sum(x.type.count for x in body.outputs), 1)
        task = value(launch.closure[0])

        def run(tasks: Size, cycles: Size) -> None:
            threads = b.min(b.size(THREADS), b.max(b.size(cycles // CYCLES_PER_THREAD), 1))
            self.context.parallel_for(
                task, arguments, b.size(tasks) * b.size(any_elements), threads
            )

        run(launch.tasks, launch.cycles)
        if launch.second_tasks != 0:
            b.store(b.constant(1), b.offset(arguments, Header.IS_SECOND.value, I64))
            run(launch.second_tasks, launch.cycles // SECOND_LAUNCH_SHARE)
