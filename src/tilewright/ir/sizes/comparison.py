"""Proofs that one size is at most another, and the extrema that they simplify."""

from collections.abc import Iterable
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
)

_MOST_STEPS = 4
_MOST_SEARCHED_TERMS = 12
"""A proof tries every atom at each step, which takes too long on a longer polynomial."""

_MOST_MERGED = 8
"""An extremum of this many stays whole within another, as its operands are compared in pairs."""


def known_le(a: Size, b: Size) -> bool:
    """Whether `a <= b` can be proved. False means unknown."""
    margin = b - a
    return _never_negative(margin, _MOST_STEPS) if isinstance(margin, Expr) else margin >= 0


@lru_cache(maxsize=1 << 14)
def _never_negative(size: Size, steps: int) -> bool:
    """Tries the numeric bounds, then one atom at a time at its least helpful symbolic bound."""
    if not isinstance(size, Expr):
        return size >= 0
    # Most claims are false, and an example shows that much sooner than a search does.
    if any(value is not None and value < 0 for value in size.samples):
        return False
    low, high = size.bounds
    if low >= 0 or high < 0 or steps == 0 or len(size.terms) > _MOST_SEARCHED_TERMS:
        return low >= 0
    for monomial, factor in size.terms.items():
        for position, atom in enumerate(monomial):
            others = monomial[:position] + monomial[position + 1 :]
            if any(other.bounds[0] < 0 for other in others):
                continue
            for worst in _upper_bounds(atom) if factor < 0 else _lower_bounds(atom):
                if _never_negative(size + from_terms({others: factor}) * (worst - atom), steps - 1):
                    return True
    return False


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
