"""Ops that structure a run: sizes read from data, seeds, state, kernels and several results."""

from tilewright.ir.dtypes import BOOL, I64, U64
from tilewright.ir.graph import Graph, Op, TensorType, expect
from tilewright.ir.kernels import Description
from tilewright.ir.sizes import Size, Symbol
from tilewright.records import record

NOTHING = TensorType(BOOL, (0,))
"""The type of a node that is not itself a tensor."""


@record
class BindSize(Op):
    """Gives `symbol` the value of an i64 scalar."""

    symbol: Symbol
    most: Size | None = None
    """A bound that it often comes near, so that memory may as well be reserved for that."""
    foldable = False

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.symbol,)

    def infer(self, *operands: TensorType) -> TensorType:
        expect(operands == (TensorType(I64, ()),), f"{operands[0]} is not a size")
        return NOTHING


@record
class MultiResult(Op):
    """An op with several results, each of which is read by a `Result`."""

    foldable = False

    @property
    def results(self) -> tuple[TensorType, ...]:
        raise NotImplementedError


@record
class Result(Op):
    """One result of a `MultiResult` op."""

    position: int
    type: TensorType
    foldable = False

    def infer(self, *operands: TensorType) -> TensorType:
        return self.type


@record
class Seed(MultiResult):
    """64 bits that differ between runs. `stream` keeps two of them from being merged.

    They are random, unless the caller gives a seed. With `counts_runs` they are the run's number.
    """

    stream: int
    counts_runs: bool = False

    @property
    def results(self) -> tuple[TensorType, ...]:
        return (TensorType(U64, ()),)

    def infer(self, *operands: TensorType) -> TensorType:
        return NOTHING


@record
class Append(MultiResult):
    """`append(buffer, new[, starts])` writes `new` into an input, and gives that input back.

    It goes to position `held` of `axis`, or for each item of the first axis to its own start. An
    item that would leave a gap after `held`, or reach beyond `length`, is left out and counted in
    `misfits`. The check on that count also keeps the op alive where nothing reads its result. What
    an item leaves unwritten from `held` to `length` becomes zeros.
    """

    type: TensorType
    axis: int
    held: Size
    length: Size
    misfits: Symbol
    may_be_paged: bool = False
    """Whether the input may be a table of pages, which nothing else reads."""
    is_read_whole: Size = 1
    """If so: 1 in a call whose readers need the result in one piece, or 0 if they take pages."""

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.misfits,)

    @property
    def results(self) -> tuple[TensorType, ...]:
        return (self.type,)

    def infer(self, *operands: TensorType) -> TensorType:
        buffer, new, *starts = operands
        others = [
            (*x.shape[: self.axis], *x.shape[self.axis + 1 :], x.dtype) for x in (buffer, new)
        ]
        fits = all(x == TensorType(I64, new.shape[:1]) and self.axis > 0 for x in starts)
        expect(
            fits and buffer == self.type and others[0] == others[1], f"{buffer} cannot hold {new}"
        )
        return NOTHING


@record
class Kernel(MultiResult):
    """Ops that run as one launch. Only the body's inputs and outputs are in memory."""

    description: Description
    kind: str
    """A label for reports. Nothing is decided by it."""
    body: Graph
    """No pass changes it, since the description names its nodes."""

    @property
    def results(self) -> tuple[TensorType, ...]:
        return tuple(output.type for output in self.body.outputs)

    def infer(self, *operands: TensorType) -> TensorType:
        expect(list(operands) == [x.type for x in self.body.inputs], "the body takes other types")
        return NOTHING
