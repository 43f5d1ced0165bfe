"""Where the time of a run goes, by kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import Array
from tilewright.ir.graph import Sources
from tilewright.ir.interpreter import Interpreter
from tilewright.ir.ops import Kernel, MultiResult
from tilewright.ir.origins import labels_of
from tilewright.ir.sizes import Size, Symbol, substitute
from tilewright.pipeline import Compiled
from tilewright.reports.costs import chief_sources, cost_of
from tilewright.runtime.executable import Executable
from tilewright.runtime.model import Model
from tilewright.runtime.profile import TimedLaunch, profile

RUNS = 9


@dataclass
class KernelTime:
    """The launches of one kernel in one run. Costs that depend on a product count as 0."""

    name: str
    sources: Sources
    """The model's nodes that its first launch computes."""
    launches: int = 0
    seconds: float = 0
    waiting: float = 0
    """The seconds that the average thread had nothing to do."""
    flops: int = 0
    bytes: int = 0


def typical_run(
    executable: Executable, feed: Mapping[str, Array], threads: int | None
) -> list[TimedLaunch]:
    """Of several runs, the one that took the median time."""
    model = Model(executable, threads)
    runs = [profile(model, feed) for _ in range(RUNS)]
    return sorted(runs, key=lambda run: run[-1].end if run else 0)[RUNS // 2]


def costs(compiled: Compiled, feed: Mapping[str, Array]) -> list[tuple[int, int]]:
    """The operations and bytes of each launch, at the sizes of `feed`."""
    sizes = Interpreter()
    sizes.bindings |= dict.fromkeys(compiled.program.lengths.values(), 0)
    for name, array in feed.items():
        sizes.bind(compiled.program.inputs[name], array)
    bindings = sizes.bindings | _early_sizes(compiled, sizes, feed)

    def known(size: Size) -> int:
        value = substitute(size, bindings)
        return value if isinstance(value, int) else 0

    bodies = [node.op.body for node, _ in compiled.launched if isinstance(node.op, Kernel)]
    return [(known(flops), known(nbytes)) for flops, nbytes in map(cost_of, bodies)]


def _early_sizes(
    compiled: Compiled, sizes: Interpreter, feed: Mapping[str, Array]
) -> dict[Symbol, int]:
    """Those that a run binds before any product, such as the number of a batch's real tokens."""
    program, found = compiled.program.copy(), {}
    graph = program.graph
    graph.checks = {}
    for symbol in list(graph.binders) if program.inputs.keys() <= feed.keys() else ():
        graph.outputs = [Builder(graph).sizes(symbol)]
        calls = (x.op for x in graph.nodes() if isinstance(x.op, MultiResult))
        if all(isinstance(x, Kernel) and not x.description.has_epilogue for x in calls):
            found[symbol] = int(sizes.run(graph, [feed[name] for name in program.inputs])[0])
    return found


def by_kernel(
    executable: Executable, run: Sequence[TimedLaunch], cost: Sequence[tuple[int, int]] = ()
) -> list[KernelTime]:
    """The slowest first. `cost` is that of each launch, if it is known."""
    rows: dict[str, KernelTime] = {}
    for launch in run:
        name, sources = described(executable, launch.number)
        row = rows.setdefault(name, KernelTime(name, sources))
        row.launches += 1
        row.seconds += launch.end - launch.start
        row.waiting += launch.end - launch.start - sum(launch.busy) / len(launch.busy)
        if cost:
            row.flops += cost[launch.number][0]
            row.bytes += cost[launch.number][1]
    return sorted(rows.values(), key=lambda row: -row.seconds)


def chrome_trace(executable: Executable, run: Sequence[TimedLaunch]) -> dict[str, Any]:
    """A track for each thread, which shows its busy time from the start of each launch."""
    events = []
    for launch in run:
        name, sources = described(executable, launch.number)
        details = {"tasks": launch.tasks, "sources": sources}
        for thread, busy in enumerate(launch.busy):
            times = {"ts": launch.start * 1e6, "dur": busy * 1e6}
            place = {"pid": 0, "tid": thread}
            events.append({"name": name, "ph": "X", **place, **times, "args": details})
    return {"traceEvents": events}


def with_chief_sources(compiled: Compiled) -> Executable:
    """Its code, with the costliest nodes named first."""
    named = ((code.name, labels_of(chief_sources(node))) for node, code in compiled.launched)
    return replace(compiled.executable, launches=tuple(named))


def described(executable: Executable, number: int) -> tuple[str, Sources]:
    """Files of versions 1 and 2 do not describe their launches."""
    if number < 0:
        return "(copies)", ()
    launches = executable.launches
    return launches[number] if launches else (f"launch_{number}", ())
