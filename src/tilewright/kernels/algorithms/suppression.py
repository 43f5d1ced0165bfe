"""Non-maximum suppression. A task sorts a class's candidates, and tests each against its picks.

The best of many candidates usually give all of the picks, so the others are sorted only if not.
"""

from tilewright.ir.dtypes import BOOL, I64, extremes
from tilewright.ir.indexing import unflatten
from tilewright.ir.sizes import Size
from tilewright.kernels.algorithms.sequential import BLOCK, any_among
from tilewright.kernels.algorithms.sorting import Entries, Sorter, key_type, sort_key
from tilewright.kernels.blocks import Blocks
from tilewright.kernels.launches import Launch
from tilewright.kernels.task import Task
from tilewright.plans.kernels import SuppressionKernel
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import Type, Value

_TESTS_PER_POLL = 1 << 8

_SAMPLES = 64
_TRIED_FIRST = 4
"""About so many times as many candidates as there may be picks."""


def _area(b: Builder, edges: Values) -> Value:
    return b.max(0, edges[1] - edges[0]) * b.max(0, edges[3] - edges[2])


def _overlap(b: Builder, first: Values, second: Values) -> Value:
    """Intersection over union, which is NaN for two empty boxes."""
    inner = zip((b.max, b.min) * 2, first, second, strict=True)
    shared = _area(b, [pick(x, y) for pick, x, y in inner])
    return shared / (_area(b, first) + _area(b, second) - shared)


def _gather_candidates(
    task: Task, kernel: SuppressionKernel, sorter: Sorter, least: Value
) -> Value:
    """Lists the scores that pass, with keys from `least` up, and says how many there are."""
    b, (_, scores, _, floor) = task.b, kernel.anchor.operands
    row, blocks = unflatten(task.index, scores.shape[:2]), Blocks(scores.shape[2], BLOCK)

    def consider(number: Size, held: Values) -> Values:
        task.poll_at(b.size(number), 4096)
        start, count = blocks.span(b, number, BLOCK)

        def score(i: Size) -> Value:
            return task.elements.value(scores, (*row, start + i))

        def passes(i: Size) -> Value:
            return ~((score(i) <= task.elements.value(floor, ())) | b.is_nan(score(i)))

        def append(i: Size, held: Values) -> Values:
            key = sort_key(b, score(i), descending=True)
            sorter.entries(sorter.lists)[0].put(held[0], key, b.size(start + i))
            return [held[0] + b.convert(passes(i) & (key >= least), held[0].dtype)]

        found = any_among(task, count, passes)
        return b.branch(found, lambda: b.fold_each(count, held, append), lambda: held)

    return b.fold_each(blocks.count, [b.constant(0)], consider)[0]


def _keep_best(b: Builder, sorter: Sorter, count: Value, wanted: Value) -> Values:
    """Cuts the list to about `wanted` entries. Gives their number, and the highest key allowed."""
    entries, samples = sorter.entries(sorter.lists)
    vector = Type(sorter.dtype, (_SAMPLES,))
    with b.loop(0, _SAMPLES) as i:
        samples.put(i, entries.key(i * count / _SAMPLES), i)
    keys, rank = (
        b.load(vector, samples.keys),
        b.convert(wanted * _SAMPLES / b.max(count, 1) + 1, vector.dtype),
    )

    def lower(i: Value, bound: Values) -> Values:
        below = b.combine_lanes(b.convert(keys <= samples.key(i), vector.dtype), Value.__add__)
        return [b.select(below > rank, b.min(bound[0], samples.key(i)), bound[0])]

    def keep(slot: Value, held: Values) -> Values:
        key = entries.key(slot)
        entries.put(held[0], key, entries.position(slot))
        return [held[0] + b.convert(key <= bound, I64)]

    (bound,) = b.fold(0, _SAMPLES, 1, [_highest_key(b, sorter)], lower)
    return [*b.fold(0, count, 1, [b.constant(0)], keep), bound]


def _highest_key(b: Builder, sorter: Sorter) -> Value:
    return b.constant(extremes(sorter.dtype)[1], Type(sorter.dtype))


def emit_suppression(task: Task, kernel: SuppressionKernel) -> Launch:
    b, elements, node = task.b, task.elements, kernel.anchor
    (edges, scores, overlap, _), (images, classes, most) = node.operands, node.shape
    image, label = unflatten(task.index, (images, classes))
    sorter = Sorter(task, key_type(scores.dtype), scores.shape[2])
    picked = [task.scratch(edges.dtype, most) for _ in range(4)]

    def test(ordered: Entries, slot: Value, count: Value) -> Values:
        task.poll_at(slot, _TESTS_PER_POLL)
        position = b.name(ordered.position(slot), scores.shape[2])
        own = [elements.value(edges, (image, side, position)) for side in range(4)]

        def compare(i: Size, near: Values) -> Values:
            others = [elements.load(address, i, edges.dtype) for address in picked]
            return [near[0] | (elements.value(overlap, ()) < _overlap(b, own, others))]

        nothing = [b.constant(False, Type(BOOL, (elements.width,)))]
        near = b.any(elements.fold_across(b.name(count), elements.width, nothing, compare)[0])
        for address, edge in zip(picked, own, strict=True):
            b.store(edge, b.offset(address, count, edges.dtype))
        task.write(node, (image, label, b.name(count, most)), b.size(position))
        return [b.select(near, count, count + 1)]

    def pick(turn: Value, count: Value, least: Value) -> Values:
        """Gives the number of picks so far, and the highest key that it has been through."""
        found, wanted = _gather_candidates(task, kernel, sorter, least), b.size(_TRIED_FIRST * most)
        listed, bound = b.branch(
            b.compare("eq", turn, 0) & (found > 4 * (wanted + _SAMPLES)),
            lambda: _keep_best(b, sorter, found, wanted),
            lambda: [found, _highest_key(b, sorter)],
        )
        ordered = sorter.entries(sorter.sort(sorter.lists, listed))[0]

        def visit(slot: Value, held: Values) -> Values:
            return b.branch(
                held[0] < b.size(most), lambda: test(ordered, slot, *held), lambda: held
            )

        return [*b.fold(0, listed, 1, [count], visit), bound]

    def take_turn(turn: Value, carried: Values) -> Values:
        count, bound = carried
        goes_on = (count < b.size(most)) & (bound < _highest_key(b, sorter))
        return b.branch(goes_on, lambda: pick(turn, count, bound + 1), lambda: carried)

    # Only a NaN has the lowest key, and that is no candidate.
    lowest = b.constant(extremes(sorter.dtype)[0], Type(sorter.dtype))
    first = b.name(b.fold(0, 2, 1, [b.constant(0), lowest], take_turn)[0])
    elements.across(
        b.let(most - first), lambda i: task.write(node, (image, label, first + i), b.constant(-1))
    )
    return task.finish(images * classes, 2 * scores.type.count + 32 * node.type.count)
