"""What the reader takes for granted of a call, so that every rank is fixed, and the guards on that.

Without a call it assumes what is usual. With one, it assumes what holds for that call. What only a
run can tell is found by trial: a variant whose condition failed is read again with the opposite.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilewright.errors import UnsupportedError
from tilewright.frontends.values import CallNeededError
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.access import only_reshapes
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import BOOL, I64
from tilewright.ir.folding import sizes_of
from tilewright.ir.graph import Check, Node, TensorType
from tilewright.ir.sizes import Size, Symbol, estimate, maximum, minimum, stage, substitute
from tilewright.runtime.guards import Axis, Condition, Equal, Guard, Rank, Request, Scalar

Failure: TypeAlias = tuple[Sequence[Guard], Guard]
"""The guards of a variant that a call has tried, and the one that failed."""

_FILLERS = {"none", "unk", "unknown", "dynamic", "*"}


class Assumptions:
    """Those of one reading. `verdicts` has the truth to assume for some conditions' claims.

    `occasions` tells apart the inputs that only some branches read. With None, only a call
    parts sizes that share a name.
    """

    def __init__(
        self,
        call: Request | None,
        failures: Sequence[Failure],
        verdicts: Mapping[str, bool],
        strict: bool,
        occasions: Mapping[str, Hashable] | None,
    ) -> None:
        self._occasions = occasions
        self.call, self._failures, self._verdicts, self._strict = call, failures, verdicts, strict
        self.guards: dict[Guard, None] = {}
        self.guesses: dict[str, bool] = {}
        """The conditions that neither the call nor a verdict has decided."""
        self._sizes: dict[Symbol, int] = {}
        self._namesakes: dict[Size, Symbol] = {}
        """For each size that only a branch reads, the one of its name that every call does."""
        self._decided: dict[Size, Condition] = {}

    def rank_of(self, name: str) -> int:
        """For an input that declares none."""
        if self.call is None:
            raise CallNeededError(f"input '{name}' has no rank: give it with `shapes` or --shape")
        example = self.call.arrays.get(name)
        rank = 1 if example is None else example.ndim
        self.guards[Rank(name, rank)] = None
        return rank

    def fitted(self, types: Mapping[str, TensorType]) -> dict[str, TensorType]:
        """The types of the plain inputs, loosened as far as the call needs."""
        shapes = {name: list(type.shape) for name, type in types.items()}
        namesakes: defaultdict[Symbol, list[Axis]] = defaultdict(list)
        for name, shape in shapes.items():
            for axis, size in enumerate(shape):
                if isinstance(size, Symbol):
                    namesakes[size].append((name, axis))
            if not shape:
                scalar = Scalar(name, strict=self._strict)
                is_broken = self.call and not self._strict and not scalar.holds(self.call)
                shape += [1] if is_broken else []
                self.guards[Rank(name, 1) if is_broken else scalar] = None
        for symbol, axes in namesakes.items():
            for number, group in enumerate(self._groups(symbol, axes)):
                own = Symbol(f"{symbol.name} ({number + 1})") if number else symbol
                for name, axis in group:
                    shapes[name][axis] = own
                if len(group) > 1:
                    self.guards[Equal(symbol.name, tuple(group), strict=self._strict)] = None
                if self.call and (value := self.call.size(group[0])) is not None:
                    self._sizes[own] = value
            sometimes = self._occasions or {}
            usual = [shapes[name][axis] for name, axis in axes if name not in sometimes]
            if len({*usual}) == 1 and isinstance(usual[0], Symbol):
                self._namesakes |= {shapes[name][axis]: usual[0] for name, axis in axes}
        return {name: replace(type, shape=tuple(shapes[name])) for name, type in types.items()}

    def _groups(self, symbol: Symbol, axes: list[Axis]) -> list[list[Axis]]:
        """Axes that any variant keeps apart stay apart, so that few variants serve all calls."""
        if self._strict:
            return [axes]
        roles, sizes = self._roles(symbol, axes), [self.call and self.call.size(x) for x in axes]
        # A stream's call does not show its state, which goes with the first namesake that it does.
        first = next((size for size in sizes if size is not None), None)
        groups: defaultdict[object, list[Axis]] = defaultdict(list)
        for axis, size in zip(axes, sizes, strict=True):
            before = (
                next((x for x in guards if isinstance(x, Equal) and axis in x.axes), axis)
                for guards, _ in self._failures
            )
            groups[roles[axis], first if size is None else size, *before].append(axis)
        return list(groups.values())

    def _roles(self, symbol: Symbol, axes: list[Axis]) -> dict[Axis, Hashable]:
        """Ordinary calls give different sizes to namesakes whose roles differ.

        An input that a call's branch does not read gets a stand-in, as a merged decoder's KV cache
        does at its first step: of the batch's size, and otherwise empty. And a name such as `None`
        only says that a size may vary.
        """
        if self._occasions is None:
            return dict.fromkeys(axes)
        is_filler = symbol.name.lower() in _FILLERS
        return {
            (name, n): (n if is_filler else None, self._occasions.get(name) if n else None)
            for name, n in axes
        }

    def in_branch(self, b: Builder, x: Node) -> Node:
        """An input within a branch that reads it. There it is no stand-in, so namesakes agree."""
        shape = list(x.shape)
        for axis, size in enumerate(x.shape):
            if (usual := self._namesakes.get(size, size)) != size:
                guard = Condition(f"a branch reads only equal sizes named '{usual}'", True)
                if all(guard != failed for _, failed in self._failures):
                    self._require(b, size, usual, guard)
                    shape[axis] = usual
        return b.conform(x, shape)

    def is_zero(self, b: Builder, size: Size, claim: str) -> bool:
        return self._decide(b, _is_zero(size), claim)

    def may_happen(self, b: Builder, amount: Size, claim: str) -> bool:
        """Whether the code must allow for a positive `amount`. Such code serves 0 as well."""
        return self._decide(b, minimum(amount, 1), claim, serves_both_if=True)

    def is_true(self, b: Builder, condition: Node, claim: str, usually: bool = False) -> bool:
        """What is `usually` so is assumed until a call shows otherwise."""
        known = _as_size(condition)
        if known is None:
            (known,) = b.read_sizes(b.cast(condition, I64), signed=False)
        return self._decide(b, known, claim, usually=usually)

    def _decide(
        self,
        b: Builder,
        indicator: Size,
        claim: str,
        serves_both_if: bool | None = None,
        usually: bool = False,
    ) -> bool:
        """`indicator` is 1 if the claim is true, and else 0."""
        if isinstance(indicator, int):
            return bool(indicator)
        if indicator not in self._decided:
            value = substitute(indicator, self._sizes)
            if isinstance(value, int):
                truth = bool(value)
            elif claim in self._verdicts or usually:
                truth = self._verdicts.get(claim, True)
            else:
                truth = self.guesses[claim] = not stage(indicator) and bool(estimate(indicator))
            self._decided[indicator] = Condition(claim, truth)
        guard = self._decided[indicator]
        self.guards[guard] = None
        if guard.truth != serves_both_if:
            self._require(b, indicator, int(guard.truth), guard)
        return guard.truth

    def _require(self, b: Builder, left: Size, right: Size, guard: Condition) -> None:
        self.guards[guard] = None
        b.graph.checks.setdefault(Check(left, right, True, guard.refusal, (0, 0), guard))


def next_verdicts(failures: Sequence[Failure]) -> dict[str, bool]:
    """Those of the last variant that failed on a condition, with that one reversed."""

    def verdicts(guards: Sequence[Guard]) -> dict[str, bool]:
        return {x.claim: x.truth for x in guards if isinstance(x, Condition)}

    refuted = [(verdicts(guards), x) for guards, x in failures if isinstance(x, Condition)]
    for old, failed in reversed(refuted):
        new = old | {failed.claim: not failed.truth}
        if all(new != other for other, _ in refuted):
            return new
    if refuted:
        claim = refuted[-1][1].claim
        raise UnsupportedError(f"a rank must be fixed, but whether {claim} changes within one run")
    return {}


def is_known_at_call(condition: Node) -> bool:
    """Whether the sizes of the model's inputs decide it."""
    known = _as_size(condition)
    return known is not None and not stage(known)


def _is_zero(size: Size) -> Size:
    return 1 - minimum(maximum(size, -size), 1)


def _as_size(condition: Node) -> Size | None:
    """1 or 0, if only sizes decide it. It is then tested before the checks that count on it."""
    while only_reshapes(condition) or (
        isinstance(condition.op, ops.Cast) and condition.operands[0].dtype == BOOL
    ):
        condition = condition.operands[0]
    if not isinstance(condition.op, ops.Elementwise):
        return None
    parts: list[Size] = []
    for x in condition.operands:
        known = sizes_of(x)
        part = known.flat[0] if known is not None else _as_size(x) if x.dtype == BOOL else None
        if part is None:
            return None
        parts.append(part + 0)
    first, last = parts[0], parts[-1]
    meanings = {
        fn.EQ: _is_zero(first - last),
        fn.LT: minimum(maximum(last - first, 0), 1),
        fn.LE: minimum(maximum(last - first + 1, 0), 1),
        fn.NOT: 1 - first,
        fn.AND: minimum(first, last),
        fn.OR: maximum(first, last),
    }
    return meanings.get(condition.op.function)
