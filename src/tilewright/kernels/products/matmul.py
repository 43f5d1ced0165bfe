"""The matmul kernel: one or more products of the same A, and their epilogues."""

from collections.abc import Callable
from functools import partial
from math import lcm
from typing import TypeAlias

from tilewright.ir import ops
from tilewright.ir.access import through_views, variables
from tilewright.ir.convolution import Patches
from tilewright.ir.dtypes import F32
from tilewright.ir.graph import Node
from tilewright.ir.indexing import coordinates, flatten, unflatten
from tilewright.ir.sizes import Size, ceil_div, known_le, maximum, minimum, product, round_up
from tilewright.kernels.blocks import Blocks, few_tasks
from tilewright.kernels.launches import CallSite, Launch
from tilewright.kernels.matrices import Matrix, Strided
from tilewright.kernels.products import sources
from tilewright.kernels.products.cuts import Cuts
from tilewright.kernels.products.driver import Walk
from tilewright.kernels.products.joint import launch_jointly
from tilewright.kernels.products.listed import can_list, listed_source
from tilewright.kernels.products.patches import patches_source
from tilewright.kernels.products.sources import Block, Staging
from tilewright.kernels.sinks import Epilogue
from tilewright.kernels.windows.slide import convolved_rows
from tilewright.plans.kernels import MatMulKernel, SeparableKernel
from tilewright.plans.products import MOST_PANELS, Plan, Product

FEW_ROWS = 32
"""Fewer do not repay reading all of a wide B."""

FINEST_ROWS = 12
"""Panels are grouped only if each thread is then left with about four times so many rows."""

_SourceOfA: TypeAlias = Callable[[Staging, Blocks, Matrix], Block]


def launch_matmul(site: CallSite, kernel: MatMulKernel) -> Launch:
    return site.launch(*(walk.work(site) for walk in _walks(site, kernel, a_source)))


def launch_joint_matmul(site: CallSite, kernel: MatMulKernel) -> Launch:
    return launch_jointly(site, _walks(site, kernel, _strided_source))


def launch_separable(site: CallSite, kernel: SeparableKernel) -> Launch:
    """A task takes all of the panels, so that the depthwise convolution is computed once."""
    depthwise, matmul = kernel.anchors

    def source(staging: Staging, depth: Blocks, a: Matrix) -> Block:
        return staging.staged_rows(convolved_rows(staging, depth, depthwise, a), a.columns)

    taps = depthwise.type.count * product(depthwise.operands[1].shape[:-1])
    epilogue, cycles = Epilogue.of(site.body, matmul), taps // site.target.lanes(F32)
    return site.launch(walk_of(site, epilogue, source, _taken_whole, cycles).work(site))


def _shared_by_tasks(panels: Size, items: Size, rows: Blocks) -> Blocks:
    finest = items * maximum(rows.total // FINEST_ROWS, 1)
    return few_tasks(panels, MOST_PANELS, items * rows.count, finest)


def _taken_whole(panels: Size, items: Size, rows: Blocks) -> Blocks:
    return Blocks(panels, MOST_PANELS)


def _walks(site: CallSite, kernel: MatMulKernel, source: _SourceOfA) -> list[Walk]:
    epilogues = Epilogue.all_of(site.body, kernel.anchors)
    return [walk_of(site, x, source, _shared_by_tasks) for x in epilogues]


def walk_of(
    site: CallSite,
    epilogue: Epilogue,
    source: _SourceOfA,
    grouped: Callable[[Size, Size, Blocks], Blocks],
    source_cycles: Size = 0,
) -> Walk:
    """That of the products that share an epilogue."""
    node, target = epilogue.products[0], site.target
    assert isinstance(node.op, Product)
    plan, rank = node.op.plan, _batch_rank(site, epilogue, node.op.plan)
    a, result = Matrix.any_of(node.operands[0], rank), Matrix.any_of(node, rank)
    items, panels = product(node.shape[:rank]), Blocks(result.columns, plan.width).count
    height = plan.instruction.height

    # Rows are split no further than they must be, as each block reads all of the weights.
    rows = Blocks.even(a.rows, ceil_div(a.rows, plan.rows), height)
    most_rows = minimum(a.rows, plan.rows + height)
    steps = ceil_div(a.columns, plan.left_step)
    multiple = 1 if plan.format else target.lanes(F32)
    depth = Blocks.even(steps, ceil_div(steps, plan.depth), multiple)
    together = lcm(plan.width, epilogue.columns_at_once) // plan.width
    groups = Blocks(panels, round_up(grouped(panels, items, rows).size, together))
    cuts = Cuts(items, rows, most_rows, result.columns, groups, depth)

    staging = Staging.of(site, plan, most_rows, depth, a.columns)
    rights = list(map(partial(_b_source, staging, result, rank), epilogue.products))
    right = Block(sources.one_for_each_part([x.source for x in rights]), pitch=rights[0].pitch)
    area = maximum(most_rows, MOST_PANELS) * plan.width
    sink = epilogue.sink(site, result, plan.width * together, area, panel=plan.width)
    words = ceil_div(a.columns * a.node.dtype.itemsize, plan.sums.itemsize)
    streamed = len(rights) * items * (a.rows + height) * (words + 8) * result.columns
    cycles = streamed // target.lanes(plan.sums) + source_cycles
    left = source(staging, depth, a)
    return Walk(plan, cuts, len(rights), left, right, sink, cycles, together, bool(plan.packed))


def _batch_rank(site: CallSite, epilogue: Epilogue, plan: Plan) -> int:
    """Batch axes that share their B count as rows, unless that spoils a layout.

    Staging A costs less than reading all of a wide B again for what may be one row.
    """
    node = epilogue.products[0]
    a, rank = node.operands[0], node.rank - 2
    if isinstance(a.op, Patches):
        return rank
    wide = known_le(MOST_PANELS * plan.width, node.shape[-1])
    stages = wide and not known_le(FEW_ROWS, node.shape[-2])

    def merits(rank: int) -> tuple[bool, int]:
        swapped = epilogue.swapped_outputs(site, Matrix.any_of(node, rank))
        return stages or Matrix.any_of(a, rank).in_memory is not None, len(swapped)

    rights = [x.operands[1] for x in epilogue.products]
    index = coordinates("b", rights[0].shape)
    used = frozenset().union(*(variables(through_views(x, index)[1]) for x in rights))
    while rank and index[rank - 1] not in used and merits(rank - 1) == merits(rank):
        rank -= 1
    return rank


def a_source(staging: Staging, depth: Blocks, a: Matrix) -> Block:
    op = a.node.op
    if isinstance(op, Patches) and not a.in_memory and can_list(staging.plan, *a.node.operands):
        return listed_source(staging, op, *a.node.operands)
    return _strided_source(staging, depth, a)


def _strided_source(staging: Staging, depth: Blocks, a: Matrix) -> Block:
    if isinstance(a.node.op, Patches) and not a.in_memory:
        return patches_source(staging, a.node.op, a.node.operands[0])
    return sources.left_source(staging, a)


def _b_source(staging: Staging, result: Matrix, rank: int, matmul: Node) -> Block:
    site, plan, node = staging.site, staging.plan, matmul.operands[1]
    batch = *unflatten(result.item, matmul.shape[:rank]), *(0,) * (node.rank - 2 - rank)
    *_, depth, columns = node.shape
    b = Matrix(node, lambda k, column: (*batch, k, column), depth, columns, result.item)
    if not plan.packed:
        return sources.copied_panels(site, plan, b, staging.most_steps)
    panels, corner = through_views(node, b.index(0, 0))
    assert isinstance(panels.op, ops.Input)
    column = product(panels.shape[-2:]) // plan.width
    layout = Strided(panels, flatten(corner, panels.shape), column, plan.width)
    pitch = column * plan.width * panels.dtype.itemsize
    return Block(sources.in_place(site, b.item, layout, plan.right_step), pitch=pitch)
