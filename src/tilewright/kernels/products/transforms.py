"""The arithmetic of Winograd's transforms."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from math import prod

from tilewright.plans.winograd import Tiling, transforms
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import Value

Term = tuple[float, Value]
Transform = Callable[[Builder, Tiling, Values], Values]


def of_inputs(b: Builder, axis: Tiling, line: Values) -> Values:
    """The rows of opposite points share the sum of their even terms, and that of their odd ones."""
    parities = [i // axis.stride % 2 for i in range(len(line))]
    return [_in_groups(b, row, line, parities) for row in transforms(axis).input.tolist()]


def of_products(b: Builder, axis: Tiling, line: Values) -> Values:
    """All rows share the sums and the differences of the products at opposite points."""
    return [_in_groups(b, row, line, map(abs, row)) for row in transforms(axis).output.tolist()]


def of_tile(
    b: Builder,
    transform: Transform,
    axes: Sequence[Tiling],
    sides: Sequence[int],
    read: Callable[[int], Value],
) -> Iterator[tuple[int, Value]]:
    """Along all axes, the last first. It reads and gives elements by their row-major numbers."""
    if not axes:
        yield 0, read(0)
        return
    starts = range(0, prod(sides), prod(sides[1:]))
    readers = (partial(lambda start, i: read(start + i), start) for start in starts)
    lines = [dict(of_tile(b, transform, axes[1:], sides[1:], x)) for x in readers]
    for j in lines[0]:
        for i, value in enumerate(transform(b, axes[0], [line[j] for line in lines])):
            yield i * len(lines[0]) + j, value


def _in_groups(
    b: Builder, factors: Sequence[float], line: Iterable[Value], keys: Iterable[float]
) -> Value:
    """Sums each group on its own first. The builder shares the sums that recur in other rows."""
    groups = defaultdict(list)
    for key, factor, value in zip(keys, factors, line, strict=True):
        if factor:
            groups[key].append((factor, value))
    scale, total = _factored(b, [_factored(b, group) for group in groups.values()])
    return total if scale == 1 else total * scale


def _factored(b: Builder, terms: Sequence[Term]) -> Term:
    """Their sum as a factor and a value, so that the factor of one needs no multiplication."""
    (scale, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    for factor, value in others:
        total = b.fma(value, factor / scale, total)
    return scale, total


def sum_each(b: Builder, vectors: Values) -> Value:
    """Lane `i` is the sum of vector `i`. Further lanes, up to a power of two, repeat the first."""

    def halved(x: Value, y: Value, lanes: int) -> Value:
        evens, odds = (b.shuffle(x, y, range(start, 2 * lanes, 2)) for start in (0, 1))
        return evens + odds

    count = 1 << (len(vectors) - 1).bit_length()
    vectors = [*vectors, *[vectors[0]] * (count - len(vectors))]
    while len(vectors) > 1:
        (lanes,), pairs = vectors[0].type.shape, zip(vectors[::2], vectors[1::2], strict=True)
        is_summed = lanes * len(vectors) == count
        vectors = [
            b.shuffle(x, y, range(2 * lanes)) if is_summed else halved(x, y, lanes)
            for x, y in pairs
        ]
    (total,) = vectors
    while total.type.shape[0] > count:
        total = halved(total, total, total.type.shape[0] // 2)
    return total
