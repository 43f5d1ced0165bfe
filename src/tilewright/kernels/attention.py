"""The attention kernel. A task takes one head, and as many queries as a panel has columns.

It computes the transposes of both products, `Sᵀ = K Qᵀ` and `Oᵀ = Vᵀ Pᵀ`. So K and V are read where
they lie, the scores are born in the layout of a panel, and each query has a lane to itself, which
leaves softmax nothing to reduce across lanes. Only Q and O are ever transposed. A task holds the
scores of its own queries alone, so memory grows linearly with the keys.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.composites import Attention, Guard
from tilewright.ir.dtypes import F32, working_type
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, unflatten
from tilewright.ir.sizes import Size, maximum, minimum, product
from tilewright.kernels import pointwise, vector_math
from tilewright.kernels.blocks import Blocks
from tilewright.kernels.epilogue import Epilogue
from tilewright.kernels.matrices import Matrix, Span, stage, transpose_block
from tilewright.kernels.microkernel import Panel, left_block, multiply, stage_panel
from tilewright.kernels.task import Launch, Task
from tilewright.vector.builder import Values
from tilewright.vector.ir import Type, Value

KEY_BLOCK = 128


def emit_attention(task: Task) -> Launch:
    (node,) = (node for node in task.body.nodes() if isinstance(node.op, Attention))
    q, k, v = node.operands[:3]
    width = max(2 * task.target.lanes(working_type(node.dtype)), task.elements.width)
    query_blocks = Blocks(q.shape[-2], width)
    grid = (*q.shape[:-2], query_blocks.count)
    *head, block = map(task.b.let, unflatten(task.index, grid))
    _Head(task, node, tuple(head), query_blocks.span(task.b, block), width).emit()
    return task.finish(
        product(grid), 2 * product(grid) * k.shape[-2] * (q.shape[-1] + v.shape[-1] + 20)
    )


@dataclass
class _Head:
    task: Task
    node: Node
    head: Index
    queries: Span
    width: int

    def __post_init__(self) -> None:
        assert isinstance(self.node.op, Attention)
        self.op = self.node.op
        self.q, self.k, self.v, *self.extras = map(self._matrix, self.node.operands)
        self.dtype = working_type(self.node.dtype)
        self.key_blocks = Blocks(self.k.rows, KEY_BLOCK)
        self.most_keys = minimum(self.k.rows, KEY_BLOCK)
        self.scores = self.task.scratch(self.dtype, self.k.rows * self.width)

    def _matrix(self, node: Node) -> Matrix:
        return Matrix(node, lambda row, column: (*self.head, row, column), *node.shape[-2:])

    def emit(self) -> None:
        task, dtype, width, features = self.task, self.dtype, self.width, self.v.columns
        highest, totals = task.scratch(dtype, width), task.scratch(dtype, width)
        self._each_vector(lambda lane: self._put(highest, lane, -math.inf))
        self._each_vector(lambda lane: self._put(totals, lane, 0))
        self._score(highest)
        weighted = task.scratch(dtype, features * width)
        self._weigh(highest, totals, weighted)
        self._each_vector(lambda lane: self._normalize(highest, totals, weighted, lane))
        rows = task.scratch(dtype, width * features)
        transpose_block(task, dtype, weighted, width, rows, features, self.queries[1], features)
        (epilogue,) = Epilogue.all_of(task.body, [self.node])
        result, most = self._matrix(self.node), (width, features)
        epilogue.emit(task, result, self.queries, (0, features), most, {self.node: rows}, dtype)

    def _each_vector(self, visit: Callable[[Size], None]) -> None:
        self.task.elements.across(self.queries[1], visit, self.q.rows)

    def _get(self, address: Value, offset: Size) -> Value:
        return self.task.elements.load(address, offset, self.dtype)

    def _put(self, address: Value, offset: Size, value: Value | float) -> None:
        self.task.elements.store(
            self.task.b.value(value, Type(self.dtype)), address, offset, self.dtype
        )

    def _accumulate(
        self, statistic: Value, keys: Span, step: Callable[[Size, Size, Value], Value]
    ) -> None:
        """Carries each query's statistic through `step(key, lane, statistic)` for some keys."""

        def visit(lane: Size) -> None:
            def advance(key: Size, carried: Values) -> Values:
                return [step(key, lane, carried[0])]

            start = [self._get(statistic, lane)]
            self._put(statistic, lane, self.task.b.fold_each(keys[1], start, advance)[0])

        self._each_vector(visit)

    def _score(self, highest: Value) -> None:
        task, b, dtype, width, depth = (
            self.task,
            self.task.b,
            self.dtype,
            self.width,
            self.q.columns,
        )
        panel = Panel(task.scratch(dtype, depth * width), dtype, width)
        stage_panel(task, self.q.flipped, (0, depth), self.queries, panel.address, width, dtype)
        with b.each(self.key_blocks.count) as number:
            keys = self.key_blocks.span(b, number)
            block = b.at(self.scores, keys[0] * width, dtype)
            k = left_block(task, self.k, keys, (0, depth), (self.most_keys, depth), dtype)
            multiply(task, k, panel, block, dtype, keys[1], depth, 0)
            readers = [self._reader(extra.flipped, keys) for extra in self.extras]

            def adjust(key: Size, lane: Size, best: Value) -> Value:
                raw = self._get(block, key * width + lane)
                score = self._adjusted(raw, [read(key, lane) for read in readers])
                self._put(block, key * width + lane, score)
                if self.op.guarded == Guard.MASKED_ROW:
                    return pointwise.apply(b, fn.MAX, score, best)
                return b.max(score, best)  # A NaN is missed here, and spoils the total instead.

            self._accumulate(highest, keys, adjust)

    def _reader(self, extra: Matrix, keys: Span) -> Callable[[Size, Size], Value]:
        """Reads a mask or a bias, by way of a transposed copy if its keys are contiguous."""
        task, dtype, layout = self.task, extra.node.dtype, extra.in_memory
        if layout and extra.lies_by_columns and layout.column_stride != 0:
            copy = task.scratch(dtype, self.most_keys * self.width)
            stage(task, extra, keys, self.queries, copy, self.width, dtype)
            return lambda key, lane: task.elements.load(copy, key * self.width + lane, dtype)
        return lambda key, lane: task.elements.value(
            extra.node, extra.index(keys[0] + key, self.queries[0] + lane)
        )

    def _adjusted(self, raw: Value, extras: list[Value]) -> Value:
        b, score = self.task.b, self.op.score
        raw = b.convert(raw, working_type(score.inputs[0].dtype))
        values = dict(zip(score.inputs, [raw, *extras], strict=True))
        for node in score.nodes()[len(values) :]:
            if isinstance(node.op, ops.Constant):
                values[node] = pointwise.constant(b, node)
            else:
                values[node] = pointwise.compute(b, node, [values[x] for x in node.operands])
        return b.convert(values[score.outputs[0]], self.dtype)

    def _weigh(self, highest: Value, totals: Value, weighted: Value) -> None:
        task, b, dtype, width, features = (
            self.task,
            self.task.b,
            self.dtype,
            self.width,
            self.v.columns,
        )
        with b.each(maximum(self.key_blocks.count, 1)) as number:
            keys = self.key_blocks.span(b, number)
            block = b.at(self.scores, keys[0] * width, dtype)

            def exponentiate(key: Size, lane: Size, total: Value) -> Value:
                lead = self._get(block, key * width + lane) - self._get(highest, lane)
                if dtype == F32:
                    weight = vector_math.decaying_exp2(b, lead * vector_math.LOG2_E)
                else:
                    weight = b.math_call("exp", lead)
                self._put(block, key * width + lane, weight)
                return total + weight

            self._accumulate(totals, keys, exponentiate)
            v = left_block(
                task, self.v.flipped, (0, features), keys, (features, self.most_keys), dtype
            )
            multiply(
                task, v, Panel(block, dtype, width), weighted, dtype, features, keys[1], number
            )

    def _normalize(self, highest: Value, totals: Value, weighted: Value, lane: Size) -> None:
        b, total = self.task.b, self._get(totals, lane)
        scale = 1 / b.max(1, total)  # The highest score alone weighs 1, so less means no keys.
        blank = b.is_nan(total)
        if self.op.guarded == Guard.MASKED_ROW:
            blank = b.compare("eq", self._get(highest, lane), -math.inf)
        with b.each(self.v.columns) as feature:
            value = self._get(weighted, feature * self.width + lane) * scale
            if self.op.guarded:
                value = b.select(blank, 0, value)
            self._put(weighted, feature * self.width + lane, value)
