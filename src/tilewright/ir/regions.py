"""Builds branches and loops from Python functions, and works out which of their sizes vary."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import TypeAlias, TypeVar

from tilewright.errors import Error, UnsupportedError
from tilewright.ir import ops
from tilewright.ir.builder import Builder, run_time_symbol
from tilewright.ir.dtypes import I64
from tilewright.ir.folding import scalar_of
from tilewright.ir.graph import Node, Sources, TensorType, expect
from tilewright.ir.ops.control import DraftLoop
from tilewright.ir.sizes import Size, Symbol, symbols_in
from tilewright.records import record


class RankError(UnsupportedError):
    """The rank of a result would depend on the way that a run takes."""


class Region(Builder):
    """Builds a branch, or the body of a loop. Values from outside enter through `capture`."""

    def __init__(self, outer: Builder, counter: Symbol | None = None) -> None:
        super().__init__(sources=outer.sources)
        self.counter = counter
        """In a loop, the number of the trip."""
        self.captured: dict[Node, Node] = {}
        """Each value of the outer graph that is used, and the input that stands for it."""

    def capture(self, outer: Node) -> Node:
        """Constants and sizes are copied, so that they still fold and weights are still packed."""
        if _is_known(outer):
            return self.graph.add(outer.op, [*map(self.capture, outer.operands)], outer.sources)
        if outer not in self.captured:
            self.captured[outer] = self.input(outer.dtype, outer.shape)
        return self.captured[outer]


def _is_known(node: Node) -> bool:
    if isinstance(node.op, ops.View | ops.Cast):
        return _is_known(node.operands[0])
    return isinstance(node.op, ops.Constant | ops.Sizes | ops.Iota)


def _with_new_sizes(type: TensorType, varies: Sequence[bool], new: list[Symbol]) -> TensorType:
    """`type` with a new symbol for each size that varies. These are added to `new`."""
    symbols = {axis: run_time_symbol() for axis in range(type.rank) if varies[axis]}
    new += symbols.values()
    return replace(type, shape=tuple(symbols.get(i, size) for i, size in enumerate(type.shape)))


def _differences(first: TensorType, second: TensorType, subject: str) -> list[bool]:
    problem = f"{subject} may be {first} or {second}"
    expect(first.dtype == second.dtype, problem)
    if first.rank != second.rank:
        raise RankError(f"{problem}, but its rank must be fixed")
    return [a != b for a, b in zip(first.shape, second.shape, strict=True)]


Case: TypeAlias = Callable[[Region], Sequence[Node]]

T = TypeVar("T")


def branch(b: Builder, condition: Node, then: Case, otherwise: Case) -> list[Node]:
    """The results of whichever case a boolean scalar picks."""
    return either(b, condition, possible_cases(b, condition, then, otherwise))


def possible_cases(
    b: Builder, condition: Node, then: Callable[[Region], T], otherwise: Callable[[Region], T]
) -> list[tuple[Region, T]]:
    """Builds one case or both, and leaves their regions unfinished.

    A case that cannot be built for these sizes is an error only in a run that picks it.
    """
    built: dict[bool, tuple[Region, T]] = {}
    failures: list[Error] = []
    known = scalar_of(condition)
    for truth in (True, False) if known is None else (bool(known),):
        region = Region(b)
        try:
            built[truth] = region, (then if truth else otherwise)(region)
        except UnsupportedError:
            raise
        except Error as error:
            failures.append(error)
    if not built:
        raise failures[0]
    for failure in failures:
        (picked,) = b.read_sizes(b.cast(condition, I64), signed=False)
        b.require_equal(picked, int(True in built), str(failure))
    return list(built.values())


def either(
    b: Builder, condition: Node, cases: Sequence[tuple[Region, Sequence[Node]]]
) -> list[Node]:
    """The results of the `possible_cases`, each of which is given with its outputs."""
    for region, outputs in cases:
        region.finish(*outputs)
    then, otherwise = cases[0][0], cases[-1][0]
    if then is otherwise:
        return b.inline(then.graph, list(then.captured))
    first, second = then.graph.outputs, otherwise.graph.outputs
    expect(len(first) == len(second), f"its branches have {len(first)} and {len(second)} results")
    varying: list[Symbol] = []
    types = tuple(
        _with_new_sizes(x.type, _differences(x.type, y.type, f"result {i}"), varying)
        for i, (x, y) in enumerate(zip(first, second, strict=True))
    )
    op = ops.If(types, tuple(varying), then.graph, otherwise.graph)
    return b.results(op, condition, *then.captured, *otherwise.captured)


@record
class Trip:
    """What the body of a loop yields."""

    carried: Sequence[Node]
    items: Sequence[Node] = ()
    go_on: Node | None = None
    """A boolean scalar that may end the loop early."""
    joined: Sequence[Node] = ()
    """Vectors of any length, which are put end to end."""


Body: TypeAlias = Callable[[Region, Symbol, list[Node]], Trip]
"""Takes the number of the trip, and the carried values."""


class _Nest:
    """What has been found out about a loop and all those within it.

    A body is first built for the sizes of its first trip. If it changes one, the whole nest is
    built again. Rebuilding each loop on its own would double the work at every level.
    """

    def __init__(self) -> None:
        self._varying: defaultdict[tuple[Sources, int], set[tuple[int, int]]] = defaultdict(set)
        self._visits: Counter[Sources] = Counter()
        self.is_draft = False
        """Whether this attempt has met a loop whose sizes vary more than it was built for."""

    def start_attempt(self) -> None:
        self._visits.clear()
        self.is_draft = False

    def varying_axes(self, sources: Sources) -> set[tuple[int, int]]:
        """The carried values and axes that are known to vary, in the next loop of this name."""
        self._visits[sources] += 1
        return self._varying[sources, self._visits[sources]]


_nest: ContextVar[_Nest | None] = ContextVar("nest", default=None)


def loop(b: Builder, trips: Size, initial: Sequence[Node], body: Body) -> list[Node]:
    """The last carried values, then each item stacked over the trips, and then what is joined.

    `trips` is not negative. `body` may be called several times.
    """
    if nest := _nest.get():
        return _attempt(b, trips, initial, body, nest)
    nest = _Nest()
    token = _nest.set(nest)
    try:
        while True:
            nest.start_attempt()
            try:
                results = _attempt(b, trips, initial, body, nest, is_outermost=True)
                if not nest.is_draft:
                    return results
            except Error:
                if not nest.is_draft:  # A draft's sizes may be too specific to fit.
                    raise
    finally:
        _nest.reset(token)


def _attempt(
    b: Builder,
    trips: Size,
    initial: Sequence[Node],
    body: Body,
    nest: _Nest,
    is_outermost: bool = False,
) -> list[Node]:
    axes, counter = nest.varying_axes(b.sources), run_time_symbol()
    varying: list[Symbol] = []

    def carried_types() -> list[TensorType]:
        varying.clear()
        return [
            _with_new_sizes(x.type, [(i, axis) in axes for axis in range(x.rank)], varying)
            for i, x in enumerate(initial)
        ]

    region, types = Region(b, counter), carried_types()
    trip = body(region, counter, [region.input(x.dtype, x.shape) for x in types])
    changed = {
        (i, axis)
        for i, (type, x) in enumerate(zip(types, trip.carried, strict=True))
        for axis, differs in enumerate(_differences(type, x.type, f"carried value {i}"))
        if differs
    }
    inner = {counter, *varying, *region.graph.binders}
    if not changed <= axes:
        axes |= changed
        nest.is_draft, types = True, carried_types()
    for item in trip.items:
        varies = [not inner.isdisjoint(symbols_in([size])) for size in item.shape]
        types.append(_with_new_sizes(item.type, varies, varying))
    types += [_with_new_sizes(x.type, [True], varying) for x in trip.joined]
    go_on = [trip.go_on] if trip.go_on and not scalar_of(trip.go_on) else []
    graph = region.finish(*trip.carried, *trip.items, *trip.joined, *go_on)
    counts = len(initial), bool(go_on), len(trip.joined)
    op = ops.Loop(tuple(types), tuple(varying), graph, trips, counter, *counts)
    if nest.is_draft and is_outermost:
        return []
    made = DraftLoop(op.results, op.binds) if nest.is_draft else op
    return b.results(made, *initial, *region.captured)
