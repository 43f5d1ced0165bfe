"""Non-maximum suppression. A task sorts a class's candidates, and tests each against its picks."""

from tilewright.ir.dtypes import BOOL
from tilewright.ir.indexing import unflatten
from tilewright.ir.sizes import Size
from tilewright.kernels.algorithms.sequential import BLOCK, any_among
from tilewright.kernels.algorithms.sorting import Sorter, key_type, sort_key
from tilewright.kernels.blocks import Blocks
from tilewright.kernels.launches import Launch
from tilewright.kernels.task import Task
from tilewright.plans.kernels import SuppressionKernel
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import Type, Value

_TESTS_PER_POLL = 1 << 8


def _area(b: Builder, edges: Values) -> Value:
    return b.max(0, edges[1] - edges[0]) * b.max(0, edges[3] - edges[2])


def _overlap(b: Builder, first: Values, second: Values) -> Value:
    """Intersection over union, which is NaN for two empty boxes."""
    inner = zip((b.max, b.min) * 2, first, second, strict=True)
    shared = _area(b, [pick(x, y) for pick, x, y in inner])
    return shared / (_area(b, first) + _area(b, second) - shared)


def _gather_candidates(task: Task, kernel: SuppressionKernel, sorter: Sorter) -> Value:
    """Puts the scores that pass into the sorter's first list, and says how many there are."""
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
            return [held[0] + b.convert(passes(i), held[0].dtype)]

        found = any_among(task, count, passes)
        return b.branch(found, lambda: b.fold_each(count, held, append), lambda: held)

    return b.fold_each(blocks.count, [b.constant(0)], consider)[0]


def emit_suppression(task: Task, kernel: SuppressionKernel) -> Launch:
    b, elements, node = task.b, task.elements, kernel.anchor
    (edges, scores, overlap, _), (images, classes, most) = node.operands, node.shape
    image, label = unflatten(task.index, (images, classes))
    sorter = Sorter(task, key_type(scores.dtype), scores.shape[2])
    candidates = _gather_candidates(task, kernel, sorter)
    ordered = sorter.entries(sorter.sort(sorter.lists, candidates))[0]
    picked = [task.scratch(edges.dtype, most) for _ in range(4)]

    def test(slot: Value, count: Value) -> Values:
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

    def visit(slot: Value, count: Values) -> Values:
        return b.branch(count[0] < b.size(most), lambda: test(slot, count[0]), lambda: count)

    first = b.name(b.fold(0, candidates, 1, [b.constant(0)], visit)[0])
    elements.across(
        b.let(most - first), lambda i: task.write(node, (image, label, first + i), b.constant(-1))
    )
    return task.finish(images * classes, 2 * scores.type.count + 32 * node.type.count)
