"""Branches and loops. What a region needs from outside, other than sizes, is an operand."""

from collections.abc import Sequence
from typing import TypeVar

from tilewright.ir.dtypes import BOOL
from tilewright.ir.graph import Graph, TensorType, expect
from tilewright.ir.ops.structure import NOTHING, MultiResult
from tilewright.ir.sizes import Shape, Size, Symbol
from tilewright.records import record

CONDITION = TensorType(BOOL, ())

T = TypeVar("T")


@record
class Control(MultiResult):
    """An op whose regions yield tensors of `types`.

    A size that is not the same every time has a symbol of its own in `types`, listed in `varying`.
    """

    types: tuple[TensorType, ...]
    varying: tuple[Symbol, ...]

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.varying

    def measure(self, shapes: Sequence[Shape]) -> dict[Symbol, Size]:
        """What the first few of `types` having these shapes says about the varying sizes."""
        return {
            name: size
            for type, shape in zip(self.types, shapes, strict=False)
            for name, size in zip(type.shape, shape, strict=True)
            if isinstance(name, Symbol) and name in self.varying
        }

    def _expect_fit(self, given: Sequence[TensorType], wanted: Sequence[TensorType]) -> None:
        def fits(x: TensorType, type: TensorType) -> bool:
            pairs = zip(x.shape, type.shape, strict=False)
            same_sizes = all(size == name or name in self.varying for size, name in pairs)
            return (x.dtype, x.rank) == (type.dtype, type.rank) and same_sizes

        valid = len(given) == len(wanted) and all(map(fits, given, wanted))
        expect(valid, f"{list(given)} stand where {list(wanted)} are needed")


@record
class If(Control):
    """`if(condition, *inputs of then, *inputs of otherwise)` runs one of the two regions."""

    then: Graph
    otherwise: Graph

    @property
    def results(self) -> tuple[TensorType, ...]:
        return self.types

    def cases(self, operands: Sequence[T]) -> list[tuple[Graph, Sequence[T]]]:
        """Each region, with its share of the operands."""
        middle = 1 + len(self.then.inputs)
        return [(self.then, operands[1:middle]), (self.otherwise, operands[middle:])]

    def infer(self, *operands: TensorType) -> TensorType:
        expect(operands[0] == CONDITION, f"{operands[0]} is not a condition")
        for region, inputs in self.cases(operands):
            expect(list(inputs) == [x.type for x in region.inputs], "a branch takes other types")
            self._expect_fit([x.type for x in region.outputs], self.types)
        return NOTHING


@record
class Loop(Control):
    """`loop(*initial, *captured)` runs `body(*carried, *captured)` at most `trips` times.

    The body yields the next `carried` values, then items, and then, if the loop is `conditional`,
    whether to go on. The results are the last carried values, and each item stacked over the trips.

    `counter` is the number of finished trips. It and the varying sizes of carried values are seen
    by the body, and keep their last value afterwards. An item's varying sizes are set by the first
    trip, or are 0 without one, and it is an error for a later trip to differ.

    The last `joined` items are vectors of any length, whose results hold them end to end. Each has
    a varying size, which is the length so far.
    """

    body: Graph
    trips: Size
    counter: Symbol
    carried: int
    conditional: bool
    joined: int = 0

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (*self.varying, self.counter) if self.conditional else self.varying

    def symbols(self) -> frozenset[Symbol]:
        return super().symbols() - {self.counter}

    @property
    def results(self) -> tuple[TensorType, ...]:
        length = self.counter if self.conditional else self.trips
        stacks = (TensorType(x.dtype, (length, *x.shape)) for x in self._stacked)
        return (*self.types[: self.carried], *stacks, *self._joined)

    @property
    def _stacked(self) -> tuple[TensorType, ...]:
        return self.types[self.carried : len(self.types) - self.joined]

    @property
    def _joined(self) -> tuple[TensorType, ...]:
        return self.types[len(self.types) - self.joined :]

    @property
    def item_sizes(self) -> list[Symbol]:
        """The varying sizes that belong to stacked items."""
        return [symbol for symbol in self.varying if any(symbol in x.shape for x in self._stacked)]

    @property
    def joined_sizes(self) -> list[Symbol]:
        return [symbol for symbol in self.varying if any(symbol in x.shape for x in self._joined)]

    def infer(self, *operands: TensorType) -> TensorType:
        carried, captured = self.types[: self.carried], operands[self.carried :]
        self._expect_fit(operands[: self.carried], carried)
        inputs = [x.type for x in self.body.inputs]
        expect(inputs == [*carried, *captured], "the body takes other types")
        yielded = [*self.types, CONDITION] if self.conditional else self.types
        self._expect_fit([x.type for x in self.body.outputs], yielded)
        return NOTHING


@record
class DraftLoop(Control):
    """Stands in for a loop while its varying sizes are being found. No finished graph has one."""

    @property
    def results(self) -> tuple[TensorType, ...]:
        return self.types

    def infer(self, *operands: TensorType) -> TensorType:
        return NOTHING


RAGGED_ITEMS = "a stacked output has size <0> on one trip, and <1> on a later one"
