"""A recurrent layer: a loop whose every step is one product and pointwise work on its result."""

from tilewright.ir.builder import Builder
from tilewright.ir.composites import Composite, mapped
from tilewright.ir.dtypes import F32, F64
from tilewright.ir.graph import Graph, Node, TensorType, expect
from tilewright.ir.layouts import Unpack
from tilewright.ir.regions import Region, Trip, loop
from tilewright.ir.sizes import Size, Symbol, ceil_div, ints
from tilewright.records import record


@record
class Recurrence(Composite):
    """`recurrence(panels, *initial, *inputs)` gives `[states, 1 + steps, batch, hidden]`.

    That is each `initial` state, `[batch, hidden]`, and then its value after each step. A step
    multiplies the first state by the weights of each gate. `cell` is a function of scalars, from
    one unit's sums, states and `inputs`, which are `[steps, batch, hidden]`, to its next states.

    `panels` is `[gates, hidden / width, hidden, width]`, as `Pack` lays out the gates' weights.
    """

    cell: Graph
    steps: Size
    reported = False

    def infer(self, *operands: TensorType) -> TensorType:
        count = len(self.cell.outputs)
        panels, initial, inputs = operands[0], operands[1 : 1 + count], operands[1 + count :]
        first, (gates, columns, depth, width) = initial[0], panels.shape
        batch, hidden = first.shape
        scalars = self.cell.inputs[len(self.cell.inputs) - len(inputs) :]
        wanted = tuple(TensorType(x.dtype, (self.steps, batch, hidden)) for x in scalars)
        valid = len(self.cell.inputs) == gates + count + len(inputs) and inputs == wanted
        valid = valid and set(initial) == {first} and first.dtype in (F32, F64)
        valid = valid and (columns, depth) == (ceil_div(hidden, width), hidden)
        expect(valid, f"no recurrence of {list(operands)}")
        return TensorType(first.dtype, (count, 1 + self.steps, batch, hidden))

    def decompose(self, b: Builder, *operands: Node) -> Node:
        count = len(self.cell.outputs)
        panels, initial, inputs = operands[0], operands[1 : 1 + count], operands[1 + count :]
        gates, _, hidden, _ = ints(panels.shape)
        weights = b.cast(b.emit(Unpack(hidden), panels), initial[0].dtype)

        def step(b: Region, counter: Symbol, states: list[Node]) -> Trip:
            sums = [b.matmul(states[0], b.index(b.capture(weights), 0, i)) for i in range(gates)]
            given = (b.index(b.capture(x), 0, counter) for x in inputs)
            following = mapped(b, self.cell, *sums, *states, *given)
            return Trip(following, following)

        pairs = zip(initial, loop(b, self.steps, initial, step)[count:], strict=True)
        histories = (b.concat([b.unsqueeze(first, [0]), rest], 0) for first, rest in pairs)
        return b.concat([b.unsqueeze(x, [0]) for x in histories], 0)
