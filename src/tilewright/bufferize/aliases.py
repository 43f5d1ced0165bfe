"""Where two values may share memory: parts of a concat, and operands that a kernel overwrites."""

from collections.abc import Container, Sequence

from tilewright.bufferize.schedule import Rows
from tilewright.ir import ops
from tilewright.ir.access import before_reshapes, only_reshapes
from tilewright.ir.graph import Graph, Node
from tilewright.ir.sizes import Size, product
from tilewright.passes.assemble import PartWriters
from tilewright.plans.kernels import LoopKernel
from tilewright.records import record


@record
class Part:
    """A value's place in a concat, `offset` bytes in."""

    concat: Node
    offset: Size
    rows: Rows | None


def parts_of(concat: Node) -> list[Part]:
    """The place of each operand."""
    assert isinstance(concat.op, ops.Concat)
    axis, parts = concat.op.axis, []
    rows = None if product(concat.shape[:axis]) == 1 else Rows(axis, product(concat.shape[axis:]))
    offset: Size = 0
    for operand in concat.operands:
        parts.append(Part(concat, offset, rows))
        offset += product(operand.shape[axis:]) * operand.dtype.itemsize
    return parts


def parts_made_in_place(graph: Graph, concats: Sequence[Node]) -> dict[Node, Part]:
    """The values whose producers write straight into a concat."""
    writers, placed = PartWriters(graph), {}
    for concat in concats:
        for position, part in enumerate(parts_of(concat)):
            operand = concat.operands[position]
            axis = writers.row_axis(concat, position, operand)
            if axis is not None and before_reshapes(operand) not in placed:
                rows = part.rows and Rows(axis, part.rows.pitch)
                placed[before_reshapes(operand)] = Part(concat, part.offset, rows)
    return placed


def may_overwrite(kernel: ops.Kernel, positions: Container[int]) -> bool:
    """Whether it needs each element of those operands only for that element of its results."""
    if not isinstance(kernel.description, LoopKernel):
        return False
    pending = [x for position, x in enumerate(kernel.body.inputs) if position in positions]
    seen = set(pending)
    while pending:
        for user in pending.pop().users.keys() - seen:
            if not (isinstance(user.op, ops.Pointwise) or only_reshapes(user)):
                return False
            seen.add(user)
            pending.append(user)
    return True
