"""One head's operands, and the arithmetic on scores that every way of attending shares."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add

from tilewright.ir import functions as fn
from tilewright.ir.access import through_views, variables
from tilewright.ir.caches import scaled_parts
from tilewright.ir.composites import Attention, Zeroing
from tilewright.ir.dtypes import F16, F32, working_type
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import Index, flatten
from tilewright.ir.ragged import Rows, Side
from tilewright.ir.sizes import Size
from tilewright.kernels.attention.items import Item, any_item_of
from tilewright.kernels.blocks import Span
from tilewright.kernels.matrices import Matrix
from tilewright.kernels.scalars import conversions, pointwise, vector_math
from tilewright.kernels.task import Task
from tilewright.vector.builder import Values
from tilewright.vector.ir import Type, Value


@dataclass
class Head:
    task: Task
    node: Node
    index: Index
    queries: Span
    """Counted within the head's own, as keys are."""
    is_unbroken: bool = False
    """Whether packed rows are known to have stood side by side."""

    def __post_init__(self) -> None:
        assert isinstance(self.node.op, Attention)
        self.op = self.node.op
        tables = self.op.tables(self.node.operands)
        self._items = {side: Item(self.task, Rows(*x), self.index) for side, x in tables.items()}
        self.most_keys = self.op.padded_shape(self.node.operands, 1)[-2]
        """What scratch memory must have room for. A ragged head may have fewer."""
        self.q, k, v = map(self._operand, range(3))
        (self.k, self.key_scales), (self.v, self.value_scales) = _factors(k), _factors(v)
        extras, parameters = self.op.split_extras(self.node.operands[3:])
        self.extras = [self._extra(x) for x in extras]
        self.parameters = [self.element(self.matrix(x), 0, 0) for x in parameters]
        self.dtype = working_type(self.node.dtype)

    def matrix(self, node: Node) -> Matrix:
        return Matrix(node, lambda row, column: (*self.index, row, column), *node.shape[-2:])

    def _operand(self, slot: int) -> Matrix:
        item, node = self._items.get(Side.of(slot)), self.node.operands[slot]
        return item.matrix(node) if item else self.matrix(node)

    def _extra(self, node: Node) -> Matrix:
        places: dict[Side, Callable[[Size], Size]] = dict.fromkeys(Side, lambda row: row)
        for side, item in self._items.items():
            places[side] = partial(add, item.position(0)) if self.is_unbroken else item.position

        def index(query: Size, key: Size) -> Index:
            return *self.index, places[Side.QUERIES](query), places[Side.KEYS](key)

        return Matrix(node, index, self.q.rows, self.k.rows)

    @property
    def has_strided_extras(self) -> bool:
        return self.is_unbroken or not self._items

    def either_way(self, read_extras: Callable[["Head"], Values]) -> Values:
        """Packed rows find their extras by a table. Where that takes a gather, the items that have
        no holes get code of their own.
        """
        extras = (self.matrix(x.node) for x in self.extras)
        if self.has_strided_extras or not any(map(_varies_by_row, extras)):
            return read_extras(self)
        return self.task.b.branch(
            reduce(Value.__and__, (item.is_unbroken() for item in self._items.values())),
            lambda: read_extras(replace(self, is_unbroken=True)),
            lambda: read_extras(self),
        )

    def any(self, operand: int) -> Matrix:
        """`q`, `k` or `v` of any head, of which this one is `item(operand)`."""
        node = self.node.operands[operand]
        matrix = any_head_of(node, Side.of(operand) in self._items)
        return _factors(matrix)[0] if operand else matrix

    def item(self, operand: int = 0) -> Size:
        item, node = self._items.get(Side.of(operand)), self.node.operands[operand]
        return item.among(node) if item else flatten(self.index, node.shape[:-2])

    def element(self, matrix: Matrix, row: Size, column: Size) -> Value:
        return self.task.elements.value(matrix.node, matrix.index(row, column))

    def scaled(self, x: Value, scales: Matrix | None, key: Size) -> Value:
        """A key's product or its weight, times what was taken out of that row of `k` or `v`."""
        return x * self.element(scales, key, 0) if scales else x

    def get(self, scratch: Value, offset: Size) -> Value:
        return self.task.elements.load(scratch, offset, self.dtype)

    def put(self, scratch: Value, offset: Size, value: Value | float) -> None:
        value = self.task.b.value(value, Type(self.dtype))
        self.task.elements.store(value, scratch, offset, self.dtype)

    def score(self, product: Value, extras: Sequence[Value]) -> Value:
        product = self.task.b.convert(product, working_type(self.op.score.inputs[0].dtype))
        return self._call(self.op.score, product, *extras)

    def reweighed(self, probability: Value) -> Value:
        assert self.op.reweigh
        rounded = conversions.cast(self.task.b, probability, self.op.reweigh.inputs[0].dtype)
        return self._call(self.op.reweigh, rounded, *self.parameters)

    def _call(self, graph: Graph, *arguments: Value) -> Value:
        return self.task.b.convert(pointwise.call(self.task.b, graph, *arguments)[0], self.dtype)

    def higher(self, score: Value, best: Value) -> Value:
        """A NaN may be missed here, since it spoils the total, unless the guard looks at this."""
        if self.op.guarded == Zeroing.MASKED_ROW:
            return pointwise.apply(self.task.b, fn.MAX, score, best)
        return self.task.b.max(score, best)

    def weight(self, score: Value, highest: Value) -> Value:
        if self.dtype == F32:
            return vector_math.decaying_exp2(self.task.b, (score - highest) * vector_math.LOG2_E)
        return self.task.b.math_call("exp", score - highest)

    def normalized(self, weighted: Value, highest: Value, total: Value) -> Value:
        b = self.task.b
        # The highest score alone weighs 1, so a lesser total means that there are no keys.
        result = weighted * (1 / b.max(1, total))
        if self.op.guarded == Zeroing.MASKED_ROW:
            return b.select(b.compare("eq", highest, -math.inf), 0, result)
        return b.select(b.is_nan(total), 0, result) if self.op.guarded else result


def any_head_of(node: Node, is_packed: bool) -> Matrix:
    return any_item_of(node) if is_packed else Matrix.any_of(node, node.rank - 2)


def _varies_by_row(matrix: Matrix) -> bool:
    return matrix.coordinates[1] in variables(through_views(matrix.node, matrix.any_index)[1])


def _factors(matrix: Matrix) -> tuple[Matrix, Matrix | None]:
    """A narrow cache as its numbers and a scale for each row, which then multiplies one score or
    one weight in place of every element. Any other matrix is itself.
    """
    node, index = through_views(matrix.node, matrix.any_index)
    parts = scaled_parts(node) if node.dtype == F32 else None
    if not parts or parts[0].operands[0].dtype != F16:
        return matrix, None
    numbers, scales = parts[0].operands[0], parts[1]
    if matrix.coordinates[2] in variables(through_views(scales, index)[1]):
        return matrix, None

    def within(row: Size, column: Size) -> Index:
        return through_views(matrix.node, matrix.index(row, column))[1]

    return replace(matrix, node=numbers, index=within), replace(matrix, node=scales, index=within)
