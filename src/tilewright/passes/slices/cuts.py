"""What a slice keeps of one axis, in a form that survives a reshape."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Composite
from tilewright.ir.graph import Node, TensorType
from tilewright.ir.sizes import Shape, Size, bounds, estimate, ints, is_static, known_le
from tilewright.records import record

MOST_KEPT = 7 / 8
"""A slice that keeps more than this share saves less than the fusion that moving it may break."""

_MOST_COMPARED = 8


class Cut(NamedTuple):
    """Sees `axis` as `[outer, size, inner]`, and keeps `length` positions of the middle.

    So the last token is still a cut once batch and tokens have been merged into rows.
    """

    axis: int
    size: Size
    start: Size
    length: Size
    step: Size = 1
    outer: Size = 1
    inner: Size = 1

    def on(self, axis: int) -> Cut:
        return self._replace(axis=axis)

    def applied_to(self, shape: Shape) -> Shape:
        kept = self.outer * self.length * self.inner
        return (*shape[: self.axis], kept, *shape[self.axis + 1 :])

    @property
    def is_plain(self) -> bool:
        return self.outer == self.inner == 1

    @property
    def saves_work(self) -> bool:
        """Either at typical sizes or, like the last 100 of any length, at large ones."""
        typically = estimate(self.length) <= MOST_KEPT * estimate(self.size)
        return typically or bounds(self.length)[1] < MOST_KEPT * bounds(self.size)[1]

    def covers(self, other: Cut) -> bool:
        same_parts = (self.outer, self.size, self.inner) == (other.outer, other.size, other.inner)
        if not same_parts or not self.step == other.step == 1:
            return self == other
        end, other_end = self.start + self.length, other.start + other.length
        return known_le(self.start, other.start) and known_le(other_end, end)

    def after(self, first: Cut) -> Cut | None:
        """What is left to cut after `first`, which covers it."""
        if self == first:
            return None
        return self._replace(size=first.length, start=self.start - first.start)


@record
class Selection(Composite):
    """Cuts of different axes, not all of them plain. It lives only within the pass."""

    cuts: tuple[Cut, ...]
    reported = False

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return TensorType(x.dtype, _applied(self.cuts, x.shape))

    def decompose(self, b: Builder, *operands: Node) -> Node:
        (x,) = operands
        for cut in self.cuts:
            axis, shape = cut.axis, x.shape
            apart = (*shape[:axis], cut.outer, cut.size, cut.inner, *shape[axis + 1 :])
            kept = b.slice(b.emit(ops.Reshape(apart), x), axis + 1, cut.start, cut.length, cut.step)
            x = b.emit(ops.Reshape(cut.applied_to(shape)), kept)
        return x


def _applied(cuts: Iterable[Cut], shape: Shape) -> Shape:
    for cut in cuts:
        shape = cut.applied_to(shape)
    return shape


def cuts_of(node: Node) -> dict[int, Cut]:
    """By axis. Only a slice or a selection has any."""
    if isinstance(node.op, Selection):
        return {cut.axis: cut for cut in node.op.cuts}
    if not isinstance(node.op, ops.Slice):
        return {}
    axes = zip(node.operands[0].shape, node.op.starts, node.shape, node.op.steps, strict=True)
    cuts = (Cut(axis, *fields) for axis, fields in enumerate(axes))
    return {x.axis: x for x in cuts if (x.start, x.length, x.step) != (0, x.size, 1)}


def selected(b: Builder, x: Node, cuts: Iterable[Cut]) -> Node:
    """One node for cuts of different axes."""
    by_axis = {cut.axis: cut for cut in sorted(cuts, key=lambda cut: cut.axis)}
    if not all(cut.is_plain for cut in by_axis.values()):
        return b.emit(Selection(tuple(by_axis.values())), x)
    every = [by_axis.get(axis, Cut(axis, size, 0, size)) for axis, size in enumerate(x.shape)]
    starts, steps = tuple(cut.start for cut in every), tuple(cut.step for cut in every)
    return b.emit(ops.Slice(starts, steps, _applied(every, x.shape)), x) if by_axis else x


def narrowed(b: Builder, x: Node, cut: Cut) -> Node:
    """`x` with one more cut. That joins those that `x` makes, so the producer can see it."""
    if isinstance(x.op, ops.Broadcast) and is_repeated(x, cut.axis):
        return b.emit(ops.Broadcast(cut.applied_to(x.shape), x.op.axes), x.operands[0])
    earlier = cuts_of(x)
    first = earlier.get(cut.axis)
    if not earlier or (first and not (first.is_plain and cut.is_plain)):
        return selected(b, x, [cut])
    if first:
        start, step = first.start + first.step * cut.start, first.step * cut.step
        cut = Cut(cut.axis, first.size, start, cut.length, step)
    return selected(b, x.operands[0], (earlier | {cut.axis: cut}).values())


def is_repeated(broadcast: Node, axis: int) -> bool:
    assert isinstance(broadcast.op, ops.Broadcast)
    return dict(zip(broadcast.op.axes, broadcast.operands[0].shape, strict=True)).get(axis, 1) == 1


def shared_cuts(users: Iterable[Node]) -> Iterator[Cut]:
    """For each axis that all of `users` cut, a cut that covers theirs, if that is worth making."""
    made = []
    for user in users:
        if not (cuts := cuts_of(user)):
            return
        made.append(cuts)
    for axis in made[0] if made else ():
        if all(axis in cuts for cuts in made):
            cover = _cover(list(dict.fromkeys(cuts[axis] for cuts in made)))
            if cover and cover.saves_work:
                yield cover


def separate_cuts(users: Iterable[Node]) -> list[Cut]:
    """The cut of each user, if they take fixed stretches of one axis that do not overlap."""
    made = [list(cuts_of(user).values()) for user in users]
    cuts = [own[0] for own in made if len(own) == 1 and own[0].is_plain and own[0].step == 1]
    if len(cuts) < len(made) or not all(is_static((x.start, x.length)) for x in cuts):
        return []
    pairs = pairwise(sorted(cuts, key=lambda cut: estimate(cut.start)))
    are_apart = all(x.axis == y.axis and known_le(x.start + x.length, y.start) for x, y in pairs)
    return cuts if are_apart else []


def _cover(cuts: Sequence[Cut]) -> Cut | None:
    if len(cuts) > _MOST_COMPARED:
        return None
    candidates = list(cuts)
    starts, ends = [x.start for x in cuts], [x.start + x.length for x in cuts]
    if is_static(starts + ends) and all(x.length != 0 for x in cuts):
        start, end = min(ints(starts)), max(ints(ends))
        candidates.append(cuts[0]._replace(start=start, length=end - start, step=1))
    return next((x for x in candidates if all(map(x.covers, cuts))), None)
