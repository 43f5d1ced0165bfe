"""The attention kernel. A task takes one head, and as many queries as a panel has columns.

It holds the scores of those queries alone, so memory grows linearly with the keys. Most tasks run
on the matmul microkernel (`panels`). A decoder's one or two queries would leave a panel all but
empty, and take dot products instead (`rows`). With `precision`, panels multiply in 16-bit
integers (`scaled`).
"""

from collections.abc import Callable
from dataclasses import replace

from tilewright.ir.composites import Attention
from tilewright.ir.dtypes import working_type
from tilewright.ir.graph import Node
from tilewright.ir.indexing import unflatten
from tilewright.ir.ragged import Side
from tilewright.ir.scaled import ScaledAttention
from tilewright.ir.sizes import Size, Symbol, ceil_div, known_le, maximum, minimum, product
from tilewright.kernels.attention.head import Head, any_head_of
from tilewright.kernels.attention.masks import keys_needed
from tilewright.kernels.attention.panels import PART, QueryPanel, has_parts
from tilewright.kernels.attention.rows import QueryRows
from tilewright.kernels.attention.scaled import NarrowedKeys, ScaledPanel
from tilewright.kernels.blocks import TASKS_PER_THREAD, THREADS, Blocks, Span
from tilewright.kernels.launches import Launch
from tilewright.kernels.sinks import Epilogue
from tilewright.kernels.task import Task
from tilewright.plans.kernels import AttentionKernel, has_few_queries
from tilewright.targets import ProductInstruction
from tilewright.vector.ir import Value

PANELS_PER_POLL = 4

FEW_PANELS = 4
"""Fewer hardly repay the narrowing of a head's keys and values."""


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
            by_panels = _by_scaled_panels if isinstance(node.op, ScaledAttention) else _by_panels
            tasks.append((1 - few) * by_panels(task, node, width, result, finish))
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
    """Gives the number of tasks. Each has one panel, or a part of one that evens out a share."""
    b, op = task.b, node.op
    assert isinstance(op, Attention)
    *batch, queries, _ = op.padded_shape(node.operands, 0)
    heads, parts = product(batch), 1 + _is_cut_finely(task, node, width) * (width // PART - 1)
    each = ceil_div(queries * parts, width)
    *index, number = map(b.let, unflatten(task.index, (*batch, b.let(each))))
    whole = Head(task, node, tuple(index), (0, queries))
    panel = Blocks(whole.q.rows, width).span(b, b.let(number // parts))
    first, count = (
        panel if parts == 1 else _part_of(task, panel, width, heads * each, number, parts)
    )
    with b.when(b.size(count) > 0):
        # Those of the whole panel, since a NaN in a masked key shows unless it is skipped.
        keys = keys_needed(replace(whole, queries=panel))
        head = replace(whole, queries=(first, count))
        QueryPanel(head, width, keys, whole.most_keys).attend(result)
        finish(head)
    return heads * each


def _is_cut_finely(task: Task, node: Node, width: int) -> Size:
    """1 if the threads have too few panels each to end together, and else 0."""
    assert isinstance(node.op, Attention)
    *batch, queries, _ = node.op.padded_shape(node.operands, 0)
    if not has_parts(task.target, node.dtype, width) or known_le(queries, width):
        return 0
    lacking = TASKS_PER_THREAD * THREADS - product(batch) * ceil_div(queries, width)
    return minimum(maximum(lacking, 0), 1)


def _part_of(task: Task, panel: Span, width: int, tasks: Size, number: Size, parts: Size) -> Span:
    """Of the parts of a panel that the pool gives to one thread, the first task takes them all."""
    b, index, count = task.b, task.b.size(task.index), task.b.size(tasks)
    team, place = b.min(b.size(THREADS), count), b.size(number % parts)
    share = ((index + 1) * team - 1) / count
    start, end = (n * count / team for n in (share, share + 1))
    is_first = b.compare("eq", place, 0) | b.compare("eq", index, start)
    most = b.select(is_first, b.min(b.size(parts), end - index) * width / b.size(parts), 0)
    length = b.max(b.min(b.size(panel[1]) - place * PART, most), 0)
    return b.name(b.size(panel[0]) + place * PART), b.name(length, width + 1)


def _by_scaled_panels(
    task: Task, node: Node, width: int, result: Value, finish: Callable[[Head], None]
) -> Size:
    """Each task narrows the keys and values anew, so there are few, and none is left over."""
    b, op = task.b, node.op
    assert isinstance(op, ScaledAttention)
    *batch, queries, _ = op.padded_shape(node.operands, 0)
    heads, panels = product(batch), ceil_div(queries, width)
    rounds = minimum(heads * panels // (FEW_PANELS * THREADS), TASKS_PER_THREAD - 1, THREADS)
    each = minimum(maximum(maximum(rounds, 1) * THREADS // maximum(heads, 1), 1), panels)
    *index, number = map(b.let, unflatten(task.index, (*batch, b.let(each))))
    whole = Head(task, node, tuple(index), (0, queries))
    blocks = Blocks(whole.q.rows, width)
    with b.when(b.size(number) < b.size(blocks.count)):
        narrowed = NarrowedKeys(whole, op.format)
        narrowed.fill()
        # Every so many panels, which shares a causal mask's work evenly.
        with b.each(b.let(ceil_div(blocks.count - number, each))) as turn:
            head = replace(whole, queries=blocks.span(b, b.let(number + turn * each)))
            task.poll_at(b.size(turn), PANELS_PER_POLL)
            ScaledPanel(head, width, narrowed).attend(result)
            finish(head)
    return heads * each
