"""Proofs that one size is at most another, and the extrema that they simplify."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache

from tilewright.ir.sizes.expressions import (
    Abbreviation,
    Atom,
    BroadcastSize,
    Expr,
    Maximum,
    Minimum,
    Quotient,
    Remainder,
    Shape,
    Size,
    Symbol,
    bounds,
    from_terms,
    ints,
    is_static,
    terms,
)

_MOST_STEPS = 4
_MOST_TRIED = 16
"""Proofs are short. A true claim that has none would otherwise cost hundreds of attempts."""
_MOST_SEARCHED_TERMS = 12
"""A proof tries every atom at each step, which takes too long on a longer polynomial."""

_MOST_MERGED = 8
"""An extremum of this many stays whole within another, as its operands are compared in pairs."""


def known_le(a: Size, b: Size) -> bool:
    """Whether `a <= b` can be proved. False means unknown."""
    margin = b - a
    return _never_negative(margin) if isinstance(margin, Expr) else margin >= 0


@lru_cache(maxsize=1 << 14)
def _never_negative(size: Expr) -> bool:
    """Tries the numeric bounds of `size`, and then of what is no greater, the nearest first."""
    if (verdict := _settled(size)) is not None:
        return verdict
    pending, seen = deque[tuple[Size, int]]([(size, 1)]), set[Size]()
    while pending and len(seen) < _MOST_TRIED:
        upper, steps = pending.popleft()
        for lower in (x for x in _no_greater(upper) if x not in seen):
            if verdict := _settled(lower):
                return True
            seen.add(lower)
            if verdict is None and steps < _MOST_STEPS:
                pending.append((lower, steps + 1))
    return False


def _settled(size: Size) -> bool | None:
    """Whether it is never negative, as far as a search could tell. None if it takes one."""
    if not isinstance(size, Expr):
        return size >= 0
    # Most claims are false, and an example shows that much sooner than a search does.
    if any(value is not None and value < 0 for value in size.samples):
        return False
    low, high = size.bounds
    return low >= 0 if low >= 0 or high < 0 or len(size.terms) > _MOST_SEARCHED_TERMS else None


def _no_greater(size: Size) -> Iterator[Size]:
    """It with one atom at a time at its least helpful symbolic bound."""
    for monomial, factor in terms(size).items():
        for position, atom in enumerate(monomial):
            others = monomial[:position] + monomial[position + 1 :]
            if all(other.bounds[0] >= 0 for other in others):
                for worst in _upper_bounds(atom) if factor < 0 else _lower_bounds(atom):
                    yield size + from_terms({others: factor}) * (worst - atom)


def _upper_bounds(atom: Atom) -> Iterable[Size]:
    match atom:
        case Symbol(limit=Expr() as limit):
            return [limit - 1]
        case Remainder():
            return [atom.operands[1] - 1]
        case Minimum() | Abbreviation():
            return atom.operands
        case Quotient() if bounds(atom.operands[0])[0] >= 0:
            return [atom.operands[0]]
    return []


def _lower_bounds(atom: Atom) -> Iterable[Size]:
    return atom.operands if isinstance(atom, Maximum | Abbreviation) else []


def _gathered(kind: type[Atom], sizes: Iterable[Size]) -> list[Size]:
    flat: set[Size] = set()
    for size in sizes:
        merges = isinstance(size, kind) and len(size.operands) < _MOST_MERGED
        flat.update(size.operands if isinstance(size, Atom) and merges else [size])
    return sorted(flat, key=lambda size: size.order if isinstance(size, Expr) else "")


@lru_cache(maxsize=1 << 12)
def _extremum(kind: type[Atom], sizes: Shape) -> Size:
    def beats(a: Size, b: Size) -> bool:
        return known_le(a, b) if kind is Minimum else known_le(b, a)

    kept: list[Size] = []
    for size in _gathered(kind, sizes):
        if not any(beats(other, size) for other in kept):
            kept = [*(other for other in kept if not beats(size, other)), size]
    return kept[0] if len(kept) == 1 else kind.intern(*kept)


def minimum(*sizes: Size) -> Size:
    return min(ints(sizes)) if is_static(sizes) else _extremum(Minimum, sizes)


def maximum(*sizes: Size) -> Size:
    return max(ints(sizes)) if is_static(sizes) else _extremum(Maximum, sizes)


def broadcast_size(*sizes: Size) -> Size:
    """The size that `sizes` broadcast to, given that they do."""
    candidates = [size for size in _gathered(BroadcastSize, sizes) if size != 1]
    for size in candidates:
        low, high = bounds(size)
        if low > 1 or high < 1:
            return size
    if len(candidates) > 1:
        return BroadcastSize.intern(*candidates)
    return candidates[0] if candidates else 1
