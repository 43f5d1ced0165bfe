"""Launches kernels from tables, so that each costs the entry one call and not a hundred stores.

The entry puts each value that a launch needs into a numbered *cell*, once. Each word is a fixed
number, to which a few add a cell. A table has the counts of both, the numbers, and then each such
word's position and cell. They take 32 bits each, as a table is seldom in cache. A negative cell is
a constant's place in the table of weights. Each launch has a table of its operands, which fills the
first cells, and shares one of its arguments with the layers that are like it.
"""

import struct
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from tilewright.bufferize import schedule
from tilewright.codegen.context import RunContext
from tilewright.ir.dtypes import I32, I64
from tilewright.ir.origins import Origins
from tilewright.ir.sizes import Expr
from tilewright.kernels.blocks import THREADS, team_for
from tilewright.kernels.launches import Header, Launch
from tilewright.kernels.routines import Argument, Frame, Routine, Word
from tilewright.records import record
from tilewright.runtime.abi import Context, Status
from tilewright.vector import ir
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import INDEX, POINTER, STATUS, Type, Value

SECOND_LAUNCH_SHARE = 128
"""About so many times less work is left for a second launch."""

SHORT_LIMIT = 1 << 31

_ZERO, _NUMBER, _SCRATCH, _FIRST_OPERAND = range(4)
"""The first cells."""

_AT_ONCE = 8
"""A table's numbers are copied so many at a time."""

_AMOUNTS = 5
"""Before the arguments come the tasks, second tasks, rounds, cycles and the results' elements."""


class Address(NamedTuple):
    start: Value | int
    """Or the number of a constant."""
    offset: int = 0


class _Pair(NamedTuple):
    cell: int
    added: int = 0


@record
class Start(Routine):
    """Takes the context, the weights, the cells, room for the words, and the two tables."""

    parameters = (POINTER,) * 6

    def define(self, frame: Frame, arguments: Values) -> Value:
        b, (context, weights, cells, words, operands, table) = frame.b, arguments

        def word(address: Value, number: Value | int, type: Type = INDEX) -> Value:
            return b.load(type, b.offset(address, number, I64))

        _fill(b, b.offset(cells, _NUMBER, I64), operands, weights, cells)
        _fill(b, words, table, weights, cells)
        tasks, second_tasks, rounds, cycles, elements = (word(words, i) for i in range(_AMOUNTS))
        given = b.offset(words, _AMOUNTS, I64)
        parallel_for = b.load(POINTER, b.offset(context, Context.parallel_for.offset))
        b.sizes[THREADS] = b.load(INDEX, b.offset(context, Context.threads.offset))

        def run(number: Value, count: Value, work: Value) -> None:
            b.store(number, b.offset(given, Header.ROUND.value, I64))
            task, threads = word(given, len(Header), POINTER), b.size(team_for(b.name(work)))
            values = [context, task, given, count * b.min(elements, 1), threads]
            (status,) = b.call(parallel_for, values, STATUS)
            b.return_if(b.compare("ne", status, Status.OK), status)

        with b.loop(0, rounds) as number:
            run(number, tasks, cycles)
        with b.when(second_tasks > 0):
            run(rounds, second_tasks, cycles / SECOND_LAUNCH_SHARE)
        return b.constant(Status.OK, STATUS)


def _fill(b: Builder, words: Value, table: Value, weights: Value, cells: Value) -> None:
    def read(address: Value, position: Value | int, *lanes: int) -> Value:
        return b.convert(b.load(Type(I32, lanes), b.offset(address, position, I32)), I64)

    count, numbers = read(table, 0), b.offset(table, 2, I32)
    with b.loop(0, count, _AT_ONCE) as i:
        b.store(read(numbers, i, _AT_ONCE), b.offset(words, i, I64))
    with b.loop(count, count + 2 * read(table, 1), 2) as i:
        position, cell = read(numbers, i), read(numbers, i + 1)
        place = b.select(cell < 0, b.offset(weights, ~cell, I64), b.offset(cells, cell, I64))
        b.store(b.load(INDEX, place) + read(numbers, position), b.offset(words, position, I64))


def _padded(words: int) -> int:
    return words + -words % _AT_ONCE


START = Start()


class _Room:
    """Words of stack space, whose number is known only at the end."""

    def __init__(self, b: Builder) -> None:
        self.address, self.count = b.reserve(0), 0
        self._instruction = b.function.body.instructions[0]

    def hold(self, count: int) -> None:
        self.count = max(self.count, count)
        self._instruction.op = ir.Reserve(8 * self.count)


class Launcher:
    def __init__(
        self,
        context: RunContext,
        weights: Value,
        launches: Mapping[schedule.RunKernel, Launch],
        origins: Origins,
    ) -> None:
        self.context, self.b, self.launches, self.origins = context, context.b, launches, origins
        self._weights, self._cells, self._words = weights, _Room(self.b), _Room(self.b)
        self._numbers = {step: number for number, step in enumerate(launches)}
        most = max((len(step.operands) + len(step.results) for step in launches), default=0)
        self._cells.hold(_NUMBER + _padded(_FIRST_OPERAND - _NUMBER + most))
        self.b.store(self.b.constant(0), self._cells.address)
        self._filled: dict[Value, tuple[int, ir.Block]] = {}
        """The cell of each value, and the block in which it was stored there."""
        self._arguments: dict[int, list[Word | _Pair]] = {}
        """By the identity of a launch."""

    def launch(
        self, step: schedule.RunKernel, scratch: Value, addresses: Sequence[Address]
    ) -> None:
        b, launch = self.b, self.launches[step]
        operands = [_Pair(_ZERO, self._numbers[step]), _Pair(self._cell(scratch))]
        operands += [_Pair(self._cell(x) if isinstance(x, Value) else ~x, n) for x, n in addresses]
        if id(launch) not in self._arguments:
            self._arguments[id(launch)] = _arguments(launch, step)
        words = [x if isinstance(x, _Pair) else self._pair(x) for x in self._arguments[id(launch)]]
        self._words.hold(_padded(len(words)))
        if fault := self.origins.index_fault(step.node):
            self.context.explain(fault.problem, [b.size(size) for size in fault.shown])
        rooms = self._cells.address, self._words.address
        tables = self._table(operands), self._table(words)
        (status,) = b.call(
            START.name, [self.context.address, self._weights, *rooms, *tables], STATUS
        )
        b.return_if(b.compare("ne", status, Status.OK), status)

    def _pair(self, word: Word) -> _Pair:
        if isinstance(word, Expr):
            return _Pair(self._cell(self.b.size(word)))
        assert isinstance(word, str)
        return _Pair(self._cell(self.b.emit(ir.AddressOf(word), [], POINTER)))

    def _table(self, pairs: Sequence[_Pair]) -> Value:
        pairs = [*map(self._short, pairs), *[_Pair(_ZERO)] * (_padded(len(pairs)) - len(pairs))]
        sums = [(position, x.cell) for position, x in enumerate(pairs) if x.cell != _ZERO]
        numbers = [len(pairs), len(sums), *(x.added for x in pairs), *chain(*sums)]
        return self.b.data(struct.pack(f"<{len(numbers)}i", *numbers))

    def _short(self, pair: _Pair) -> _Pair:
        """A number that takes more than 32 bits is added here, and the sum gets a cell."""
        b, (cell, added) = self.b, pair
        if -SHORT_LIMIT <= added < SHORT_LIMIT:
            return pair
        start, place = (self._weights, ~cell) if cell < 0 else (self._cells.address, cell)
        return _Pair(self._cell(b.load(INDEX, b.offset(start, place, I64)) + added))

    def _cell(self, value: Value) -> int:
        """A cell only ever holds one value, so a later trip of a loop finds it as it was."""
        if value.constant == 0:
            return _ZERO
        cell, block = self._filled.get(value, (self._cells.count, None))
        if block is None or not block.open:
            self._cells.hold(cell + 1)
            self.b.store(value, self.b.offset(self._cells.address, cell, I64))
            self._filled[value] = cell, self.b.block
        return cell


def _arguments(launch: Launch, step: schedule.RunKernel) -> list[Word | _Pair]:
    """With the pair of each word that is the same wherever it is launched."""

    def known(word: Word) -> Word | _Pair:
        if isinstance(word, Argument):
            return _Pair(_FIRST_OPERAND + word.position)
        if isinstance(word, Routine):
            return word.name
        return word if isinstance(word, Expr | str) else _Pair(_ZERO, word)

    elements = sum(x.type.count for x in step.kernel.body.outputs)
    amounts = map(
        known, (launch.tasks, launch.second_tasks, launch.rounds, launch.cycles, elements)
    )
    joint = launch.joint and len(Header) + launch.joint
    extents = (_Pair(_ZERO, 8 * words) for words in (len(Header) + len(launch.closure), joint))
    header = _Pair(_NUMBER), *extents, _Pair(_SCRATCH), known(launch.scratch), _Pair(_ZERO)
    return [*amounts, *header, *map(known, launch.closure)]
