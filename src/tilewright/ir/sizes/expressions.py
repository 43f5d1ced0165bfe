"""The kinds of expression, what is known of each, and the arithmetic of polynomials."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from hashlib import blake2b
from typing import Any, ClassVar, Self, TypeAlias, cast
from weakref import WeakValueDictionary

Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "Mapping[Monomial, int]"
Bounds: TypeAlias = tuple[float, float]
Samples: TypeAlias = tuple[int | None, ...]

MAX_SIZE = 2**31 - 1
"""The longest axis that an input may have."""

MOST_WEIGHT = 32
"""An atom that would take more symbols, numbers and operations than this to write gets a name."""

MOST_FACTORS = 12
"""A polynomial that holds more atoms than this is worth abbreviating."""

_MOST_EXPANDED_TERMS = 256
"""Polynomials whose product would be longer are abbreviated first."""

_TYPICAL = 64
_SAMPLE_COUNT = 4
_HUGE = 1 << 128
"""Bounds, estimates and samples are not followed past this, as their digits too can double."""

_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


class Expr:
    """An integer that is not known until the run."""

    parts: tuple[Any, ...]
    terms: Terms
    symbols: frozenset[Symbol]
    bounds: Bounds
    """The lowest and highest value, inclusive."""
    weight: int
    """How long it is when written. A name counts as one."""
    typical: int
    samples: Samples
    """Its values at a few fixed choices of the symbols, or None where it has no meaning."""
    divide: ClassVar[staticmethod[[Size, Size], tuple[Size, Size]]]
    """Given by `division`, as a quotient is simplified by proofs about expressions."""

    @classmethod
    def intern(cls, *parts: Any) -> Self:
        """The expression with exactly these parts, which the caller has simplified."""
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
        return self if other == 0 else _add(self, other, 1)

    def __sub__(self, other: Size) -> Size:
        return self if other == 0 else _add(self, other, -1)

    def __mul__(self, other: Size) -> Size:
        return self if other == 1 else _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __rsub__(self, other: Size) -> Size:
        return _add(other, self, -1)

    def __floordiv__(self, other: Size) -> Size:
        return self.divide(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return self.divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return self.divide(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return self.divide(other, self)[1]


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]


@lru_cache(maxsize=1 << 14, typed=True)
def _add(a: Size, b: Size, sign: int) -> Size:
    total = dict(terms(a))
    for monomial, factor in terms(b).items():
        total[monomial] = total.get(monomial, 0) + sign * factor
    return from_terms(total)


@lru_cache(maxsize=1 << 14, typed=True)
def _multiply(a: Size, b: Size) -> Size:
    lengths = len(terms(a)), len(terms(b))
    if min(lengths) > 1 and math.prod(lengths) > _MOST_EXPANDED_TERMS:
        a, b = (x if _holds_index(x) else Abbreviation.intern(x) for x in (a, b))
    total: dict[Monomial, int] = {}
    for left, m in terms(a).items():
        for right, n in terms(b).items():
            monomial = tuple(sorted(left + right, key=_order)) if left and right else left or right
            total[monomial] = total.get(monomial, 0) + m * n
    return from_terms(total)


def _order(expr: Expr) -> str:
    return expr.order


def _holds_index(size: Size) -> bool:
    return any(symbol.limit is not None for symbol in symbols_in([size]))


def _widened(low: float, high: float) -> Bounds:
    return (
        -math.inf if low < -_HUGE else min(low, _HUGE),
        math.inf if high > _HUGE else max(high, -_HUGE),
    )


class Sum(Expr):
    """A polynomial that is neither a constant nor a lone atom.

    Most are steps on the way to another, so nothing is worked out until it is asked for.
    """

    def _analyse(self) -> None:
        ordered = sorted(self.parts[0], key=lambda term: (not term[0], [a.order for a in term[0]]))
        self.terms = dict(ordered)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:  # type: ignore[override]
        return symbols_in([atom for atoms in self.terms for atom in atoms])

    @cached_property
    def bounds(self) -> Bounds:  # type: ignore[override]
        total: Bounds = (0, 0)
        for monomial, factor in self.terms.items():
            term = _widened(factor, factor)
            for atom in monomial:
                ends = [a * b if a and b else 0 for a in term for b in atom.bounds]
                term = _widened(min(ends), max(ends))
            total = (total[0] + term[0], total[1] + term[1])
        return total

    @cached_property
    def weight(self) -> int:  # type: ignore[override]
        return sum(1 + sum(atom.weight for atom in atoms) for atoms in self.terms)

    @cached_property
    def typical(self) -> int:  # type: ignore[override]
        return sum(n * math.prod([x.typical for x in atoms]) for atoms, n in self.terms.items())

    @cached_property
    def samples(self) -> Samples:  # type: ignore[override]
        return tuple(map(self._sample, range(_SAMPLE_COUNT)))

    def _sample(self, choice: int) -> int | None:
        total = 0
        for monomial, term in self.terms.items():
            for atom in monomial:
                if (value := atom.samples[choice]) is None:
                    return None
                term *= value
            total += term
        return total

    def __repr__(self) -> str:
        return self.order

    @cached_property
    def order(self) -> str:
        text = ""
        for monomial, factor in self.terms.items():
            factors = [_grouped(a) if isinstance(a, _Division) else str(a) for a in monomial]
            if abs(factor) != 1 or not monomial:
                factors.insert(0, str(abs(factor)))
            text += ("-" if factor < 0 else "+") + "*".join(factors)
        return text.removeprefix("+")


class Atom(Expr):
    """A factor that the polynomial algebra does not look into.

    All that is known of it follows at once from its operands, so nothing later recurses into them.
    """

    label: str | None = None
    """The name of one that is too large to write out. It is a digest of the formula."""

    @property
    def operands(self) -> Shape:
        return self.parts

    def _analyse(self) -> None:
        self.terms = {(self,): 1}
        self.symbols = symbols_in(self.parts)
        self.bounds = _widened(*self._bounds(*map(bounds, self.parts)))
        self.typical = max(-_HUGE, min(self._value(*map(estimate, self.parts)) or 0, _HUGE))
        self.samples = tuple(map(self._sample, *map(_samples, self.parts)))
        self.weight = 1 + sum(1 if isinstance(x, int) else x.weight for x in self.parts)
        if self.weight > MOST_WEIGHT or isinstance(self, Abbreviation):
            digest = blake2b(self.formula().encode(errors="backslashreplace"), digest_size=6)
            self.label, self.weight = f"?s{digest.hexdigest()}", 1

    def _sample(self, *operands: Any) -> int | None:
        value = None if None in operands else self._value(*operands)
        return value if value is not None and abs(value) <= _HUGE else None

    def _bounds(self, *operands: Bounds) -> Bounds:
        raise NotImplementedError

    def _value(self, *operands: int) -> int | None:
        raise NotImplementedError

    def formula(self) -> str:
        """Its text, even if it has a name."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        return self.label or self.formula()


class Symbol(Atom):
    """A named size, or an index that stays below `limit`.

    Input sizes have stage 0. Sizes bound during the run count up in the order of their binding,
    and may be `signed`.
    """

    name: str
    limit: Size | None
    stage: int
    signed: bool
    weight = 1
    typical = _TYPICAL

    def __new__(
        cls, name: str, limit: Size | None = None, stage: int = 0, signed: bool = False
    ) -> Self:
        return cls.intern(name, limit, stage, signed)

    @property
    def operands(self) -> Shape:
        return ()

    def _analyse(self) -> None:
        self.name, self.limit, self.stage, self.signed = self.parts
        self.terms = {(self,): 1}
        self.symbols = frozenset([self])
        noise = zlib.crc32(repr(self.name).encode())
        if self.limit is not None:
            self.bounds = (0, max(bounds(self.limit)[1] - 1, 0))
            picks = zip((0, -1, noise, 0), _samples(self.limit), strict=True)
            self.samples = tuple(pick % n if n and n > 0 else None for pick, n in picks)
        else:
            self.bounds = (-math.inf if self.signed else 0, math.inf if self.stage else MAX_SIZE)
            large = noise % 9973
            self.samples = (-large if self.signed else 0, 1 + noise % 3, large, 9973 - large)

    @cached_property
    def order(self) -> str:
        return repr(self.parts)

    def formula(self) -> str:
        return self.name if self.name.replace("?", "_").isidentifier() else repr(self.name)


def _grouped(size: Size) -> str:
    is_word = isinstance(size, int | Symbol) or (isinstance(size, Atom) and size.label)
    return str(size) if is_word else f"({size})"


class _Division(Atom):
    pass


class Quotient(_Division):
    """Division that rounds down."""

    def _bounds(self, *operands: Bounds) -> Bounds:
        dividend, divisor = operands
        least = int(max(divisor[0], 1))
        low, high = (end if math.isinf(end) else end // least for end in dividend)
        return (low, high) if divisor[0] == divisor[1] else (min(low, 0), max(high, 0))

    def _value(self, *operands: int) -> int | None:
        return operands[0] // operands[1] if operands[1] > 0 else None

    def formula(self) -> str:
        return "//".join(map(_grouped, self.parts))


class Remainder(_Division):
    """What `Quotient` leaves."""

    def _bounds(self, *operands: Bounds) -> Bounds:
        return 0, max(operands[1][1] - 1, 0)

    def _value(self, *operands: int) -> int | None:
        return operands[0] % operands[1] if operands[1] > 0 else None

    def formula(self) -> str:
        return "%".join(map(_grouped, self.parts))


class Minimum(Atom):
    def _bounds(self, *operands: Bounds) -> Bounds:
        return min(low for low, _ in operands), min(high for _, high in operands)

    def _value(self, *operands: int) -> int:
        return min(operands)

    def formula(self) -> str:
        return f"min{self.parts}"


class Maximum(Atom):
    def _bounds(self, *operands: Bounds) -> Bounds:
        return max(low for low, _ in operands), max(high for _, high in operands)

    def _value(self, *operands: int) -> int:
        return max(operands)

    def formula(self) -> str:
        return f"max{self.parts}"


class BroadcastSize(Atom):
    """The size that several broadcast to: the first that is not 1."""

    def _bounds(self, *operands: Bounds) -> Bounds:
        return min(low for low, _ in operands), max(high for _, high in operands)

    def _value(self, *operands: int) -> int:
        return next((size for size in operands if size != 1), 1)

    def formula(self) -> str:
        return f"broadcast{self.parts}"


class Abbreviation(Atom):
    """Stands for a long polynomial."""

    def _bounds(self, *operands: Bounds) -> Bounds:
        return operands[0]

    def _value(self, *operands: int) -> int:
        return operands[0]

    def formula(self) -> str:
        return str(self.parts[0])


def abbreviated(size: Size) -> Size:
    """One atom for a long polynomial. It has the same value, but does not cancel against it."""
    if not isinstance(size, Sum):
        return size
    is_long = sum(map(len, size.terms)) > MOST_FACTORS
    is_steep = any(atoms and abs(factor) > MAX_SIZE for atoms, factor in size.terms.items())
    return Abbreviation.intern(size) if is_long or is_steep else size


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
    return Sum.intern(frozenset(kept))


def bounds(size: Size) -> Bounds:
    return size.bounds if isinstance(size, Expr) else (size, size)


def estimate(size: Size) -> int:
    """A typical value, for choices that affect only speed."""
    return min(size.typical, _HUGE) if isinstance(size, Expr) else size


def _samples(size: Size) -> Samples:
    return size.samples if isinstance(size, Expr) else (size,) * _SAMPLE_COUNT


def complexity(size: Size) -> tuple[int, int]:
    """Of two sizes that must be equal, the simpler one names both."""
    if isinstance(size, int | Symbol):
        return 0, isinstance(size, Symbol)
    return sum(atom.label is not None for atoms in size.terms for atom in atoms), size.weight


def symbols_in(sizes: Iterable[Size]) -> frozenset[Symbol]:
    """It shares a size's own set where it can, as many sizes may hold the same many symbols."""
    sets = [size.symbols for size in sizes if isinstance(size, Expr)]
    if len(sets) < 2:
        return sets[0] if sets else frozenset()
    largest = max(sets, key=len)
    others = [x for x in sets if x is not largest and not x <= largest]
    return largest.union(*others) if others else largest


def stage(size: Size) -> int:
    """When in the run the value becomes known: 0 for the start."""
    return _latest(size.symbols) if isinstance(size, Expr) else 0


@lru_cache(maxsize=1 << 8)
def _latest(symbols: frozenset[Symbol]) -> int:
    return max((symbol.stage for symbol in symbols), default=0)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def is_static(sizes: Iterable[Size]) -> bool:
    return all(map(int.__instancecheck__, sizes))


def ints(sizes: Iterable[Size]) -> tuple[int, ...]:
    """Sizes that the caller knows to be static."""
    return cast(tuple[int, ...], tuple(sizes))
