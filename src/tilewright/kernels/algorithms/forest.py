"""Walks decision trees without a branch for each test.

A *walk* is one row's way down one tree, and takes one lane. A task lists the walks of its rows
tree by tree, so a vector holds many rows in one tree, or one row in many trees, with the same code.

Paths differ in length. A vector therefore steps only until most of its walks have ended, and the
stragglers of many vectors are packed together for another round. Leaves are combined afterwards,
in the order of the trees, so neither the batch nor the threads affect a result.
"""

from collections.abc import Callable

from tilewright.ir.algorithms.forest import EQUALITY, FLAG_BITS, NAN_HOLDS, Forest, blank
from tilewright.ir.dtypes import I64, DType
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Size, ints
from tilewright.kernels.blocks import fewest_tasks
from tilewright.kernels.launches import Launch
from tilewright.kernels.scalars import pointwise
from tilewright.kernels.task import Task
from tilewright.plans.kernels import ForestKernel
from tilewright.vector.builder import Values
from tilewright.vector.ir import Type, Value

REGISTERS = 4
"""How many registers of walks step together, which hides the latency of their gathers."""

STRAGGLERS = 4
"""A vector stops when no more than one in so many of its walks goes on."""

LATER_ROUNDS = 3
VECTORS = STRAGGLERS**LATER_ROUNDS
"""So many vectors of walks are listed at once, and leave at most one for the last round."""

MOST_ROWS = 256
ROW_BYTES = 1 << 17
"""The rows of a task stay in the second-level cache, beside a tree."""

CYCLES_PER_WALK = 30
LISTS_PER_POLL = 64


def emit_forest(task: Task, kernel: ForestKernel) -> Launch:
    node = kernel.anchor
    assert isinstance(node.op, Forest)
    b, (x, roots, *_) = task.b, node.operands
    features, trees = ints([x.shape[1], roots.shape[0]])
    most_rows = min(max(ROW_BYTES // (features * x.dtype.itemsize), 1), MOST_ROWS)
    blocks = fewest_tasks(x.shape[0], most_rows, 1)
    first, rows = blocks.span(b, task.index, most_rows)
    walks = _Walks(task, node, node.op, rows, most_rows)
    totals = _Totals(task, node, node.op, rows, most_rows)
    at_once = b.min(walks.capacity / b.size(rows), trees)
    walks.stage(first, at_once)
    with b.loop(0, trees, at_once) as tree:
        count = b.min(at_once, trees - tree)
        walks.run(tree, count)
        totals.add(walks.links, count)
        task.poll_at(tree / at_once, LISTS_PER_POLL)
    totals.write(first)
    return task.finish(blocks.count, x.shape[0] * trees * CYCLES_PER_WALK)


class _Walks:
    """The walks of a task's rows down some of the trees."""

    def __init__(self, task: Task, node: Node, op: Forest, rows: Size, most_rows: int) -> None:
        self.task, self.b, self.op, self.rows = task, task.b, op, rows
        self.x, roots, branches, *_ = node.operands
        self.roots, self.branches = (task.elements.inputs[table] for table in (roots, branches))
        self.word, self.lanes = roots.dtype, task.target.lanes(roots.dtype)
        self.width = self.lanes * REGISTERS
        self.vector = Type(self.word, (self.width,))
        self.capacity = self.b.constant(VECTORS * self.width)
        self.staged = task.scratch(self.x.dtype, most_rows * self.x.shape[1])
        length = (VECTORS + 1) * self.width
        self.links = task.scratch(self.word, length)
        """Where each walk stands."""
        self.origins = task.scratch(self.word, length)
        """Where each walk's row starts among those staged."""
        self.unfinished = task.scratch(self.word, length)
        """The numbers of the walks that need another round."""

    def stage(self, first: Size, trees: Value) -> None:
        """Copies the rows from `first` on, and points the walks of so many trees at them."""
        b, elements, features = self.b, self.task.elements, self.x.shape[1]
        with b.each(self.rows) as row:

            def copy(column: Size) -> None:
                value = elements.value(self.x, (first + row, column))
                elements.store(value, self.staged, row * features + column, self.x.dtype)

            elements.across(features, copy)

        def origins(_: Value, row: Value) -> Value:
            return b.convert((b.step(self.lanes) + row) * b.size(features), self.word)

        self._fill(self.origins, trees, origins, 0)

    def _fill(
        self, array: Value, trees: Value, values: Callable[[Value, Value], Value], spare: int
    ) -> None:
        """Sets `values(tree, row)` a register at a time. Each tree overwrites the last's excess."""
        b, rows = self.b, self.b.size(self.rows)
        with b.loop(0, trees) as tree, b.loop(0, rows, self.lanes) as row:
            b.store(values(tree, row), b.offset(array, tree * rows + row, self.word))
        b.store(b.constant(spare, self.vector), b.offset(array, trees * rows, self.word))

    def run(self, first: Value, trees: Value) -> None:
        """Takes every walk down so many trees, from `first` on, to its leaf."""
        b, word, count = self.b, self.word, trees * self.b.size(self.rows)

        def roots(tree: Value, _: Value) -> Value:
            root = b.load(Type(word), b.offset(self.roots, first + tree, word))
            return b.splat(root, Type(word, (self.lanes,)))

        def later_round(_: Value, carried: Values) -> Values:
            # Spare lanes take the walk after the last, which stands at a leaf.
            spare = b.splat(b.convert(count, word), self.vector)
            b.store(spare, b.offset(self.unfinished, carried[0], word))
            return self._round(carried[0], lambda type, i: self._load(type, self.unfinished, i))

        self._fill(self.links, trees, roots, -1)
        b.fold(0, LATER_ROUNDS, 1, self._round(count, lambda _, i: i), later_round)

    def _round(self, count: Value, numbers: Callable[[Type, Value], Value]) -> Values:
        """Advances `count` walks, lists those that go on, and returns how many they are.

        `numbers(type, i)` gives the `i`th walk, or a vector of those from it on.
        """
        b = self.b
        patience = b.convert(b.select(count <= self.width, 0, self.width // STRAGGLERS), self.word)

        def advance(start: Value, listed: Values) -> Values:
            walks = numbers(self.vector, start)
            links, origins = (self._load(self.vector, x, walks) for x in (self.links, self.origins))
            links, going = self._descend(links, origins, patience)
            b.store(links, b.offset(self.links, walks, self.word))
            end = b.select(going > 0, start + self.width, start)
            return b.fold(start, end, 1, listed, list_if_going)

        def list_if_going(i: Value, listed: Values) -> Values:
            walk = numbers(Type(self.word), i)
            b.store(b.convert(walk, self.word), b.offset(self.unfinished, listed[0], self.word))
            return [listed[0] + b.convert(self._load(Type(self.word), self.links, walk) >= 0, I64)]

        return b.fold(0, count, self.width, [b.constant(0)], advance)

    def _descend(self, links: Value, origins: Value, patience: Value) -> Values:
        """Steps until at most `patience` walks go on. Returns the links, and how many do."""
        b = self.b

        def with_count(links: Value) -> Values:
            ended = b.combine_lanes(links >> (8 * self.word.itemsize - 1), Value.__add__)
            return links, ended + self.width

        def level(_: Value, carried: Values) -> Values:
            links, going = carried
            return b.branch(
                going > patience, lambda: with_count(self._step(links, origins)), lambda: carried
            )

        return b.fold(0, self.op.depth, 1, with_count(links), level)

    def _step(self, links: Value, origins: Value) -> Value:
        b, op, reals = self.b, self.op, self.vector.of(self.x.dtype)
        link = b.max(links, 0)
        branch = (link >> (FLAG_BITS + op.feature_bits)) * 3
        feature = (link >> FLAG_BITS) & ((1 << op.feature_bits) - 1)
        value = self._load(reals, self.staged, origins + feature)
        threshold = self._load(reals, self.branches, branch)
        holds = value <= threshold
        if op.flags & EQUALITY:
            holds &= b.compare("eq", link & EQUALITY, 0) | (value >= threshold)
        if op.flags & NAN_HOLDS:
            holds |= b.compare("ne", link & NAN_HOLDS, 0) & b.is_nan(value)
        following = self._load(self.vector, self.branches, b.select(holds, branch + 1, branch + 2))
        return b.select(links < 0, links, following)

    def _load(self, type: Type, array: Value, position: Value) -> Value:
        """A vector of positions gathers."""
        return self.b.load(type, self.b.offset(array, position, type.dtype))


class _Totals:
    """The results of a task's rows, so far."""

    def __init__(self, task: Task, node: Node, op: Forest, rows: Size, most_rows: int) -> None:
        self.task, self.node, self.op, self.rows = task, node, op, rows
        b, elements, dtype = task.b, task.elements, node.dtype
        self.totals = task.scratch(dtype, most_rows * op.targets)
        nothing = b.constant(blank(op.combiner), Type(dtype))
        elements.across(rows * op.targets, lambda i: elements.store(nothing, self.totals, i, dtype))

    def add(self, links: Value, trees: Value) -> None:
        """Combines the leaves that the walks down so many trees have reached."""
        b, inputs, dtype = self.task.b, self.task.elements.inputs, self.node.dtype
        _, roots, _, leaves, columns = self.node.operands
        (length,), rows = ints(leaves.shape[1:]), b.size(self.rows)

        def integer(array: Value, position: Value, dtype: DType) -> Value:
            return b.convert(b.load(Type(dtype), b.offset(array, position, dtype)), I64)

        with b.loop(0, trees) as tree, b.loop(0, rows) as row:
            leaf = ~integer(b.offset(links, tree * rows, roots.dtype), row, roots.dtype)
            start = row * self.op.targets
            if length < self.op.targets:
                start += integer(inputs[columns], leaf, columns.dtype)
            weights = b.offset(inputs[leaves], leaf * length, dtype)
            self._combine(b.offset(self.totals, start, dtype), weights, length)

    def _combine(self, total: Value, leaf: Value, length: int) -> None:
        """In whole registers and then powers of two: a load must wait long for a masked store."""
        b, dtype = self.task.b, self.node.dtype
        lanes = self.task.target.lanes(dtype)

        def piece(start: Size, width: int) -> None:
            type = Type(dtype, (width,) if width > 1 else ())
            old, new = (b.load(type, b.at(x, start, dtype)) for x in (total, leaf))
            b.store(pointwise.apply(b, self.op.combiner.value, old, new), b.at(total, start, dtype))

        if length >= lanes:
            with b.each(length // lanes) as i:
                piece(i * lanes, lanes)
        for width in (lanes >> i for i in range(1, lanes.bit_length())):
            if length & width:
                piece(length - length % (2 * width), width)

    def write(self, first: Size) -> None:
        elements, dtype, targets = self.task.elements, self.node.dtype, self.op.targets

        def copy(i: Size) -> None:
            for address in self.task.outputs[self.node]:
                value = elements.load(self.totals, i, dtype)
                elements.store(value, address, first * targets + i, dtype)

        elements.across(self.rows * targets, copy)
