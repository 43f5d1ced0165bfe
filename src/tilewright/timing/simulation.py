"""Predicts a run on more cores than this machine has.

The work is cut as it would be there, and each task is timed on one thread. The tasks are then dealt
out as the pool would deal them. Memory is left out: cores neither compete for it nor miss each
other's results in their caches. So this bounds what the cuts allow, and is no measurement.
"""

import heapq
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.ir.graph import Sources
from tilewright.records import record
from tilewright.runtime.executable import Executable
from tilewright.runtime.profile import Rehearsal, RehearsedLaunch, rehearsals
from tilewright.timing.profile import described

RUNS = 8

BARRIER = 2e-6
"""The seconds assumed for handing a launch to many threads and waiting for them."""


@record
class Simulation:
    """Times are in seconds."""

    cores: int
    alone: float
    """Of a run that is cut for one thread."""
    rehearsal: Rehearsal
    spans: tuple[float, ...]
    """How long each of its launches takes on the cores."""

    @property
    def seconds(self) -> float:
        """Before barriers."""
        return self.rehearsal.serial + sum(self.spans)

    @property
    def barriers(self) -> int:
        return sum(launch.threads > 1 for launch in self.rehearsal.launches)

    @property
    def seconds_with_barriers(self) -> float:
        return self.seconds + self.barriers * BARRIER

    @property
    def usage(self) -> float:
        """The share of the cores' time in which they work."""
        return _work(self.rehearsal) / (self.cores * self.seconds)

    @property
    def usage_in_launches(self) -> float:
        """The same without the entry, which sets them up on one thread."""
        return (_work(self.rehearsal) - self.rehearsal.serial) / (self.cores * sum(self.spans))

    @property
    def added_work(self) -> float:
        return _work(self.rehearsal) / self.alone - 1


@dataclass
class Limit:
    """The launches of one kernel that have the same tasks and threads."""

    name: str
    sources: Sources
    tasks: int
    threads: int
    launches: int = 0
    seconds: float = 0
    idle: float = 0
    """The seconds that the average core had nothing to do."""


def simulate(
    executable: Executable, feed: Mapping[str, Array], cores: int, runs: int = RUNS
) -> Simulation:
    # In turn, so that a busy machine slows both alike.
    turns = zip(*(rehearsals(executable, feed, n) for n in (1, cores)), strict=False)
    whole, cut = map(_quickest, zip(*islice(turns, runs), strict=True))
    return Simulation(cores, _work(whole), cut, tuple(map(makespan, cut.launches)))


def limiting_kernels(executable: Executable, run: Simulation) -> list[Limit]:
    """Those that leave the cores idle for longest come first. The entry's own work is one."""
    serial = run.rehearsal.serial
    rows = {
        ("", 1, 1): Limit("(between launches)", (), 1, 1, 0, serial, serial - serial / run.cores)
    }
    for launch, span in zip(run.rehearsal.launches, run.spans, strict=True):
        (name, sources), cut = (
            described(executable, launch.number),
            (len(launch.tasks), launch.threads),
        )
        row = rows.setdefault((name, *cut), Limit(name, sources, *cut))
        row.launches += 1
        row.seconds += span
        row.idle += max(span - sum(launch.tasks) / run.cores, 0)
    return sorted(rows.values(), key=lambda row: -row.idle)


def makespan(launch: RehearsedLaunch) -> float:
    """When the last task ends, if they are shared as `runtimegen.pool.shares` says."""
    team, count = launch.threads, len(launch.tasks)
    shares = [deque(launch.tasks[i * count // team : (i + 1) * count // team]) for i in range(team)]

    def claims(thread: int) -> Iterator[float]:
        distance, stride = 0, 1
        while distance < team:
            share = shares[(thread + distance) % team]
            stride = 1 if share or thread == 0 else 2 * stride
            while share:
                yield share.pop() if distance else share.popleft()
            distance += stride

    threads, free, end = list(map(claims, range(team))), [(0.0, i) for i in range(team)], 0.0
    while free:
        end, thread = heapq.heappop(free)
        if (seconds := next(threads[thread], None)) is not None:
            heapq.heappush(free, (end + seconds, thread))
    return end


def _quickest(runs: Sequence[Rehearsal]) -> Rehearsal:
    """Of the runs that have the first one's tasks. Random numbers may change those."""

    def cuts(run: Rehearsal) -> list[tuple[int, int]]:
        return [(launch.number, len(launch.tasks)) for launch in run.launches]

    alike = [run for run in runs if cuts(run) == cuts(runs[0])]
    launches = map(_warmed, zip(*(run.launches for run in alike), strict=True))
    return Rehearsal(list(launches), min(run.serial for run in alike))


def _warmed(repeats: Sequence[RehearsedLaunch]) -> RehearsedLaunch:
    """The launch's least time, divided among its tasks in proportion to their own least times.

    On one core, the first task to read something pays for the cache misses of all. That is another
    task in a reversed run, so this spreads the cost.
    """
    times = np.array([launch.tasks for launch in repeats])
    least = np.maximum(times.min(axis=0), 1e-9)  # A task can be shorter than the clock's tick.
    return repeats[0]._replace(tasks=tuple(least * times.sum(axis=1).min() / least.sum()))


def _work(run: Rehearsal) -> float:
    return run.serial + sum(sum(launch.tasks) for launch in run.launches)
