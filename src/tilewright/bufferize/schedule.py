"""A schedule: the steps of a run, in order, over buffers that each have a home.

A region of a branch or a loop has a schedule of its own, which starts and ends each time that it
runs. It borrows its inputs, and hands over a block for each output.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from tilewright.ir import ops
from tilewright.ir.graph import Check, Node, TensorType
from tilewright.ir.sizes import Size, Symbol
from tilewright.records import record

# Homes


@record
class InInput:
    """The caller's memory. Only an `Append` writes it, and then it is a stream's state."""

    position: int


@record
class InWeights:
    number: int


@record
class InWorkspace:
    """Buffers whose lives do not overlap share a slot."""

    slot: int
    room: Size | None = None
    """What it may need, if its size is not known at the start."""


@record
class InBlock:
    """A block of its own, as its size is not known at the start or a region has made it."""


@record
class InOutput:
    """A block of its own that outlives the schedule."""

    position: int


Home: TypeAlias = InInput | InWeights | InWorkspace | InBlock | InOutput


@dataclass(eq=False)
class Buffer:
    nbytes: Size
    home: Home = field(default_factory=InBlock)


@record
class Rows:
    """The axes from `axis` on make a dense row, and rows start `pitch` elements apart."""

    axis: int
    pitch: Size


@record
class Tensor:
    """A value of the graph, `offset` bytes into a buffer. Without `rows` it is dense."""

    type: TensorType
    buffer: Buffer
    offset: Size = 0
    rows: Rows | None = None

    @property
    def fills_buffer(self) -> bool:
        return self.offset == 0 and self.rows is None and self.type.nbytes == self.buffer.nbytes


# Steps


@record
class Require:
    check: Check


@record
class Reserve:
    """Allocates a workspace, until the schedule ends. A slot is as large as its largest size.

    The slots of a second workspace are numbered on from those of the first.
    What kernels need for scratch is not known until they are emitted, and follows the slots.
    """

    slots: tuple[tuple[Size, ...], ...]


@record
class Allocate:
    buffer: Buffer


@record
class Release:
    buffer: Buffer


@record(eq=False)
class Work:
    """A step that does what a node of the graph says. Its operands are dense."""

    node: Node
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]


class RunKernel(Work):
    @property
    def kernel(self) -> ops.Kernel:
        assert isinstance(self.node.op, ops.Kernel)
        return self.node.op


class BindSize(Work):
    """Reads the size that its node binds from its operand."""


class Seed(Work):
    """Fills its result with random bits."""


class Append(Work):
    """Its result is its first operand, unless that is in pages and must be read in one piece.

    Where that can happen, the result has a buffer of its own, which is empty in any other call.
    """


class Copy(Work):
    """For an output that is already something else, or a part that could not be made in place."""


@record(eq=False)
class Control(Work):
    """Its results are blocks that the regions have allocated."""

    regions: tuple[Schedule, ...]


class Branch(Control):
    pass


class Loop(Control):
    pass


Step: TypeAlias = Require | Reserve | Allocate | Release | Work


@record(eq=False)
class Schedule:
    inputs: tuple[Tensor, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Tensor, ...]
    binds: frozenset[Symbol]
    """The sizes that are not known when it starts."""

    def launches(self) -> Iterator[RunKernel]:
        """Those of its regions too, in the order of the launches' numbers."""
        for step in self.steps:
            if isinstance(step, RunKernel):
                yield step
            for region in step.regions if isinstance(step, Control) else ():
                yield from region.launches()
