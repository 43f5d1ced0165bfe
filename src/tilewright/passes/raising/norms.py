"""A norm is `c * (mean(c²) + epsilon)^-½`, times any other factors.

For an RMS norm `c` is the input. For a layer norm it is the input less its mean.
"""

from collections.abc import Iterator
from functools import reduce

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import LayerNorm, RmsNorm
from tilewright.ir.dtypes import DType
from tilewright.ir.folding import scalar_of
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node
from tilewright.passes.raising.algebra import ONE, Algebra, Factor, Monomial, Sum
from tilewright.passes.raising.frames import CoordinateFrame, Element, Reduction
from tilewright.passes.raising.search import NearMissError, raises, sum_of, widest
from tilewright.records import record
from tilewright.rewrite.patterns import applies, apply


@record
class _Moments:
    """Recognises the statistics of `x` over the axes of `group`."""

    algebra: Algebra
    x: Element
    group: Reduction

    def averaged(self, term: Monomial) -> Monomial | None:
        """What `term` is the mean of."""
        total = term.lone and self.algebra.frame.reduction(term.lone, Combiner.SUM)
        if total is None or total.axes != self.group.axes:
            return None
        return self.algebra.monomial(total.operand) * term.scalar * Monomial.of_size(total.length)

    def centring(self, factor: Factor) -> Monomial | None:
        """The scalar `k` for which `factor` is `k * (x - mean(x))`."""
        terms = sorted(self.algebra.terms(factor), key=lambda term: term.lone != self.x)
        if len(terms) != 2 or terms[0].lone != self.x:
            return None
        averaged = self.averaged(terms[1] * -1)
        return terms[0].scalar if averaged and self.algebra.same(averaged, terms[0]) else None

    def mean_square(self, terms: Sum) -> Monomial | None:
        """The scalar `k` for which `terms` add up to `k * mean(x²)`."""
        square = self.averaged(terms[0]) if len(terms) == 1 else None
        return square.scalar if square and square.tensors == {self.x: 2} else None

    def variance(self, terms: Sum) -> Monomial | None:
        """The scalar `k` for which `terms` add up to `k` times the variance."""
        if len(terms) == 2:
            subtracted, added = sorted(terms, key=lambda term: term.coefficient)
            k = self.mean_square((added,))
            if k is None or (subtracted / k).coefficient > 0:
                return None
            mean = self.averaged((subtracted / k * -1) ** 0.5)
            return k if mean and self.algebra.same(mean, Monomial.of(self.x)) else None
        square = self.averaged(terms[0]) if len(terms) == 1 else None
        if square is None or sorted(square.tensors.values()) not in ([2], [1, 1]):
            return None
        k = square.scalar
        for factor, power in square.tensors.items():
            if (centring := self.centring(factor)) is None:
                return None
            k *= centring**power
        return k

    def numerators(self, monomial: Monomial, centred: bool) -> Iterator[tuple[Factor, Monomial]]:
        """The factors that are a scalar times the value to normalise, each with that scalar."""
        for factor, power in monomial.tensors.items():
            k = self.centring(factor) if centred else ONE if factor == self.x else None
            if k is not None and power == 1:
                yield factor, k


def _is_reduction(factor: Factor) -> bool:
    return isinstance(factor, Element) and isinstance(factor.node.op, ops.Reduce)


def _is_scalar(factor: Factor) -> bool:
    return isinstance(factor, Element) and factor.node.type.count == 1


def _scalar_product(b: Builder, term: Monomial, dtype: DType) -> Node:
    result = b.constant(term.coefficient, dtype)
    for factor, power in term.tensors.items():
        assert isinstance(factor, Element)
        value = b.cast(b.reshape(factor.node, ()), dtype)
        result = b.mul(result, value if power == 1 else b.apply(fn.POW, value, power))
    return result


def _terms(algebra: Algebra, factor: Factor) -> Iterator[Monomial]:
    """The terms of `factor`, with `v` for `max(v, 0)`, as a variance is never negative."""
    for term in algebra.terms(factor):
        clamped: Sum = ()
        if term.lone and applies(term.lone.node, fn.MAX) and term.coefficient > 0:
            others = [x for x in algebra.frame.operands(term.lone) if scalar_of(x.node) != 0]
            clamped = algebra.terms(others[0]) if len(others) == 1 else ()
        if all(part.tensors for part in clamped) and any(part.coefficient > 0 for part in clamped):
            yield from (part * term.scalar for part in clamped)
        else:
            yield term


def _root_of(
    algebra: Algebra, monomial: Monomial, total: Element
) -> tuple[Factor, Monomial] | None:
    """The factor by which `monomial` is divided by the root of `total`, and the term with it."""
    for factor, power in monomial.tensors.items():
        for term in _terms(algebra, factor) if power < 0 else ():
            if term.powers.get(total, 0) * power == -0.5:
                return factor, term
    return None


def _raise_norm(b: Builder, moments: _Moments, total: Element, centred: bool) -> Node | None:
    algebra, name = moments.algebra, "a layer norm" if centred else "an RMS norm"
    for monomial, others in algebra.factorings():
        found = _root_of(algebra, monomial, total)
        numerator = next(moments.numerators(monomial, centred), None)
        if found is None or numerator is None:
            continue
        divisor = found[0]
        if monomial.powers[divisor] != -0.5:
            raise NearMissError(f"not {name}: epsilon is added outside the root")
        terms = list(_terms(algebra, divisor))
        statistic = tuple(term for term in terms if any(map(_is_reduction, term.tensors)))
        if not all(_is_scalar(x) for term in terms if term not in statistic for x in term.tensors):
            raise NearMissError(f"not {name}: epsilon is not a scalar")
        k = moments.variance(statistic) if centred else moments.mean_square(statistic)
        if k is None or k.coefficient < 0:
            continue
        rest = monomial.without(divisor, numerator[0]) * numerator[1]
        if algebra.same(k, ONE):
            k = ONE
        elif algebra.same(rest.scalar / k**0.5, ONE):
            rest = Monomial(1.0, rest.tensors)
        else:
            raise NearMissError(f"not {name}: the sum of squares is not divided by its length")
        epsilons = [term / k for term in terms if term not in statistic]
        if any(epsilon.scalar.powers for epsilon in epsilons):
            raise NearMissError(f"not {name}: epsilon depends on a size")
        epsilon = float(sum(term.coefficient for term in epsilons if not term.tensors))
        x = algebra.frame.tensor(
            b, moments.x, widest(algebra.frame.root, total.node, moments.x.node)
        )
        norm = (LayerNorm if centred else RmsNorm)(moments.group.axes, epsilon)
        given = [_scalar_product(b, term, x.dtype) for term in epsilons if term.tensors]
        added = [reduce(b.add, given)] if given else []
        return algebra.assemble(b, b.emit(norm, x, *added), rest, others)
    return None


@raises(sum_of(apply(fn.MUL) | apply(fn.DIV)))
def norm(b: Builder, root: Node, anchor: Node, op: ops.Reduce) -> Node | None:
    """`x / sqrt(mean(x*x) + epsilon)` → `rms_norm(x)`, and likewise `layer_norm(x)`"""
    if root.type.count == anchor.type.count:
        return None
    frame = CoordinateFrame(root)
    algebra, total = Algebra(frame), frame.find(anchor)
    group = total and frame.reduction(total, Combiner.SUM)
    if total is None or group is None:
        return None
    scalars = [
        part.scalar
        for monomial, _ in algebra.factorings()
        if (found := _root_of(algebra, monomial, total))
        for part in (monomial, found[1], algebra.monomial(group.operand))
    ]
    if all(algebra.same(scalar, ONE) for scalar in scalars):
        return None  # There is no root, or it is a Euclidean length, which is not meant as a norm.
    parts = set(frame.parts(frame.top))
    inputs = [x for x in frame.parts(group.operand) if x in parts]
    has_mean = sum(map(_is_reduction, parts)) > 1
    misses = []
    for centred in (True, False) if has_mean else (False,):
        for x in inputs:
            try:
                if new := _raise_norm(b, _Moments(Algebra(frame, x), x, group), total, centred):
                    return new
            except NearMissError as miss:
                misses.append(miss)
    problem = "not a norm: the root is not of the variance or mean square of what it divides"
    raise misses[0] if misses else NearMissError(problem)
