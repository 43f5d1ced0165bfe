"""The attention kernel. A task takes one head, and as many queries as a panel has columns.

It holds the scores of those queries alone, so memory grows linearly with the keys. Most tasks run
on the matmul microkernel (`panels`). A decoder's one or two queries would leave a panel all but
empty, and take dot products instead (`rows`). With `precision`, panels multiply in 16-bit
integers (`scaled`).
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from tilewright.ir.composites import Attention
from tilewright.ir.dtypes import working_type
from tilewright.ir.graph import Node
from tilewright.ir.indexing import unflatten
from tilewright.ir.ragged import Side
from tilewright.ir.scaled import ScaledAttention
from tilewright.ir.sizes import Size, Symbol, ceil_div, maximum, minimum, product
from tilewright.kernels.attention.head import Head, any_head_of
from tilewright.kernels.attention.panels import QueryPanel
from tilewright.kernels.attention.rows import QueryRows
from tilewright.kernels.attention.scaled import NarrowedKeys, ScaledPanel
from tilewright.kernels.blocks import TASKS_PER_THREAD, THREADS, Blocks
from tilewright.kernels.launches import Launch
from tilewright.kernels.sinks import Epilogue
from tilewright.kernels.task import Task
from tilewright.plans.kernels import AttentionKernel, has_few_queries
from tilewright.targets import ProductInstruction
from tilewright.vector.ir import Value

PANELS_PER_POLL = 4


def emit_attention(task: Task, kernel: AttentionKernel) -> Launch:
    b, node = task.b, kernel.anchor
    assert isinstance(node.op, Attention)
    q, k, v = (node.op.padded_shape(node.operands, i) for i in range(3))
    dtype, total, features = working_type(node.dtype), q[-2], v[-1]
    instruction = task.target.product(dtype, dtype, dtype)
    width = _panel_width(instruction, total if type(node.op) is Attention else Symbol("any"))
    result = task.scratch(dtype, width * features)
    matrix = any_head_of(node, Side.QUERIES in (node.op.packed or ()))
    epilogue = Epilogue.of(task.body, node)
    sink = task.keep.closure(epilogue.sink(task.site, matrix, features, width * features))

    def finish(head: Head) -> None:
        task.invoke(sink, head.item(), *head.queries, 0, features, result, features, 0)

    few = has_few_queries(node)
    heads, tasks = product(q[:-2]), list[Size]()
    if few != 0:
        rows = QueryRows(task, kernel, few)
        tasks.append(few * rows.tasks)
        with b.when(b.size(few) > 0):
            with b.when(~task.is_second_launch()):
                rows.attend()
            with b.when(task.is_second_launch()):
                finish(rows.join(result))
    if few != 1:
        with b.when(b.size(few) < 1):
            tasks.append((1 - few) * _by_panels(task, node, width, result, finish))
    per_score = (q[-1] + features + 20) // task.elements.width + 1
    return task.finish(sum(tasks), heads * (total + 4) * k[-2] * per_score, few * heads)


def _panel_width(instruction: ProductInstruction, queries: Size) -> int:
    """A narrow one, which wastes little on any number of queries, unless they are known to be many.

    Products as shallow as these pay more for each panel than others do.
    """
    narrow, lanes = instruction.panel_width(Symbol("any")), instruction.shape.n
    if not isinstance(queries, int) or not instruction.is_plain:
        return narrow
    widths = narrow, max(narrow, instruction.tile[1])
    return min(widths, key=lambda width: (width + lanes) * -(-queries // width))


def _by_panels(
    task: Task, node: Node, width: int, result: Value, finish: Callable[[Head], None]
) -> Size:
    """Gives the number of tasks."""
    b, op = task.b, node.op
    assert isinstance(op, Attention)
    *batch, queries, _ = op.padded_shape(node.operands, 0)
    groups, heads = Blocks(queries, width).count, product(batch)
    if isinstance(op, ScaledAttention):
        # Each task narrows the keys and values anew, so there are no more than needed.
        groups = minimum(groups, ceil_div(TASKS_PER_THREAD * (THREADS - 1) + 1, maximum(heads, 1)))
    *index, group = map(b.let, unflatten(task.index, (*batch, b.let(groups))))
    whole = Head(task, node, tuple(index), (0, queries))
    blocks = Blocks(whole.q.rows, width)
    with b.when(b.size(group) < b.size(blocks.count)) if op.packed else nullcontext():
        panel_of: Callable[[Head], QueryPanel]
        turns: Size
        panel_of, turns = partial(QueryPanel, width=width, most_keys=whole.most_keys), 1
        if isinstance(op, ScaledAttention):
            narrowed = NarrowedKeys(whole, op.format)
            narrowed.fill()
            panel_of = partial(ScaledPanel, width=width, narrowed=narrowed)
            # Every so many panels, which shares a causal mask's work evenly.
            turns = b.let(ceil_div(blocks.count - group, groups))
        with b.each(turns) as turn:
            head = replace(whole, queries=blocks.span(b, b.let(group + turn * groups)))
            if turns != 1:
                task.poll_at(b.size(turn), PANELS_PER_POLL)
            panel_of(head).attend(result)
            finish(head)
    return heads * groups
