"""Symbolic integers, for the sizes of tensors and for the indices into them.

A `Size` is an int or an `Expr`: a polynomial over atoms (symbols, quotients, remainders and
extrema). Expressions are simplified as they are built and then interned, so `==` is identity and
means "provably equal". Symbolic divisors are taken to be positive.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, Self, TypeAlias, cast
from weakref import WeakValueDictionary

Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "Mapping[Monomial, int]"
Bounds: TypeAlias = tuple[float, float]

MAX_SIZE = 2**31 - 1
"""The longest axis that an input may have."""

_MOST_SEARCHED_TERMS = 12
"""A proof tries every atom at each step, which takes too long on a longer polynomial."""

_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


class Expr:
    """An integer that is not known until the run."""

    parts: tuple[Any, ...]
    terms: Terms
    symbols: frozenset[Symbol]
    bounds: Bounds
    """The lowest and highest value, inclusive."""

    @classmethod
    def _intern(cls, *parts: Any) -> Self:
        key = (cls, *parts)
        found = _interned.get(key)
        if found is None:
            fresh = object.__new__(cls)
            fresh.parts = parts
            fresh._analyse()
            found = _interned.setdefault(key, fresh)
        return cast(Self, found)

    def _analyse(self) -> None:
        raise NotImplementedError

    @cached_property
    def order(self) -> str:
        """A sort key that is the same in every process, so that output is reproducible."""
        return repr(self)

    def __add__(self, other: Size) -> Size:
        if other == 0:
            return self
        total = dict(self.terms)
        for monomial, factor in terms(other).items():
            total[monomial] = total.get(monomial, 0) + factor
        return from_terms(total)

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        total: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in terms(other).items():
                monomial = tuple(sorted(left + right, key=_order)) if right else left
                total[monomial] = total.get(monomial, 0) + a * b
        return from_terms(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return _divide(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return _divide(other, self)[1]


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]


def _order(expr: Expr) -> str:
    return expr.order


class Sum(Expr):
    """A polynomial that is neither a constant nor a lone atom."""

    def _analyse(self) -> None:
        ordered = sorted(self.parts[0], key=lambda term: (not term[0], [a.order for a in term[0]]))
        self.terms = dict(ordered)
        self.symbols = frozenset().union(*(a.symbols for m in self.terms for a in m))
        low: float = 0
        high: float = 0
        for monomial, factor in ordered:
            ends = [factor]
            for atom in monomial:
                ends = [a * b if a and b else 0 for a in ends for b in atom.bounds]
            low, high = low + min(ends), high + max(ends)
        self.bounds = (low, high)

    def __repr__(self) -> str:
        text = ""
        for monomial, factor in self.terms.items():
            factors = [
                f"({a})" if isinstance(a, Quotient | Remainder) else str(a) for a in monomial
            ]
            if abs(factor) != 1 or not monomial:
                factors.insert(0, str(abs(factor)))
            text += ("-" if factor < 0 else "+") + "*".join(factors)
        return text.removeprefix("+")


class Atom(Expr):
    """A factor that the polynomial algebra does not look into."""

    def _analyse(self) -> None:
        self.terms = {(self,): 1}
        self.symbols = symbols_in(self.parts)
        self.bounds = self._bounds(*map(bounds, self.parts))

    def _bounds(self, *parts: Bounds) -> Bounds:
        raise NotImplementedError

    def rebuild(self, *parts: Size) -> Size:
        """The same operation on other operands."""
        raise NotImplementedError


class Symbol(Atom):
    """A named size, or an index that stays below `limit`.

    Input sizes have stage 0. Sizes bound during the run count up in the order of their binding,
    and may be `signed`.
    """

    name: str
    limit: Size | None
    stage: int
    signed: bool

    def __new__(
        cls, name: str, limit: Size | None = None, stage: int = 0, signed: bool = False
    ) -> Self:
        return cls._intern(name, limit, stage, signed)

    def _analyse(self) -> None:
        self.name, self.limit, self.stage, self.signed = self.parts
        self.terms = {(self,): 1}
        self.symbols = frozenset([self])
        if self.limit is not None:
            self.bounds = (0, max(bounds(self.limit)[1] - 1, 0))
        else:
            self.bounds = (-math.inf if self.signed else 0, math.inf if self.stage else MAX_SIZE)

    @cached_property
    def order(self) -> str:
        return repr(self.parts)

    def __repr__(self) -> str:
        return self.name if self.name.replace("?", "_").isidentifier() else repr(self.name)


def _grouped(size: Size) -> str:
    return str(size) if isinstance(size, int | Symbol) else f"({size})"


class Quotient(Atom):
    """Division that rounds down."""

    def _bounds(self, *parts: Bounds) -> Bounds:
        dividend, divisor = parts
        least = int(max(divisor[0], 1))
        low, high = (end if math.isinf(end) else end // least for end in dividend)
        return (low, high) if divisor[0] == divisor[1] else (min(low, 0), max(high, 0))

    def rebuild(self, *parts: Size) -> Size:
        return _divide(*parts)[0]

    def __repr__(self) -> str:
        return "//".join(map(_grouped, self.parts))


class Remainder(Atom):
    """What `Quotient` leaves."""

    def _bounds(self, *parts: Bounds) -> Bounds:
        return 0, max(parts[1][1] - 1, 0)

    def rebuild(self, *parts: Size) -> Size:
        return _divide(*parts)[1]

    def __repr__(self) -> str:
        return "%".join(map(_grouped, self.parts))


class Minimum(Atom):
    def _bounds(self, *parts: Bounds) -> Bounds:
        return min(low for low, _ in parts), min(high for _, high in parts)

    def rebuild(self, *parts: Size) -> Size:
        return minimum(*parts)

    def __repr__(self) -> str:
        return f"min{self.parts}"


class Maximum(Atom):
    def _bounds(self, *parts: Bounds) -> Bounds:
        return max(low for low, _ in parts), max(high for _, high in parts)

    def rebuild(self, *parts: Size) -> Size:
        return maximum(*parts)

    def __repr__(self) -> str:
        return f"max{self.parts}"


class Joint(Atom):
    """The size that several broadcast to: the first that is not 1."""

    def _bounds(self, *parts: Bounds) -> Bounds:
        return min(low for low, _ in parts), max(high for _, high in parts)

    def rebuild(self, *parts: Size) -> Size:
        return joint(*parts)

    def __repr__(self) -> str:
        return f"joint{self.parts}"


def terms(size: Size) -> Terms:
    if isinstance(size, Expr):
        return size.terms
    return {(): size} if size else {}


def from_terms(polynomial: Terms) -> Size:
    kept = [term for term in polynomial.items() if term[1]]
    if not kept:
        return 0
    if len(kept) == 1:
        monomial, factor = kept[0]
        if not monomial:
            return factor
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return Sum._intern(frozenset(kept))


def bounds(size: Size) -> Bounds:
    return size.bounds if isinstance(size, Expr) else (size, size)


def symbols_in(sizes: Iterable[Size]) -> frozenset[Symbol]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, Expr)))


def stage(size: Size) -> int:
    """When in the run the value becomes known: 0 for the start."""
    return max((symbol.stage for symbol in symbols_in([size])), default=0)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def round_up(size: Size, multiple: int) -> Size:
    return ceil_div(size, multiple) * multiple


def is_static(sizes: Iterable[Size]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def ints(sizes: Iterable[Size]) -> tuple[int, ...]:
    """Sizes that the caller knows to be static."""
    return cast(tuple[int, ...], tuple(sizes))


def known_le(a: Size, b: Size) -> bool:
    """Whether `a <= b` can be proved. False means unknown."""
    return _never_negative(b - a, 4)


@lru_cache(maxsize=1 << 14)
def _never_negative(size: Size, effort: int) -> bool:
    """Tries the numeric bounds, then one atom at a time at its least helpful symbolic bound."""
    low, high = bounds(size)
    if low >= 0 or high < 0 or effort == 0 or len(terms(size)) > _MOST_SEARCHED_TERMS:
        return low >= 0
    for monomial, factor in terms(size).items():
        for position, atom in enumerate(monomial):
            others = monomial[:position] + monomial[position + 1 :]
            if any(other.bounds[0] < 0 for other in others):
                continue
            for worst in _upper_bounds(atom) if factor < 0 else _lower_bounds(atom):
                if _never_negative(
                    size + from_terms({others: factor}) * (worst - atom), effort - 1
                ):
                    return True
    return False


def _upper_bounds(atom: Atom) -> Iterable[Size]:
    match atom:
        case Symbol(limit=Expr() as limit):
            return [limit - 1]
        case Remainder():
            return [atom.parts[1] - 1]
        case Minimum():
            return atom.parts
        case Quotient() if bounds(atom.parts[0])[0] >= 0:
            return [atom.parts[0]]
    return []


def _lower_bounds(atom: Atom) -> Iterable[Size]:
    return atom.parts if isinstance(atom, Maximum) else []


def _gathered(kind: type[Atom], sizes: Iterable[Size]) -> list[Size]:
    flat = {part for size in sizes for part in (size.parts if isinstance(size, kind) else [size])}
    return sorted(flat, key=lambda size: size.order if isinstance(size, Expr) else "")


def _extremum(kind: type[Atom], sizes: Iterable[Size], beats: Callable[[Size, Size], bool]) -> Size:
    kept: list[Size] = []
    for size in _gathered(kind, sizes):
        if not any(beats(other, size) for other in kept):
            kept = [*(other for other in kept if not beats(size, other)), size]
    return kept[0] if len(kept) == 1 else kind._intern(*kept)


def minimum(*sizes: Size) -> Size:
    return _extremum(Minimum, sizes, known_le)


def maximum(*sizes: Size) -> Size:
    return _extremum(Maximum, sizes, lambda a, b: known_le(b, a))


def joint(*sizes: Size) -> Size:
    """The size that `sizes` broadcast to, given that they do."""
    candidates = [size for size in _gathered(Joint, sizes) if size != 1]
    for size in candidates:
        low, high = bounds(size)
        if low > 1 or high < 1:
            return size
    if len(candidates) > 1:
        return Joint._intern(*candidates)
    return candidates[0] if candidates else 1


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _split_multiple(size: Size, divisor: Size) -> tuple[Size, Size]:
    """`(q, r)` with `size == q * divisor + r`, where `q` takes the terms that divide exactly."""
    lead, lead_factor = next(iter(terms(divisor).items()))
    quotient: Size = 0
    for monomial, factor in terms(size).items():
        rest = _without(monomial, lead)
        if rest is not None and factor % lead_factor == 0:
            part = from_terms({rest: factor // lead_factor})
            smaller = size - part * divisor
            if len(terms(smaller)) < len(terms(size)):
                quotient, size = quotient + part, smaller
    return quotient, size


def _shared_factors(size: Size, divisor: Size) -> Iterable[Size]:
    if len(terms(divisor)) == 1:
        ((atoms, factor),) = terms(divisor).items()
        for monomial, other in terms(size).items():
            shared = tuple(dict.fromkeys(atom for atom in atoms if atom in monomial))
            common = from_terms({shared: math.gcd(factor, other)})
            if monomial and common != 1:
                yield common


def _is_below(size: Size, limit: Size) -> bool:
    return size == 0 or (known_le(0, size) and known_le(size + 1, limit))


@lru_cache(maxsize=1 << 14)
def _divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Quotient and remainder. Dividing by 0 acts as dividing by 1, as in generated code."""
    if divisor in (0, 1):
        return size, 0
    if isinstance(divisor, int):
        if isinstance(size, int):
            return divmod(size, divisor)
        if divisor < 0:
            quotient, rest = _divide(-size, -divisor)
            return quotient, -rest
    whole, rest = _split_multiple(size, divisor)
    if isinstance(divisor, int):
        carry = terms(rest).get((), 0) // divisor
        whole, rest = whole + carry, rest - carry * divisor
    if _is_below(rest, divisor):
        return whole, rest
    # (16*i + lane) // 64 is i // 4, which keeps vector reads contiguous.
    for common in _shared_factors(rest, divisor):
        coarse, fine = _split_multiple(rest, common)
        if _is_below(fine, common):
            quotient, remainder = _divide(coarse, _split_multiple(divisor, common)[0])
            return whole + quotient, remainder * common + fine
    if isinstance(rest, Quotient):
        quotient = rest.parts[0] // (rest.parts[1] * divisor)
    else:
        quotient = Quotient._intern(rest, divisor)
    return whole + quotient, Remainder._intern(rest, divisor)


def map_atoms(size: Size, change: Callable[[Atom], Size]) -> Size:
    total: Size = 0
    for monomial, factor in terms(size).items():
        total = total + product(map(change, monomial)) * factor
    return total


def substitute(size: Size, values: Mapping[Any, Size]) -> Size:
    """`size` with the atoms in `values` replaced, and simplified again."""

    def change(atom: Atom) -> Size:
        if atom in values:
            return values[atom]
        if isinstance(atom, Symbol):
            return atom
        return atom.rebuild(*(substitute(part, values) for part in atom.parts))

    return map_atoms(size, change) if isinstance(size, Expr) else size


def estimate(size: Size) -> int:
    """A typical value, for choices that affect only speed."""
    return cast(int, substitute(size, dict.fromkeys(symbols_in([size]), 64)))
