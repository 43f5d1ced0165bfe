"""A minimum cut, for graphs in which most flow finds a sink close to where it starts."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from itertools import pairwise

SOURCE, SINK = "source", "sink"


class Network:
    """Prices for parting vertices into the side of `SOURCE` and the side of `SINK`."""

    def __init__(self) -> None:
        self._spare: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def charge(self, price: int, tails: Iterable[Hashable], heads: Iterable[Hashable]) -> None:
        """`price` is paid once if any tail is on the source's side and any head on the sink's."""
        entry, outlet = object(), object()
        for tail in tails:
            self._connect(tail, entry, math.inf)
        self._connect(entry, outlet, price)
        for head in heads:
            self._connect(outlet, head, math.inf)

    def _connect(self, tail: Hashable, head: Hashable, capacity: float) -> None:
        self._spare[tail][head] = capacity
        self._spare[head][tail] = 0

    def source_side(self) -> set[Hashable]:
        """The smallest such side among the cheapest cuts."""
        # What cannot reach the sink now never will, so no later search enters it again.
        side: set[Hashable] = {SOURCE}
        for start in self._spare[SOURCE]:
            while start not in side:
                parents = self._search(start, side)
                if SINK in parents:
                    self._augment(parents)
                else:
                    side.update(parents)
        return side

    def _search(self, start: Hashable, closed: set[Hashable]) -> dict[Hashable, Hashable]:
        """Each vertex reached with the one before it, breadth first, as far as the sink."""
        parents: dict[Hashable, Hashable] = {start: SOURCE}
        queue = deque([start])
        while queue and SINK not in parents:
            tail = queue.popleft()
            for head, spare in self._spare[tail].items():
                if spare and head not in parents and head not in closed:
                    parents[head] = tail
                    queue.append(head)
        return parents

    def _augment(self, parents: dict[Hashable, Hashable]) -> None:
        path: list[Hashable] = [SINK]
        while path[-1] != SOURCE:
            path.append(parents[path[-1]])
        flow = min(self._spare[tail][head] for head, tail in pairwise(path))
        for head, tail in pairwise(path):
            self._spare[tail][head] -= flow
            self._spare[head][tail] += flow
