"""Turns the loop of a recurrent layer into one op, which runs as one kernel.

It goes by what the body does, so it serves every front end, and a cell that a model spells out in
a `Scan`. The body must be one product of a state with fixed weights, and then pointwise work in
which each hidden unit needs only its own column of each gate.
"""

from collections.abc import Sequence

from tilewright.ir import ops
from tilewright.ir.access import through_views
from tilewright.ir.algorithms.recurrence import Recurrence
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, F64, HALF_FLOATS
from tilewright.ir.folding import scalar_of
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import Index, coordinate, flatten, split_linear
from tilewright.ir.layouts import Pack
from tilewright.ir.sizes import Shape, Symbol, ints, is_static, round_up, symbols_in
from tilewright.passes.context import Context, Remark
from tilewright.passes.raising.scores import emit_primitives
from tilewright.passes.tokenize.partition import MOST_MEMBERS
from tilewright.plans.products import MOST_PANELS, Plan

FEWEST_WIDE_PANELS = 4


class _NoCellError(Exception):
    pass


def _need(condition: bool, problem: str) -> None:
    if not condition:
        raise _NoCellError(problem)


def fuse_recurrences(graph: Graph, context: Context) -> None:
    for node in graph.nodes():
        if not isinstance(node.op, ops.Loop):
            continue
        products = [x for x in node.op.body.nodes() if isinstance(x.op, ops.MatMul)]
        if not products:
            continue
        try:
            results = _Cell(Builder(graph, node.sources), node, products).results(context)
        except _NoCellError as miss:
            message = f"the loop launches its kernels in each trip: {miss}"
            context.remarks.append(Remark("recur", "missed", node.sources, message))
        else:
            context.remarks.append(Remark("recur", "applied", node.sources, "one kernel"))
            for result in list(node.users):
                assert isinstance(result.op, ops.Result)
                graph.replace(result, results[result.op.position])
        graph.sweep()


class _Cell:
    """The body of a loop as a function of scalars: those of one row, and one hidden unit."""

    def __init__(self, outer: Builder, loop: Node, products: Sequence[Node]) -> None:
        assert isinstance(loop.op, ops.Loop)
        self.outer, self.op, self.product = outer, loop.op, products[0]
        op, body = self.op, self.op.body
        _need(len(products) == 1, "a step has several products")
        is_plain = not (op.conditional or op.varying or body.checks or body.binders)
        _need(is_plain, "its trips or its sizes depend on data")
        _need(len(body.nodes()) <= 2 * MOST_MEMBERS, "its body is too large")
        left, right = self.product.operands
        is_float = self.product.dtype == left.dtype == right.dtype and left.dtype in (F32, F64)
        _need(type(self.product.op) is ops.MatMul and is_float, "its product is narrow")
        is_alike = left.rank == 2 and set(op.types) == {left.type} and is_static(right.shape)
        _need(is_alike, "its states and results are not all of one shape, with a fixed width")
        self.hidden, columns = ints(right.shape)
        self.gates, rest = divmod(columns, max(self.hidden, 1))
        _need(0 < self.gates <= MOST_PANELS and not rest, "its product does not give a few gates")
        self.shape: Shape = (op.trips, left.shape[0], self.hidden)
        self.index = coordinate("@row", left.shape[0]), coordinate("@unit", self.hidden)
        multiplied, at = through_views(left, self.index)
        is_state = multiplied in body.inputs[: op.carried] and at == self.index
        _need(is_state, "its product is not of a state")
        first = body.inputs.index(multiplied)
        self.order = [first, *(i for i in range(len(op.types)) if i != first)]
        """The places of the body's outputs. An item is a state that nothing reads."""
        self.given = dict(zip(body.inputs, loop.operands, strict=True))
        self.inputs: list[Node] = []
        self.has_sequence = False
        self.b = Builder(sources=outer.sources)
        row, unit = self.index
        self.values: dict[tuple[Node, Index], Node] = {
            (self.product, (row, gate * self.hidden + unit)): self.b.input(left.dtype, ())
            for gate in range(self.gates)
        }
        self.order = [i for i in self.order if i < op.carried or self._state_of(i) == i]
        for i in self.order:
            state = self.b.input(left.dtype, ())
            if i < op.carried:
                self.values[body.inputs[i], self.index] = state

    def _state_of(self, place: int) -> int:
        """An item that is also carried needs no state of its own."""
        outputs = self.op.body.outputs
        return outputs.index(outputs[place])

    def results(self, context: Context) -> list[Node]:
        b, op, body = self.outer, self.op, self.op.body
        cell = self.b.finish(*[self._scalar(body.outputs[i], self.index) for i in self.order])
        # Every state is kept for every step, which must not take far more memory than the loop.
        _need(self.has_sequence, "it reads no sequence")
        zeros = b.full(self.shape[1:], 0, self.product.dtype)
        initial = [self.given[body.inputs[i]] if i < op.carried else zeros for i in self.order]
        layer = b.emit(Recurrence(cell, op.trips), self._panels(context), *initial, *self.inputs)
        states = {place: b.index(layer, 0, i) for i, place in enumerate(self.order)}
        last = [b.index(states[i], 0, op.trips) for i in range(op.carried)]
        items = (states[self._state_of(i)] for i in range(op.carried, len(op.types)))
        return [*last, *(b.slice(x, 0, 1, op.trips) for x in items)]

    def _scalar(self, node: Node, index: Index) -> Node:
        key = node, index = through_views(node, index)
        if key in self.values:
            return self.values[key]
        if (value := scalar_of(node)) is not None:
            scalar = self.b.constant(value, node.dtype)
        elif isinstance(node.op, ops.Pointwise):
            operands = [self._scalar(x, index) for x in node.operands]
            scalar = emit_primitives(self.b, node.op, *operands)
        else:
            axes = self.op.counter, *self.index
            self.has_sequence |= set(axes) <= {0, *symbols_in(index)}
            self.inputs.append(self._outside(node, index, axes, self.shape))
            scalar = self.b.input(node.dtype, ())
        return self.values.setdefault(key, scalar)

    def _outside(self, node: Node, index: Index, axes: Index, shape: Shape) -> Node:
        """A view of `shape`, whose coordinates are `axes`, of a tensor that no trip changes."""
        b, problem = self.outer, "a unit depends on others by more than the product"
        if isinstance(node.op, ops.Sizes) and isinstance(at := flatten(index, node.shape), int):
            base, step = split_linear(node.op.values[at], axes[0]) or (axes[0], 0)
            _need(self.op.counter not in symbols_in([base]), problem)
            return b.broadcast(b.add(b.mul(b.iota(shape[:1], 0), step), base), shape, [0])
        is_captured = node in self.op.body.inputs[self.op.carried :]
        _need(is_captured or isinstance(node.op, ops.Constant), problem)
        x, used = self.given[node] if is_captured else b.emit(node.op), list[int]()
        for axis, entry in enumerate(index):
            found = [i for i, name in enumerate(axes) if name in symbols_in([entry])]
            linear = split_linear(entry, axes[found[0]]) if found else (entry, 1)
            _need(linear is not None and len(found) <= 1 and not {*found} & {*used}, problem)
            assert linear is not None
            _need(self.op.counter not in symbols_in(linear), problem)
            x = b.slice(x, axis, linear[0], shape[found[0]] if found else 1, linear[1])
            used += found
        x = b.reshape(x, [shape[i] for i in used])
        return b.broadcast(b.transpose(x, map(used.index, sorted(used))), shape, sorted(used))

    def _panels(self, context: Context) -> Node:
        b, gates, hidden, right = self.outer, self.gates, self.hidden, self.product.operands[1]
        if right.op == ops.Cast(F32) and right.operands[0].dtype in HALF_FLOATS:
            (right,) = right.operands
        axes = coordinate("@depth", hidden), coordinate("@column", gates * hidden)
        weights = self._outside(*through_views(right, axes), axes, right.shape)
        # The targets of one file share the panels of the one with the widest vectors.
        widest = max(context.fleet, key=lambda x: x.vector_bytes, default=context.target)
        instruction = widest.multiply_add(self.product.dtype)
        (whole,) = ints([round_up(hidden, instruction.shape.n)])
        width = min(instruction.panel_width(Symbol("columns")), whole)
        # Wide panels multiply many rows faster, and narrow ones feed more threads.
        wide = Plan.of(instruction, hidden).width
        if self.shape[1] != 1 and hidden % wide == 0 and hidden // wide >= FEWEST_WIDE_PANELS:
            width = wide
        x = b.move_axis(b.reshape(weights, (hidden, gates, hidden)), 1, 0)
        if isinstance(x.op, ops.Constant):
            return b.emit(Pack(width), x)
        x = b.pad(x, (0, 0, 0), (0, 0, -hidden % width))
        return b.move_axis(b.reshape(x, (gates, hidden, -(-hidden // width), width)), 2, 1)
