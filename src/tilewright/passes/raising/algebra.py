"""The two canonical forms of float arithmetic: a monomial, and a sum of monomials.

Reading is exact over the reals. It never cancels one tensor against another, as that would lose
a NaN, and it stops at anything that it cannot read, which becomes a factor.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from functools import reduce
from itertools import combinations
from typing import TypeAlias

from tilewright.ir import functions as fn
from tilewright.ir import ops, sizes
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F16, DType, limits
from tilewright.ir.folding import scalar_of, sizes_of
from tilewright.ir.graph import Node
from tilewright.ir.origins import is_from_halves
from tilewright.ir.sizes import Expr, Size
from tilewright.passes.raising.frames import CoordinateFrame, Element
from tilewright.records import record
from tilewright.rewrite.patterns import applies

DEPTH = 12
"""How many ops deep an expression is read."""

MOST_TERMS = 8

COEFFICIENTS = (1e-60, 1e60)
"""A constant outside these magnitudes is a factor, so that coefficients never overflow."""


@record
class Bracket:
    """A sum that is a factor, and that no node computes."""

    terms: Sum


Factor: TypeAlias = Element | Expr | Bracket


@record(eq=False)
class Monomial:
    """`coefficient` times each factor to its power. A factor that is an `Expr` is a size."""

    coefficient: float = 1.0
    powers: Mapping[Factor, float] = field(default_factory=dict)

    @staticmethod
    def of(factor: Factor) -> Monomial:
        return Monomial(1.0, {factor: 1})

    @staticmethod
    def of_size(size: Size) -> Monomial:
        if isinstance(size, Expr) and len(sizes.terms(size)) > 1:
            return Monomial.of(size)
        ((atoms, coefficient),) = sizes.terms(size).items() or [((), 0)]
        return Monomial(coefficient, {atom: atoms.count(atom) for atom in atoms})

    def __mul__(self, other: Monomial | float) -> Monomial:
        if not isinstance(other, Monomial):
            return Monomial(self.coefficient * other, self.powers)
        powers = dict(self.powers)
        for factor, power in other.powers.items():
            powers[factor] = powers.get(factor, 0) + power
        kept = {factor: power for factor, power in powers.items() if power}
        return Monomial(self.coefficient * other.coefficient, kept)

    def __pow__(self, exponent: float) -> Monomial:
        powers = {factor: power * exponent for factor, power in self.powers.items()}
        return Monomial(self.coefficient**exponent, powers)

    def __truediv__(self, other: Monomial) -> Monomial:
        return self * other**-1

    @property
    def tensors(self) -> dict[Factor, float]:
        return {factor: p for factor, p in self.powers.items() if not isinstance(factor, Expr)}

    @property
    def scalar(self) -> Monomial:
        """The coefficient and the sizes."""
        return self / Monomial(1.0, self.tensors)

    @property
    def lone(self) -> Element | None:
        """The element, if this is a scalar times one element."""
        match list(self.tensors.items()):
            case [(Element() as element, 1)]:
                return element
        return None

    def without(self, *factors: Factor) -> Monomial:
        return Monomial(
            self.coefficient, {f: p for f, p in self.powers.items() if f not in factors}
        )


Sum: TypeAlias = tuple[Monomial, ...]

ONE = Monomial()


def rounding(dtype: DType) -> float:
    """How far, relatively, a constant or two of this type may lie from what was meant."""
    return float(limits(dtype).eps)


class Algebra:
    """Reads the elements of a frame. It does not look inside those that are `held`."""

    def __init__(self, frame: CoordinateFrame, *held: Element) -> None:
        self.frame = frame
        self.tolerance = rounding(F16 if is_from_halves(frame.root) else frame.root.dtype)
        self._monomials = {element: Monomial.of(element) for element in held}
        self._sums: dict[Element, Sum] = {element: (Monomial.of(element),) for element in held}

    def same(self, a: Monomial, b: Monomial) -> bool:
        close = math.isclose(a.coefficient, b.coefficient, rel_tol=self.tolerance)
        return close and a.powers == b.powers

    def same_terms(self, a: Sequence[Monomial], b: Sequence[Monomial]) -> bool:
        def count(term: Monomial, among: Sequence[Monomial]) -> int:
            return sum(self.same(term, other) for other in among)

        return len(a) == len(b) and all(count(term, a) == count(term, b) for term in a)

    def monomial(self, element: Element, depth: int = DEPTH) -> Monomial:
        if element not in self._monomials:
            found = self._read_monomial(element, depth - 1) if depth else None
            if found is None or not COEFFICIENTS[0] < abs(found.coefficient) < COEFFICIENTS[1]:
                found = Monomial.of(element)
            self._monomials[element] = found
        return self._monomials[element]

    def _read_monomial(self, element: Element, depth: int) -> Monomial | None:
        node = element.node
        if (value := scalar_of(node)) is not None:
            return Monomial(value)
        if isinstance(node.op, ops.Cast) and node.type.count == 1:
            size = sizes_of(node.operands[0])
            return None if size is None else Monomial.of_size(size.item())
        if not isinstance(node.op, ops.Elementwise):
            return None
        first, *others = self.frame.operands(element)
        match node.op.function:
            case fn.NEG:
                return self.monomial(first, depth) * -1
            case fn.MUL | fn.DIV:
                left, right = self.monomial(first, depth), self.monomial(others[0], depth)
                right **= 1 if node.op.function is fn.MUL else -1
                cancels = any(p * right.powers.get(f, 0) < 0 for f, p in left.tensors.items())
                return None if cancels else left * right
            case fn.SQRT:
                return self._power(first, 0.5, depth)
            case fn.POW if (exponent := scalar_of(others[0].node)) in (-2, -0.5, 0.5):
                return self._power(first, exponent, depth)
        return None

    def _power(self, base: Element, exponent: float, depth: int) -> Monomial:
        """A root is shared out only if that keeps the sign: `sqrt(x*x)` is not `x`."""
        inner = self.monomial(base, depth)
        keeps_sign = inner.coefficient > 0 and list(inner.tensors.values()) in ([], [1], [-1])
        return (inner if keeps_sign or exponent % 1 == 0 else Monomial.of(base)) ** exponent

    def terms(self, factor: Factor, depth: int = DEPTH) -> Sum:
        """The terms of a sum, with scalars multiplied out."""
        if not isinstance(factor, Element):
            return factor.terms if isinstance(factor, Bracket) else (Monomial.of(factor),)
        if factor not in self._sums:
            found = self._read_sum(factor, depth - 1) if depth else None
            readable = found is not None and len(found) <= MOST_TERMS
            self._sums[factor] = (found or ()) if readable else (self.monomial(factor),)
        return self._sums[factor]

    def _read_sum(self, element: Element, depth: int) -> Sum | None:
        node = element.node
        if scalar_of(node) == 0:
            return ()
        if applies(node, fn.ADD) or applies(node, fn.SUB):
            left, right = (self.terms(x, depth) for x in self.frame.operands(element))
            return (*left, *(term * (1 if applies(node, fn.ADD) else -1) for term in right))
        monomial = self.monomial(element)
        if monomial.lone is None or monomial.lone == element:
            return None
        return tuple(term * monomial.scalar for term in self.terms(monomial.lone, depth))

    def factorings(self) -> Iterator[tuple[Monomial, Sum]]:
        """The root as a monomial plus other terms. `a*b + a*c + d` gives `a*(b + c)` and `d`."""
        yield self.monomial(self.frame.top), ()
        terms = self.terms(self.frame.top)
        for a, b in combinations(terms, 2):
            shared = {f: p for f, p in a.powers.items() if b.powers.get(f) == p}
            if shared:
                common = Monomial(a.coefficient, shared)
                others = tuple(term for term in terms if term is not a and term is not b)
                yield common * Monomial.of(Bracket((a / common, b / common))), others

    def build(self, b: Builder, monomial: Monomial, start: Node | None = None) -> Node:
        """`start * monomial`, in the root's shape and dtype."""
        root = self.frame.root
        result = b.full(root.shape, 1, root.dtype) if start is None else b.cast(start, root.dtype)
        for factor, power in monomial.powers.items():
            if isinstance(factor, Bracket):
                value = reduce(b.add, (self.build(b, term) for term in factor.terms))
            elif isinstance(factor, Expr):
                value = b.full(root.shape, factor, root.dtype)
            else:
                value = self.frame.tensor(b, factor, root.dtype)
            if abs(power) == 0.5:
                value = b.apply(fn.SQRT, value)
            elif abs(power) != 1:
                value = b.apply(fn.POW, value, abs(power))
            result = b.apply(fn.MUL if power > 0 else fn.DIV, result, value)
        return result if monomial.coefficient == 1 else b.mul(result, monomial.coefficient)

    def assemble(self, b: Builder, raised: Node, rest: Monomial, others: Sum = ()) -> Node:
        """`raised * rest + others`: what stands in for the root."""
        result = self.build(b, rest, raised)
        for term in others:
            result = b.add(result, self.build(b, term))
        return result
