"""The kernel for elementwise work and reductions: a loop nest over the outputs' shape.

The axes that the reductions keep come first, and are what tasks split. Each reduction runs once
for such a row, and the remaining axes then loop over its result.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, reduce

from tilewright.ir import ops
from tilewright.ir.access import accesses, is_swept, kept_part, through_views, variables
from tilewright.ir.dtypes import working_type
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import Index, coordinate, coordinates, flatten, split_linear, unflatten
from tilewright.ir.sizes import Shape, Size, ceil_div, known_le, maximum, minimum, product
from tilewright.kernels.blocks import Blocks, pieces, short_tasks
from tilewright.kernels.launches import Launch
from tilewright.kernels.polling import polling_if_long
from tilewright.kernels.task import Task
from tilewright.plans.kernels import LoopKernel
from tilewright.targets import Target
from tilewright.vector.ir import Value

COLUMN_BLOCK = 1024
LONG_ROW = 128
"""Shorter rows are joined with the axis before them, where that keeps accesses contiguous."""

SHORT_ROW = 3
"""Rows that fill so little of a vector are joined even if that takes shuffles or gathers."""

CACHED_BYTES, BYTES_A_CYCLE = 128 << 10, 8
"""Beyond so many, results take the time of memory."""

JAMMED_ROWS = 4
"""Reductions of the same data, as in pairwise distances, share a loop in tiles: unroll and jam."""


def emit_loops(task: Task, kernel: LoopKernel) -> Launch:
    b, elements, body = task.b, task.elements, task.body
    shape = body.outputs[0].shape
    if 0 in shape:
        return task.finish(0, 0)
    symbolic = coordinates("i", shape)
    long = [axis for axis, size in enumerate(shape) if size != 1]
    reductions = _row_reductions(body, symbolic)
    if reductions:
        kept = frozenset().union(*(variables(index) for _, index in reductions))
        inner = [axis for axis in long if symbolic[axis] not in kept]
        # Rows share a vector if neighbours in memory belong to different rows.
        side_by_side = (
            long[-1] not in inner if inner else not any(map(_sweeps_last_axis, reductions))
        )
        columns = long[-1:] if side_by_side else []
    else:
        row_axis = max((axis for axis, _ in task.site.rows.values()), default=0)
        inner, columns = [], _joinable(body, shape, [axis for axis in long if axis >= row_axis])
    reused = _reused(body, symbolic, inner[0]) if len(inner) == 1 and not columns else set()
    outer = [axis for axis in long if axis not in inner + columns]

    may_jam = len(reductions) == 1 and outer == long
    jammed = _axes_to_jam(body, symbolic, outer, task.target) if may_jam else {}

    def sizes(axes: list[int]) -> Shape:
        return tuple(ceil_div(shape[x], jammed.get(x, 1)) for x in axes)

    def place(index: Index, axes: list[int], offset: Size) -> Index:
        positions = dict(zip(axes, unflatten(offset, sizes(axes)), strict=True))
        return tuple(positions.get(axis, position) for axis, position in enumerate(index))

    def finish(index: Index, axes: list[int]) -> None:
        if not axes:
            # An output may lie over an operand, so all is read before anything is written.
            for node, value in [(x, elements.value(x, index)) for x in task.outputs]:
                task.write(node, index, value)
        elif len(axes) == 1:
            elements.across(shape[axes[0]], lambda i: finish(place(index, axes, i), []))
        else:
            elements.each(shape[axes[0]], lambda i: finish(place(index, axes[:1], i), axes[1:]))

    def row(index: Index) -> None:
        for node, own in accesses(body, index) if reductions else ():
            if isinstance(node.op, ops.Reduce) and not is_swept(own):
                elements.value(node, own)
            elif node in reused and own == index:
                keep(node, index)
        finish(index, inner)

    def tile(number: Index) -> None:
        """Past an edge, the last row is reduced again but not written."""
        index, rows = list(number), []
        firsts = {axis: b.let(number[axis]) * count for axis, count in jammed.items()}
        for steps in itertools.product(*map(range, jammed.values())):
            inside = []
            for (axis, first), step in zip(firsts.items(), steps, strict=True):
                index[axis] = b.let(minimum(first + step, shape[axis] - 1), shape[axis])
                inside.append(b.size(first + step) < b.size(shape[axis]))
            rows.append((tuple(index), reduce(Value.__and__, inside)))
        owns = [_row_reductions(body, x)[0][1] for x, _ in rows]
        elements.reduce_together(reductions[0][0], owns)
        for own, is_inside in rows:
            with b.when(is_inside):
                finish(own, [])

    @cache
    def room_for(node: Node) -> Value:
        return task.scratch(working_type(node.dtype), shape[inner[0]])

    def keep(node: Node, index: Index) -> None:
        """Stores a row of costly values that a reduction and the outputs both need."""
        (axis,), dtype = inner, working_type(node.dtype)
        kept = room_for(node)
        elements.across(
            shape[axis],
            lambda i: elements.store(elements.value(node, place(index, inner, i)), kept, i, dtype),
        )
        elements.stored[node] = lambda own: elements.load(kept, own[axis], dtype)

    blocks = Blocks(product(sizes(columns)), elements.width * 4 if reductions else COLUMN_BLOCK)
    rows = product(sizes(outer))
    units = rows * blocks.count
    uncached = maximum(sum(x.type.nbytes for x in body.outputs) - CACHED_BYTES, 0)
    cycles = _cycles(body) // elements.width + units * 8 + uncached // BYTES_A_CYCLE
    chunks = short_tasks(units, cycles)
    span = chunks.span(b, task.index)

    def walk() -> None:
        with (
            pieces(b, span, blocks.count, rows) as (number, low, high),
            b.each(high, low, blocks.count) as block,
        ):
            index, (start, count) = place(symbolic, outer, number), blocks.span(b, block)
            visit = elements.down if reductions else elements.across
            compute = tile if jammed else row
            visit(count, lambda i: compute(place(index, columns, start + i)), blocks.total)
        elements.stored.clear()

    polling_if_long(task, _row_steps(body, symbolic, product(sizes(inner))), walk)
    return task.finish(chunks.count, cycles)


def _row_reductions(body: Graph, index: Index) -> list[tuple[Node, Index]]:
    needed = accesses(body, index)
    return [(x, own) for x, own in needed if isinstance(x.op, ops.Reduce) and not is_swept(own)]


def _axes_to_jam(body: Graph, index: Index, axes: list[int], target: Target) -> dict[int, int]:
    """The sides of a tile, if each step along an axis would read the whole of a matrix again."""
    read = [
        variables(own)
        for x, own in accesses(body, index)
        if isinstance(x.op, ops.Input) and is_swept(own)
    ]
    for axis, following in itertools.pairwise(axes):
        is_shared = any(index[axis] not in used and index[following] in used for used in read)
        if is_shared and not known_le(body.outputs[0].shape[axis], JAMMED_ROWS - 1):
            has_many_registers = known_le(16, product(target.product_tile))
            return {axis: JAMMED_ROWS, following: 4 if has_many_registers else 2}
    return {}


def _row_steps(body: Graph, index: Index, length: Size) -> Size:
    """At least as many as the elements that one row visits, where it writes `length` of them."""
    reduced = {
        (x, is_swept(own)): product(x.operands[0].shape[axis] for axis in x.op.axes)
        for x, own in accesses(body, index)
        if isinstance(x.op, ops.Reduce)
    }
    in_turn = sum(size for (_, is_nested), size in reduced.items() if not is_nested)
    nested = product(size + 1 for (_, is_nested), size in reduced.items() if is_nested)
    return (length + in_turn) * nested


def _reused(body: Graph, index: Index, axis: int) -> set[Node]:
    """The costly nodes of which several passes read the row at `index`, and nothing else."""
    indices: defaultdict[Node, list[Index]] = defaultdict(list)
    for node, own in accesses(body, index):
        if isinstance(node.op, ops.Elementwise) and node.op.function.costly:
            indices[node].append(own)
    shape, row = body.outputs[0].shape, kept_part(index, [axis])
    return {
        node
        for node, owns in indices.items()
        if node.shape == shape and len(owns) > 1 and index in owns
        if all(kept_part(own, [axis]) == row for own in owns)
    }


def _sweeps_last_axis(reduction: tuple[Node, Index]) -> bool:
    node = reduction[0]
    assert isinstance(node.op, ops.Reduce)
    return set(node.operands[0].shape[node.op.axes[-1] + 1 :]) <= {1}


def _joinable(body: Graph, shape: Shape, long: list[int]) -> list[int]:
    """The last axes, as many as can be walked like one."""
    joined = long[-1:]
    while len(joined) < len(long) and not known_le(LONG_ROW, product(shape[joined[0] :])):
        wider = long[-len(joined) - 1 :]
        if not _is_contiguous(body, shape, wider, known_le(product(shape[joined[0] :]), SHORT_ROW)):
            break
        joined = wider
    return joined


def _is_contiguous(body: Graph, shape: Shape, axes: Sequence[int], may_gather: bool) -> bool:
    before, joined = shape[: axes[0]], shape[axes[0] :]
    variable = coordinate("joined", product(joined))
    for node, index in accesses(body, (*coordinates("i", before), *unflatten(variable, joined))):
        match node.op:
            case ops.Concat() | ops.Pad() if may_gather and _has_whole_rows(node):
                pass
            case ops.Concat(axis) if variable in variables(index[axis : axis + 1]):
                return False
            case ops.Gather() if may_gather and _has_whole_rows(node):
                pass
            case ops.Pad() | ops.Gather() if variable in variables(index):
                return False
            case ops.Input() | ops.Iota() | ops.Sizes() if not may_gather:
                linear = split_linear(flatten(index, node.shape), variable)
                if linear is None or linear[1] not in (0, 1):
                    return False
    return True


def _has_whole_rows(node: Node) -> bool:
    """Whether a concat, a pad or a gather leaves the last axis as it is."""
    data, last = node.operands[0], node.operands[-1]
    if isinstance(node.op, ops.Gather):
        return isinstance(through_views(last, coordinates("i", last.shape))[0].op, ops.Iota)
    return data.shape[-1] == node.shape[-1]


def _cycles(body: Graph) -> Size:
    """As if a vector held one element."""
    total: Size = 2 * maximum(body.outputs[0].type.count, 0)
    for node in body.nodes():
        if isinstance(node.op, ops.Reduce):
            total += 2 * node.operands[0].type.count
        elif isinstance(node.op, ops.Gather):
            total += 8 * node.type.count
        elif isinstance(node.op, ops.Transpose) and node.op.permutation[-1] != node.rank - 1:
            total += 32 * node.type.count
        elif isinstance(node.op, ops.Reshape) and _joins_broken_rows(node):
            total += 128 * node.type.count
        elif isinstance(node.op, ops.Pointwise):
            costly = isinstance(node.op, ops.Elementwise) and node.op.function.costly
            total += node.type.count * (12 if costly else 1)
    return total


def _joins_broken_rows(reshape: Node) -> bool:
    """Each lane then takes a division to find its row."""
    (x,) = reshape.operands
    return isinstance(x.op, ops.Pad | ops.Slice) and x.shape[-1:] != reshape.shape[-1:]
