"""Arithmetic on symbolic indices: offsets, strides and the effect of a reshape."""

from functools import lru_cache
from typing import TypeAlias

from tilewright.ir.sizes import (
    Atom,
    Remainder,
    Shape,
    Size,
    Symbol,
    from_terms,
    map_atoms,
    product,
    symbols_in,
    terms,
)

Index: TypeAlias = tuple[Size, ...]
"""The position of one element: a coordinate for each axis."""


def coordinate(name: str, size: Size) -> Size:
    """A variable that ranges over an axis."""
    return 0 if size == 1 else Symbol(name, size)


def coordinates(prefix: str, shape: Shape) -> Index:
    return tuple(coordinate(f"{prefix}{axis}", size) for axis, size in enumerate(shape))


def _is_opaque(atom: Atom) -> bool:
    """Whether it is large, and has the same value for every element."""
    return atom.label is not None and all(symbol.limit is None for symbol in atom.symbols)


@lru_cache(maxsize=1 << 12)
def without_remainders(size: Size) -> Size:
    """Writes `x % d` as `x - d*(x // d)`, so that `d*(x // d) + x % d` cancels to `x`."""

    def expand(atom: Atom) -> Size:
        if not isinstance(atom, Remainder) or _is_opaque(atom):
            return atom
        dividend: Size = atom.parts[0]
        divisor: Size = atom.parts[1]
        return without_remainders(dividend) - divisor * (dividend // divisor)

    return map_atoms(size, expand)


@lru_cache(maxsize=1 << 12)
def flatten(index: Index, shape: Shape) -> Size:
    """The row-major offset of an element."""
    offset: Size = 0
    for position, size in zip(index, shape, strict=True):
        offset = offset * size + position
    # Remainders have tighter bounds, so they stay unless expanding them cancels something.
    return min(offset, without_remainders(offset), key=lambda size: len(terms(size)))


def unflatten(offset: Size, shape: Shape) -> Index:
    index: list[Size] = []
    for size in reversed(shape[1:]):
        index.append(offset % size)
        offset = offset // size
    if shape:
        index.append(0 if shape[0] == 1 else offset)
    return tuple(reversed(index))


@lru_cache(maxsize=1 << 12)
def matching_runs(before: Shape, after: Shape) -> tuple[tuple[slice, slice], ...]:
    """Cuts two shapes of equal volume into the shortest runs of axes that have equal volumes."""
    if len(before) > 1 and len(after) > 1 and before[-1] == after[-1] != 1:
        # Symbolic volumes may not show their equality, which would hide this one in a division.
        last = slice(len(before) - 1, len(before)), slice(len(after) - 1, len(after))
        return (*matching_runs(before[:-1], after[:-1]), last)
    cuts = {product(after[:end]): end for end in range(len(after))}
    runs = []
    start, other_start = 0, 0
    for end in range(1, len(before)):
        other_end = cuts.get(product(before[:end]), -1)
        if other_end > other_start and before[end] != 1:
            runs.append((slice(start, end), slice(other_start, other_end)))
            start, other_start = end, other_end
    return (*runs, (slice(start, len(before)), slice(other_start, len(after))))


def common_factors(
    before: Shape, after: Shape
) -> tuple[list[Size], list[list[int]], list[list[int]]] | None:
    """Sizes of which each axis of both shapes is a run, and those runs.

    `[16, 32]` and `[2, 256]` give `[2, 8, 32]`. `[2, 3]` and `[3, 2]` have none.
    """
    sizes: list[Size] = []
    rests, runs = [[*before], [*after]], [[list[int]() for _ in x] for x in (before, after)]
    while True:
        axes = [next((i for i, size in enumerate(x) if size != 1), -1) for x in rests]
        if -1 in axes:
            return (sizes, runs[0], runs[1]) if axes == [-1, -1] else None
        pair = [x[axis] for x, axis in zip(rests, axes, strict=True)]
        size = next((x for x in pair if x != 0 and all(y // x * x == y for y in pair)), None)
        if size is None:
            return None
        for rest, run, axis in zip(rests, runs, axes, strict=True):
            rest[axis] //= size
            run[axis].append(len(sizes))
        sizes.append(size)


@lru_cache(maxsize=1 << 12)
def regroup(index: Index, before: Shape, after: Shape) -> Index:
    """Where the element at `index` lands when `before` is reshaped to `after`."""
    result: list[Size] = []
    for old, new in matching_runs(before, after):
        long_axes = tuple(size for size in after[new] if size != 1)
        positions = iter(unflatten(flatten(index[old], before[old]), long_axes))
        result += [0 if size == 1 else next(positions) for size in after[new]]
    return tuple(result)


@lru_cache(maxsize=1 << 12)
def split_linear(offset: Size, variable: Size) -> tuple[Size, Size] | None:
    """`(base, stride)` such that `offset == base + stride * variable`, if there are such."""
    if variable not in symbols_in([offset]):
        return offset, 0
    base, stride = {}, {}
    for monomial, factor in terms(without_remainders(offset)).items():
        others = tuple(atom for atom in monomial if atom is not variable)
        if variable in symbols_in(others) or len(monomial) - len(others) > 1:
            return None
        if others == monomial:
            base[others] = factor
        else:
            stride[others] = factor
    return from_terms(base), from_terms(stride)
