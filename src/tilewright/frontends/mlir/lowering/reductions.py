"""Recognises what a body does with its accumulators, and does that over whole loops.

The ops that do not depend on an accumulator have been run already. Those that do must be one of:

    combine(acc, x)                   and chains of one such op
    select(compare(x, acc), x, acc)   a maximum or minimum
    select(compare(x, best), i, acc)  the `i` at which the extremum `best` is found
"""

import math
from collections import Counter
from functools import partial

from tilewright.errors import UnsupportedError
from tilewright.frontends.mlir.lowering import scalars
from tilewright.frontends.mlir.lowering.contractions import contract
from tilewright.frontends.mlir.lowering.scope import Scope, as_scalar, blaming
from tilewright.frontends.mlir.lowering.space import Indexed, Loops, Scalar
from tilewright.frontends.mlir.syntax import Operation, integer_type
from tilewright.ir import functions as fn
from tilewright.ir.dtypes import BOOL, FLOATS, INTEGERS
from tilewright.ir.folding import scalar_of
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, expect
from tilewright.ir.indexing import Index, flatten
from tilewright.ir.sizes import Size, product
from tilewright.records import record


@record
class Fold:
    """How an op merges a term into an accumulator."""

    combiner: Combiner
    unsigned: bool = False
    skips_nan_terms: bool = False
    skips_nan_start: bool = False

    @property
    def restarts(self) -> bool:
        """Whether it takes a NaN, which the next term then replaces."""
        return self.skips_nan_start and not self.skips_nan_terms


_SUM, _MAX, _MIN = Combiner.SUM, Combiner.MAXIMUM, Combiner.MINIMUM
FLOAT_FOLDS = {
    "arith.addf": Fold(_SUM),
    "arith.mulf": Fold(Combiner.PRODUCT),
    "arith.maxf": Fold(_MAX),
    "arith.minf": Fold(_MIN),
    "arith.maximumf": Fold(_MAX),
    "arith.minimumf": Fold(_MIN),
    "arith.maxnumf": Fold(_MAX, skips_nan_terms=True, skips_nan_start=True),
    "arith.minnumf": Fold(_MIN, skips_nan_terms=True, skips_nan_start=True),
}
INTEGER_FOLDS = {
    "arith.addi": Fold(_SUM),
    "arith.muli": Fold(Combiner.PRODUCT),
    "arith.maxsi": Fold(_MAX),
    "arith.minsi": Fold(_MIN),
    "arith.maxui": Fold(_MAX, unsigned=True),
    "arith.minui": Fold(_MIN, unsigned=True),
}
_BOOLEAN_FOLDS = {
    **dict.fromkeys(["arith.ori", "arith.maxui", "arith.minsi"], Fold(_MAX)),
    **dict.fromkeys(["arith.andi", "arith.muli", "arith.minui", "arith.maxsi"], Fold(_MIN)),
    **dict.fromkeys(["arith.xori", "arith.addi"], Fold(_SUM)),
}
_SUBTRACTIONS = ("arith.subf", "arith.subi")
_UNKNOWN = "its body carries a value between iterations that is no sum, product or extremum"


@record
class Term:
    """What one iteration merges in: one factor, or the product of two."""

    fold: Fold
    factors: tuple[Indexed, ...]
    negated: bool = False


@record
class Choice:
    """`select(term beats rival, taken, otherwise)`, where `rival` is an accumulator."""

    fold: Fold
    term: str
    rival: str
    taken: str
    otherwise: str
    strict: bool


@record
class Output:
    accumulator: str
    yielded: str
    init: Node
    index: Index


def _may_be_nan(x: Node) -> bool:
    known = scalar_of(x)
    return known is None or math.isnan(known)


class Reductions:
    def __init__(self, scope: Scope, operations: list[Operation], outputs: list[Output]) -> None:
        self.scope, self.space, self.b = scope, scope.space, scope.b
        self.outputs = {output.accumulator: output for output in outputs}
        self.producers = {name: op for op in operations for name in op.results}
        names = [*self.outputs, *(name for op in operations for name in op.results)]
        for name, count in Counter([*names, *filter(scope.values.__contains__, names)]).items():
            expect(count == 1, f"{name} is defined twice")
        self.carried = set(self.outputs)
        for op in operations:
            if all(self.carried.isdisjoint(x.operands) for x in (op, *op.nested())):
                scope.execute([op])
                continue
            with blaming(op):
                if len(op.results) != 1:
                    raise UnsupportedError(_UNKNOWN)
                for name in op.operands:
                    defined = name in self.carried or name in scope.values
                    expect(defined, f"{name} is not defined before this use")
            self.carried.update(op.results)

    def result(self, output: Output) -> Node:
        space, init = self.space, output.init
        if output.yielded not in self.carried:
            return space.write(self._value(output.yielded, init), output.index, init)
        kept = space.covering(output.index, init.shape)
        if kept is None:
            return self._scattered(output)
        total = space.read(init, output.index)
        choice = self._choice(output.yielded)
        if choice and choice.rival != output.accumulator:
            total = self._position(choice, output, total, kept)
        else:
            for term in self._terms(output):
                total = self._merged(term, total, kept)
        return space.write(total, output.index, init)

    def _value(self, name: str, like: Node) -> Indexed:
        if name in self.carried:
            raise UnsupportedError(_UNKNOWN)
        value = self.space.indexed(as_scalar(self.scope[name]))
        expect(value.node.dtype == like.dtype, f"{name} is not an element of {like.type}")
        return value

    def _terms(self, output: Output) -> list[Term]:
        """Walks from the yielded value back to the accumulator."""
        name, terms = output.yielded, []
        while name != output.accumulator:
            term, name = self._step(name, output)
            terms.append(term)
        if any(term.fold != terms[0].fold or term.fold.restarts for term in terms[1:]):
            raise UnsupportedError(_UNKNOWN)
        return terms

    def _step(self, name: str, output: Output) -> tuple[Term, str]:
        """The term that gave `name`, and the value that it was merged into."""
        op, init = self.producers.get(name), output.init
        if name in self.outputs or name not in self.carried or op is None:
            raise UnsupportedError(_UNKNOWN)
        choice = self._choice(name)
        if choice and (choice.taken, choice.otherwise) == (choice.term, choice.rival):
            return Term(choice.fold, (self._value(choice.term, init),)), choice.rival
        folds = FLOAT_FOLDS if init.dtype in FLOATS else INTEGER_FOLDS
        fold = (_BOOLEAN_FOLDS if init.dtype == BOOL else folds).get(op.name)
        match op.operands:
            case [x, y, earlier] if op.name == "math.fma" and init.dtype in FLOATS:
                return Term(Fold(_SUM), (self._value(x, init), self._value(y, init))), earlier
            case [earlier, x] if op.name in _SUBTRACTIONS and init.dtype != BOOL:
                return Term(Fold(_SUM), self._factors(x, init), negated=True), earlier
            case [x, y] if fold:
                earlier, x = (x, y) if x in self.carried else (y, x)
                is_sum = fold.combiner is _SUM
                return Term(
                    fold, self._factors(x, init) if is_sum else (self._value(x, init),)
                ), earlier
        raise UnsupportedError(_UNKNOWN)

    def _factors(self, name: str, like: Node) -> tuple[Indexed, ...]:
        op = self.producers.get(name)
        is_product = op and op.name in ("arith.mulf", "arith.muli") and like.dtype != BOOL
        return tuple(self._value(x, like) for x in (op.operands if op and is_product else [name]))

    def _choice(self, name: str) -> Choice | None:
        select = self.producers.get(name)
        if not select or select.name != "arith.select" or len(select.operands) != 3:
            return None
        condition, taken, otherwise = select.operands
        compare = self.producers.get(condition)
        if not compare or compare.name not in scalars.PREDICATES or len(compare.operands) != 2:
            return None
        predicate, floats = scalars.predicate_of(compare), compare.name == "arith.cmpf"
        if predicate[1:] not in ("lt", "le", "gt", "ge"):
            return None
        greater, strict, unsigned = predicate[1] == "g", predicate[2] == "t", predicate[0] == "u"
        term, rival = compare.operands
        if term in self.carried:
            term, rival, greater = rival, term, not greater
        inverted = taken in self.carried
        if inverted:
            taken, otherwise, greater, strict = otherwise, taken, not greater, not strict
        if rival not in self.outputs:
            return None
        dtype = self.outputs[rival].init.dtype
        if dtype not in (FLOATS if floats else INTEGERS):
            return None
        takes_nan = floats and unsigned != inverted
        fold = Fold(
            _MAX if greater else _MIN, unsigned and not floats, floats and not takes_nan, takes_nan
        )
        return Choice(fold, term, rival, taken, otherwise, strict)

    def _over(self, combiner: Combiner, value: Scalar, kept: Loops) -> Indexed:
        """Reduces all loops but `kept`, whether or not `value` moves along them."""
        x = self.space.indexed(value)
        loops = (*x.loops, *(loop for loop in self._others(kept) if loop not in x.loops))
        axes = [axis for axis, loop in enumerate(loops) if loop not in kept]
        node = self.b.reduce(combiner, self.space.spread(x, loops), axes)
        return Indexed(node, tuple(loop for loop in loops if loop in kept))

    def _others(self, kept: Loops) -> list[int]:
        return [loop for loop in range(len(self.space.sizes)) if loop not in kept]

    def _steps(self, kept: Loops) -> tuple[Size, Size]:
        """The number of an iteration among those of one result, and how many there are."""
        loops = self._others(kept)
        shape = self.space.shape(loops)
        return flatten(tuple(self.space.coordinates[loop] for loop in loops), shape), product(shape)

    def _last_nan(self, x: Indexed, kept: Loops) -> Indexed:
        """Its step, or a negative number if there is none."""
        is_nan, (step, _) = self.space.apply(fn.IS_NAN, x), self._steps(kept)
        return self._over(_MAX, self.space.apply(fn.SELECT, is_nan, step, -1), kept)

    def _restarted(
        self, x: Indexed, start: Indexed, combiner: Combiner, kept: Loops
    ) -> tuple[Indexed, Indexed]:
        """Only what follows the last NaN counts, unless nothing does."""
        apply, (step, count), last = self.space.apply, self._steps(kept), self._last_nan(x, kept)
        is_replaced = apply(fn.LE, step, apply(fn.MIN, last, count - 2))
        is_lost = apply(fn.AND, apply(fn.IS_NAN, start), apply(fn.LT, 0, count))
        is_lost = apply(fn.OR, is_lost, apply(fn.LE, 0, last))
        return self._or_identity(is_replaced, x, combiner), self._or_identity(
            is_lost, start, combiner
        )

    def _ordered(self, fold: Fold, x: Indexed) -> Indexed:
        """`x` in a type whose own order and arithmetic are those of `fold`."""
        if x.node.dtype == BOOL and fold.combiner is _SUM:
            return Indexed(scalars.as_integer(self.b, x.node, signed=False), x.loops)
        if x.node.dtype not in INTEGERS:
            return x
        return Indexed(self.b.cast(x.node, integer_type(x.node.dtype, not fold.unsigned)), x.loops)

    def _or_identity(self, condition: Indexed, x: Indexed, combiner: Combiner) -> Indexed:
        """`x`, or a value that changes nothing where `condition` holds."""
        identity = combiner.identity(x.node.dtype)
        return self.space.combine(lambda c, x: self.b.select(c, identity, x), condition, x)

    def _merged(self, term: Term, start: Indexed, kept: Loops) -> Indexed:
        """`start` after every iteration's term."""
        space, fold, dtype = self.space, term.fold, start.node.dtype
        x, combiner = term.factors[0], fold.combiner
        total = None
        if len(term.factors) == 2:
            total = contract(space, x, term.factors[1], kept)
            x = space.apply(fn.MUL, *term.factors)
        if fold.restarts:
            x, start = self._restarted(x, start, combiner, kept)
        if fold.skips_nan_terms:
            total = self._over(
                combiner, self._or_identity(space.apply(fn.IS_NAN, x), x, combiner), kept
            )
        total = total or self._over(combiner, self._ordered(fold, x), kept)
        start = self._ordered(fold, start)
        if fold.skips_nan_start and fold.skips_nan_terms and _may_be_nan(start.node):
            nothing = self._over(_MIN, space.apply(fn.IS_NAN, x), kept)
            replaced = space.apply(
                fn.AND, space.apply(fn.IS_NAN, start), space.apply(fn.NOT, nothing)
            )
            start = self._or_identity(replaced, start, combiner)
        if term.negated:
            total = space.apply(fn.SUB, start, total)
        elif scalar_of(start.node) != combiner.identity(start.node.dtype):
            total = space.apply(combiner.value, total, start)
        return space.combine(partial(scalars.wrapped, self.b, dtype=dtype), total)

    def _position(self, choice: Choice, output: Output, start: Indexed, kept: Loops) -> Indexed:
        """What the last iteration to beat the running extremum takes."""
        space, extremum, fold = self.space, self.outputs[choice.rival], choice.fold
        terms, value = self._terms(extremum), self._value(choice.term, extremum.init)
        tracked = [(t.fold.combiner, t.fold.unsigned, t.factors) for t in terms]
        valid = tracked == [(fold.combiner, fold.unsigned, (value,))]
        valid &= choice.otherwise == output.accumulator and extremum.index == output.index
        tracker = terms[0].fold
        starts_anew = tracker.skips_nan_start or fold.skips_nan_start
        valid &= fold.restarts or not tracker.restarts
        if not valid or (starts_anew and _may_be_nan(extremum.init)):
            raise UnsupportedError(_UNKNOWN)
        step, count = self._steps(kept)
        x, rival = (
            self._ordered(fold, v) for v in (value, space.read(extremum.init, output.index))
        )
        beats = fn.LT if choice.strict else fn.LE
        counts = space.apply(beats, *((rival, x) if fold.combiner is _MAX else (x, rival)))
        if x.node.dtype in FLOATS and not (tracker.skips_nan_terms or starts_anew):
            # Once the extremum is NaN, nothing beats it.
            nans = space.apply(fn.SELECT, space.apply(fn.IS_NAN, x), step, count)
            counts = space.apply(
                fn.AND, counts, space.apply(fn.LT, step, self._over(_MIN, nans, kept))
            )
        last_nan = self._last_nan(x, kept) if fold.restarts else None
        if last_nan and tracker.restarts:
            is_later = space.apply(fn.LT, last_nan, step)
            counts = space.apply(fn.SELECT, space.apply(fn.LT, last_nan, 0), counts, is_later)
        best = self._over(
            fold.combiner, self._or_identity(space.apply(fn.NOT, counts), x, fold.combiner), kept
        )
        wins = space.apply(fn.AND, counts, space.apply(fn.EQ, x, best))
        pick, none = (_MIN, count) if choice.strict else (_MAX, -1)
        winner = self._over(pick, space.apply(fn.SELECT, wins, step, none), kept)
        is_won = self._over(_MAX, wins, kept)
        if last_nan:  # The comparison takes a NaN, and every term while the extremum is one.
            has_nan = space.apply(fn.LE, 0, last_nan)
            stays_nan = not tracker.skips_nan_terms and not tracker.restarts
            latest = space.apply(fn.MAX, last_nan, space.apply(fn.SELECT, is_won, winner, -1))
            winner = space.apply(fn.SELECT, has_nan, count - 1 if stays_nan else latest, winner)
            is_won = space.apply(fn.OR, is_won, has_nan)
        taken = self._value(choice.taken, output.init)
        if self.scope[choice.taken] == step:
            taken = winner
        else:
            elsewhere = space.apply(fn.NOT, space.apply(fn.EQ, step, winner))
            taken = self._over(_MAX, self._or_identity(elsewhere, taken, _MAX), kept)
        return space.apply(fn.SELECT, is_won, taken, start)

    def _scattered(self, output: Output) -> Node:
        """An output whose map is no projection, such as a histogram's or a transposed window's."""
        result = output.init
        for term in self._terms(output):
            if term.fold != Fold(term.fold.combiner) or result.dtype == BOOL:
                raise UnsupportedError(_UNKNOWN)
            x = self.space.apply(fn.MUL, *term.factors) if term.factors[1:] else term.factors[0]
            x = self.space.apply(fn.NEG, x) if term.negated else x
            result = self.space.scatter(x, output.index, result, term.fold.combiner)
        return result
