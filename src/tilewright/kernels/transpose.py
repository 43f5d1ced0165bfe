"""The kernel for a transpose that nothing absorbed: square blocks that fit the first cache."""

from tilewright.ir.indexing import Index, coordinates, flatten, unflatten
from tilewright.ir.sizes import Size, known_le, product
from tilewright.kernels.blocks import Blocks
from tilewright.kernels.launches import Launch
from tilewright.kernels.loops import emit_loops
from tilewright.kernels.matrices import MOST_WOVEN, Matrix, stage
from tilewright.kernels.task import Task
from tilewright.plans.kernels import LoopKernel, TransposeKernel
from tilewright.targets.target import WIDEST_SPAN

BLOCK = 64


def emit_transpose(task: Task, kernel: TransposeKernel) -> Launch:
    b, node = task.b, kernel.anchor
    shape, (address,) = node.shape, task.outputs[node]

    def plane(axis: int, others: Index) -> Matrix:
        def index(row: Size, column: Size) -> Index:
            return (*others[:axis], row, *others[axis:], column)

        return Matrix(node, index, shape[axis], shape[-1])

    for axis in range(node.rank - 1):
        others = shape[:axis] + shape[axis + 1 : -1]
        if _suits_squares(plane(axis, coordinates("i", others))):
            break
    else:
        return emit_loops(task, LoopKernel())  # Rows stay contiguous or nearly, or nothing is.

    height = BLOCK * BLOCK // MOST_WOVEN if known_le(shape[-1], MOST_WOVEN) else BLOCK
    down, across = Blocks(shape[axis], height), Blocks(shape[-1], BLOCK)
    grid = (*others, down.count, across.count)
    *outer, row_block, column_block = unflatten(task.index, grid)
    source = plane(axis, tuple(outer))
    rows, columns = down.span(b, row_block), across.span(b, column_block)
    to = b.at(address, flatten(source.index(rows[0], columns[0]), shape), node.dtype)
    stage(task, source, rows, columns, to, product(shape[axis + 1 :]), node.dtype)
    return task.finish(product(grid), node.type.count // 2)


def _suits_squares(plane: Matrix) -> bool:
    """Columns as short as a pixel's colours fill no square. A shuffled load takes them apart."""
    layout = plane.in_memory
    if layout is None or not plane.lies_by_columns:
        return False
    return not known_le(layout.column_stride, WIDEST_SPAN)
