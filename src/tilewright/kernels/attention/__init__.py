"""The attention kernel. A task takes one head, and as many queries as a panel has columns.

It holds the scores of those queries alone, so memory grows linearly with the keys. Most tasks run
on the matmul microkernel (`panels`). A decoder's one or two queries would leave a panel all but
empty, and take dot products instead (`rows`). With `precision`, panels multiply in 16-bit
integers (`scaled`).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tilewright.ir.composites import Attention
from tilewright.ir.dtypes import working_type
from tilewright.ir.graph import Node
from tilewright.ir.indexing import unflatten
from tilewright.ir.scaled import ScaledAttention
from tilewright.ir.sizes import Size, Symbol, ceil_div, maximum, minimum, product
from tilewright.kernels.attention.head import Head
from tilewright.kernels.attention.panels import QueryPanel
from tilewright.kernels.attention.rows import QueryRows
from tilewright.kernels.attention.scaled import NarrowedKeys, ScaledPanel
from tilewright.kernels.blocks import TASKS_PER_THREAD, THREADS, Blocks
from tilewright.kernels.launches import Launch
from tilewright.kernels.matrices import Matrix
from tilewright.kernels.sinks import Epilogue
from tilewright.kernels.task import Task
from tilewright.plans.kernels import AttentionKernel
from tilewright.vector.ir import Value

FEW_QUERIES = 3
PANELS_PER_POLL = 4


def emit_attention(task: Task, kernel: AttentionKernel) -> Launch:
    b, node = task.b, kernel.anchor
    assert isinstance(node.op, Attention)
    q, k, v = node.operands[:3]
    dtype, total, features = working_type(node.dtype), q.shape[-2], v.shape[-1]
    instruction = task.target.product(dtype, dtype, dtype)
    width = instruction.panel_width(Symbol("queries"))  # The same for any number of them.
    result, matrix = task.scratch(dtype, width * features), Matrix.any_of(node, node.rank - 2)
    epilogue = Epilogue.of(task.body, node)
    sink = task.keep.closure(epilogue.sink(task.site, matrix, features, width * features))

    def finish(head: Head) -> None:
        task.invoke(sink, head.item, *head.queries, 0, features, result, features, 0)

    # Probabilities that are reweighed need their totals first, which only panels have.
    few: Size = 0 if node.op.reweigh else minimum(maximum(FEW_QUERIES + 1 - total, 0), 1)
    heads, tasks = product(q.shape[:-2]), list[Size]()
    if few != 0:
        rows = QueryRows(task, node, few)
        tasks.append(few * rows.tasks)
        with b.when(b.size(few) > 0):
            with b.when(~task.is_second_launch()):
                rows.attend()
            with b.when(task.is_second_launch()):
                finish(rows.join(result))
    if few != 1:
        with b.when(b.size(few) < 1):
            tasks.append((1 - few) * _by_panels(task, node, width, result, finish))
    per_score = (q.shape[-1] + features + 20) // task.elements.width + 1
    return task.finish(sum(tasks), heads * (total + 4) * k.shape[-2] * per_score, few * heads)


def _by_panels(
    task: Task, node: Node, width: int, result: Value, finish: Callable[[Head], None]
) -> Size:
    """Gives the number of tasks."""
    b, (q, k) = task.b, node.operands[:2]
    query_blocks, heads = Blocks(q.shape[-2], width), product(q.shape[:-2])
    groups, is_scaled = query_blocks.count, isinstance(node.op, ScaledAttention)
    if is_scaled:  # Each task narrows the keys and values anew, so there are no more than needed.
        groups = minimum(groups, ceil_div(TASKS_PER_THREAD * (THREADS - 1) + 1, maximum(heads, 1)))
    *index, group = map(b.let, unflatten(task.index, (*q.shape[:-2], b.let(groups))))
    whole = Head(task, node, tuple(index), (0, q.shape[-2]))
    panel_of: Callable[[Head], QueryPanel] = partial(QueryPanel, width=width, most_keys=k.shape[-2])
    if isinstance(node.op, ScaledAttention):
        narrowed = NarrowedKeys(whole, node.op.format)
        narrowed.fill()
        panel_of = partial(ScaledPanel, width=width, narrowed=narrowed)
    # Every so many panels, which shares a causal mask's work evenly.
    with b.each(b.let(ceil_div(query_blocks.count - group, groups)) if is_scaled else 1) as turn:
        head = replace(whole, queries=query_blocks.span(b, b.let(group + turn * groups)))
        if is_scaled:
            task.poll_at(b.size(turn), PANELS_PER_POLL)
        panel_of(head).attend(result)
        finish(head)
    return heads * groups
