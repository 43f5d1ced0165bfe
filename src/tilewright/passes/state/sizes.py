"""The sizes that state starts with. A symbolic one is settled by the first of these that applies.

1. An operator ties it to a number or to an input's size, as an LSTM does the batch.
2. New elements are joined to it along that axis, which changes its length. It starts at 0.
3. The output has there a number, or an input's size.
4. It broadcasts with an input. It starts at 1, as its zeros then stretch.
5. It only grows, or a branch makes the state anew. It starts at 0.
"""

from collections.abc import Callable, Iterator

from tilewright.ir import ops
from tilewright.ir.caches import ROW_AXIS, WriteRows
from tilewright.ir.indexing import split_linear
from tilewright.ir.sizes import BroadcastSize, Size, Symbol, known_le, substitute, symbols_in, terms
from tilewright.passes.state.flow import Flow, Pair
from tilewright.runtime.guards import Axis
from tilewright.runtime.state import CallSize


class FirstSizes:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._axes: dict[Size, Axis] = {}
        """Where a call shows each size."""
        for name, x in flow.fed.items():
            for axis, size in enumerate(x.shape):
                self._axes.setdefault(size, (name, axis))
        self._known: dict[Symbol, Size] = {}
        self._lengths: set[Symbol] = set()
        """Those that start at 0, and change."""
        self._joined = symbols_in(_joined_sizes(flow))
        self._stretching: set[Size] = set()
        self.ties = list(self._ties())
        """Pairs of sizes that operators need to be equal, or else broadcast."""
        self._follow_ties()
        for rule in (self._if_joined, self._as_output, self._if_stretching, self._if_remade):
            self._settle(rule)
            self._follow_ties()

    def start(self, pair: Pair) -> tuple[CallSize, ...]:
        start = []
        for axis, size in enumerate(pair.past.shape):
            if isinstance(size, Symbol) and size in self._axes and self._grows(pair, axis):
                name, other = self._axes[size]
                raise pair.refusal(
                    f"axis {axis} grows, but has the name of axis {other} of '{name}': "
                    "give it a name of its own with `shapes`"
                )
            if (found := self.in_call(self.first(size))) is None:
                raise pair.refusal(
                    f"nothing in the model settles the first size of axis {axis}: "
                    "give it a number, or the name of an input's size, with `shapes`"
                )
            start.append(found)
        return tuple(start)

    def growing_axis(self, pair: Pair) -> int | None:
        lengths = (i for i, size in enumerate(pair.past.shape) if size in self._lengths)
        return next((axis for axis in lengths if self._follows_itself(pair, axis)), None)

    def first(self, size: Size) -> Size:
        """Its value in the first call."""
        return substitute(size, self._known)

    def in_call(self, size: Size) -> CallSize | None:
        """How a stream can read it off a call, if it can."""
        if isinstance(size, int):
            return size if size >= 0 else None
        (atoms, factor), *others = terms(size).items()
        if others or len(atoms) != 1 or atoms[0] not in self._axes or factor < 0:
            return None
        return self._axes[atoms[0]] if factor == 1 else (*self._axes[atoms[0]], factor)

    def _ties(self) -> Iterator[tuple[Size, Size]]:
        for check in filter(lambda check: check.equal, self._flow.checks):
            size, target = check.shown
            if check.right == 0 and check.left == (size - 1) * (size - target):
                self._stretching.add(size)
                parts = target.parts if isinstance(target, BroadcastSize) else [target]
                yield from ((size, part) for part in parts)
            else:
                yield check.left, check.right
        for inner, operand in self._flow.outer.items():  # A loop's first trip.
            yield from ((x, y) for x, y in zip(inner.shape, operand.shape, strict=True) if x != y)

    def _follow_ties(self) -> None:
        differences = [left - right for left, right in self.ties]
        while True:
            count = len(self._known)
            differences = [x for x in differences if self._unknown(x)]
            for difference in differences:
                self._solve(self.first(difference))
            if len(self._known) == count:
                return

    def _unknown(self, size: Size) -> list[Symbol]:
        return [x for x in symbols_in([size]) if x not in self._axes and x not in self._known]

    def _solve(self, zero: Size) -> None:
        """`128*s - 256*n` gives `s = 2*n`."""
        unknown = self._unknown(zero)
        if len(unknown) == 1 and (line := split_linear(zero, unknown[0])):
            base, slope = line if known_le(0, line[1]) else (-line[0], -line[1])
            value = -base // slope if slope != 0 else -1
            if value * slope + base == 0 and self.in_call(value) is not None:
                self._known[unknown[0]] = value

    def _settle(self, rule: Callable[[Pair, int], Size | None]) -> None:
        for pair in self._flow.pairs:
            for axis, size in enumerate(pair.past.shape):
                if isinstance(size, Symbol) and self._unknown(size):
                    value = rule(pair, axis)
                    if value is not None:
                        self._known[size] = value
                    if value == 0:
                        self._lengths.add(size)

    def _if_joined(self, pair: Pair, axis: int) -> Size | None:
        size = pair.past.shape[axis]
        changes = any(x.shape[axis] != size for x in pair.forms)
        return 0 if size in self._joined and changes else None

    def _as_output(self, pair: Pair, axis: int) -> Size | None:
        sizes = {self.first(x.shape[axis]) for x in pair.filled} - {pair.past.shape[axis]}
        return sizes.pop() if len(sizes) == 1 and self.in_call(*sizes) is not None else None

    def _if_stretching(self, pair: Pair, axis: int) -> Size | None:
        size, flow = pair.past.shape[axis], self._flow
        meets_one = any(
            (own, x.shape[place]) == (1, size)
            for x in flow.nodes
            if isinstance(x.op, ops.Broadcast) and flow.reads(x, flow.fed.values())
            for own, place in zip(x.operands[0].shape, x.op.axes, strict=True)
        )
        return 1 if size in self._stretching or meets_one else None

    def _if_remade(self, pair: Pair, axis: int) -> Size | None:
        size = pair.past.shape[axis]
        only_grows = all(known_le(size, x.shape[axis]) for x in pair.forms)
        is_remade = len(pair.filled) < len(pair.forms)
        return 0 if is_remade or (only_grows and self._follows_itself(pair, axis)) else None

    def _grows(self, pair: Pair, axis: int) -> bool:
        return pair.past.shape[axis] in self._joined and self._follows_itself(pair, axis)

    def _follows_itself(self, pair: Pair, axis: int) -> bool:
        """Whether the next size is another, and depends on this one."""
        size, after = pair.past.shape[axis], (x.shape[axis] for x in pair.filled)
        return any(x != size and size in symbols_in([x]) for x in after)


def _joined_sizes(flow: Flow) -> Iterator[Size]:
    for node in flow.nodes:
        if isinstance(node.op, ops.Concat):
            yield from (x.shape[node.op.axis] for x in node.operands)
        elif isinstance(node.op, WriteRows):
            yield node.operands[0].shape[ROW_AXIS]
