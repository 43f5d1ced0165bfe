"""A product that multiplies the rows of several streams at once, as `abi.Joint` describes.

Each stream has launched it with its own closure. One of them, the host, stacks the blocks that all
their sources give, multiplies the stack, and hands each sink its own rows of the totals:

    source 0 ─┐ ┌───────┐               ┌────────┐ ┌─ sink 0
    source 1 ─┼─┤ stack │ × a panel  =  │ totals ├─┼─ sink 1
    source 2 ─┘ └───────┘               └────────┘ └─ sink 2

A row's sums do not depend on the rows beside it, so each has the bits that it would have alone.
"""

import ctypes
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace

from tilewright.ir.dtypes import I64
from tilewright.ir.sizes import Size, maximum, minimum
from tilewright.kernels.blocks import fewest_tasks
from tilewright.kernels.launches import (
    TASK_PARAMETERS,
    CallSite,
    Header,
    Launch,
    Worker,
    enter_task,
)
from tilewright.kernels.products.cuts import Axis, Cell
from tilewright.kernels.products.driver import Driver, Range, Walk
from tilewright.kernels.products.sources import Block
from tilewright.kernels.routines import Captures, Closure, ClosureRoutine, Frame, Routine, Slot
from tilewright.plans.products import MOST_PANELS
from tilewright.records import record
from tilewright.runtime.abi import Joint, Status
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import INDEX, POINTER, STATUS, Type, Value

MOST_ROWS = 48
"""A stream with so many has repaid the reading of the weights by itself."""

_JOINT = 1
_LIST = _JOINT + ctypes.sizeof(Joint) // 8
"""Places in the closure of a `JointDispatch`."""


def launch_jointly(site: CallSite, walks: Sequence[Walk]) -> Launch:
    """As `CallSite.launch`, for products of one A by constant weights."""
    rows = minimum(*(x.cuts.rows.total * maximum(2 - x.cuts.items, 0) for x in walks))
    entries, keep = [_entry(site, x) for x in walks], Captures()
    for word in rows, MOST_ROWS, sum(x.joint_tasks for x in entries), 0, 0, 0:
        keep.word(word)
    for entry in entries:
        keep.closure(entry.closure)
        for other in entry.tasks, entry.joint_tasks, entry.joint_driver:
            keep.word(other)
    tasks, cycles = sum(x.tasks for x in entries), sum(x.cycles for x in walks)
    closure = keep.close(JointDispatch())
    return Launch(site.name, closure, tasks, site.scratch_bytes, cycles, joint=_JOINT)


@record
class _Entry:
    """One closure serves both drivers."""

    closure: Closure
    tasks: Size
    joint_tasks: Size
    joint_driver: Routine


def _entry(site: CallSite, walk: Walk) -> _Entry:
    """Each task stacks the rows anew, so there are few."""
    keep, plan, a = Captures(), walk.plan, walk.a
    alone, tasks = walk.driver(site, keep)
    groups = fewest_tasks(walk.cuts.groups.total, MOST_PANELS, 1)
    word, step_words = plan.instruction.result.itemsize, plan.left_step // plan.left_ways
    row = walk.cuts.depth.size * step_words
    stack = Block(a.source, MOST_ROWS if a.by_columns else row, a.by_columns)
    stacked = replace(walk, a=stack, cuts=replace(walk.cuts, most_rows=MOST_ROWS, groups=groups))
    joint = JointDriver(
        driver=replace(alone, **stacked.working_room(site, keep)),
        groups=Axis.of(keep, groups, groups.count),
        by_columns=a.by_columns,
        word=word,
        step_words=keep.size(step_words),
        own_stride=keep.word(a.stride),
        stack=keep.size(site.reserve(I64, (MOST_ROWS * row * word + 7) // 8)),
        stride=keep.size(stack.stride),
    )
    return _Entry(keep.close(alone), tasks, groups.count, joint)


@record
class JointDispatch(Routine):
    """The task function. Its closure has an `abi.Joint`, and then the words of each `_Entry`."""

    parameters = TASK_PARAMETERS

    def define(self, frame: Frame, arguments: Values) -> Value:
        b, (words, number, thread, context) = frame.b, arguments
        enter_task(frame)
        is_host = _field(b, words, "guests") > 0

        def try_entry(slot: Value, rest: Values) -> Values:
            tasks, given = (
                frame.word(b.select(is_host, slot + 2, slot + 1)),
                (*rest, thread, context),
            )

            def jointly() -> Values:
                place = frame.word(slot) + len(Header)
                own = b.offset(words, place, I64), frame.scratch_start
                return b.call(frame.word(slot + 3, POINTER), [*own, *given, words, place], STATUS)

            with b.when(rest[0] < tasks):
                (status,) = b.branch(
                    is_host, jointly, lambda: [frame.invoke(slot, *given, gives=STATUS)]
                )
                b.return_if(rest[0] < tasks, status)
            return [rest[0] - tasks]

        b.fold(_LIST, frame.word(_LIST), 4, [number], try_entry)  # The first closure follows it.
        return b.constant(Status.OK, STATUS)


@record
class JointDriver(ClosureRoutine):
    """A worker that also takes the host's arguments, and the place of its closure in those."""

    driver: Driver
    groups: Axis
    by_columns: bool
    word: int
    """The bytes in a word of A."""
    step_words: Size
    own_stride: Slot
    """Of each stream's block."""
    stack: Size
    stride: Size
    parameters = (*Worker.parameters, POINTER, INDEX)

    def define(self, frame: Frame, arguments: Values) -> Value:
        b, driver, (task, thread, context, host, place) = frame.b, self.driver, arguments
        zero, stack = b.constant(0), frame.room(self.stack)

        def for_each_stream(visit: Callable[[Frame, Value, Value], None]) -> None:
            """`visit` gets its frame, its first row in the stack, and how many it has."""

            def advance(_: Value, carried: Values) -> Values:
                (words, first), own = carried, copy(frame)
                start, pitch = (
                    b.offset(words, x.value, I64) for x in (Header.SCRATCH, Header.PITCH)
                )
                own.scratch_start = b.offset(b.load(POINTER, start), b.load(INDEX, pitch) * thread)
                own.closure, rows = b.offset(words, place, I64), _field(b, words, "rows")
                visit(own, first, rows)
                return _field(b, words, "next", POINTER), first + rows

            b.fold(0, _field(b, host, "guests") + 1, 1, [host, zero], advance)

        def source(cell: Cell, depth: Range) -> Value:
            def add_block(own: Frame, first: Value, rows: Value) -> None:
                block = driver.fetch(own, cell._replace(rows=(zero, rows)), depth)
                stride, words = b.size(self.stride), depth[1] * b.size(self.step_words)
                lines, length = (words, rows) if self.by_columns else (rows, words)
                to = b.offset(stack, (first if self.by_columns else first * stride) * self.word)
                with b.loop(0, lines) as i:
                    line = b.offset(block, i * own.word(self.own_stride) * self.word)
                    operands = [b.offset(to, i * stride * self.word), line, length * self.word]
                    b.call("memcpy", operands, POINTER)

            for_each_stream(add_block)
            return stack

        def sink(cell: Cell, columns: Range, totals: Value) -> None:
            def hand_over(own: Frame, first: Value, rows: Value) -> None:
                start = b.offset(totals, first * b.size(driver.width * driver.itemsize))
                driver.finish(own, cell._replace(rows=(zero, rows)), columns, start)

            for_each_stream(hand_over)

        cell = Cell(zero, (zero, _field(b, host, "all_rows")), self.groups.span(b, task))
        driver.multiply_cell(frame, cell, thread, context, source, sink)
        return b.constant(Status.OK, STATUS)


def _field(b: Builder, words: Value, name: str, type: Type = INDEX) -> Value:
    """Of the `abi.Joint` in a launch's arguments."""
    return b.load(type, b.offset(words, (len(Header) + _JOINT) * 8 + getattr(Joint, name).offset))
