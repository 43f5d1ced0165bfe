"""`tilewright bench`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import tilewright
from tilewright.cli import options
from tilewright.cli.terminal import name_some, say, show_table
from tilewright.errors import Error
from tilewright.options import FULL_PRECISION, Options
from tilewright.progress import working
from tilewright.runtime.files import write_atomically
from tilewright.runtime.threads import MAX_THREADS, thread_count

if TYPE_CHECKING:
    from tilewright.ir.dtypes import Array
    from tilewright.pipeline import Compiled
    from tilewright.runtime.executable import Executable

SHOWN_LIMITS = 10


@options.compiles()
def bench(
    settings: Options,
    model: options.ModelPath,
    shape: options.Shapes = None,
    inputs: options.Inputs = None,
    vs: Annotated[
        list[str] | None, Option(help="A peer to time too: onnxruntime or openvino.")
    ] = None,
    profile: Annotated[bool, Option("--profile", help="Show the time by kernel.")] = False,
    trace: Annotated[Path | None, Option(help="Write the profile as a Chrome trace.")] = None,
    simulate: Annotated[
        int | None,
        Option(min=1, max=MAX_THREADS, metavar="N", help="Predict the speed-up on N cores."),
    ] = None,
    rounds: Annotated[int, Option(min=1, help="How many turns each engine gets.")] = 8,
    threads: options.Threads = None,
    precision: options.Precision = None,
) -> None:
    """Times a model, or a saved .tw file, on made-up inputs."""
    from tilewright.compiler import compile_source
    from tilewright.reports.accuracy import l2_error
    from tilewright.reports.check import relative_error
    from tilewright.timing.contest import Entrant, contest

    options.refuse_overwriting(model, inputs, trace)
    count = thread_count(threads)
    is_saved = model.suffix == ".tw"
    changes_outputs = settings.outputs or settings.state or settings.skip_padding
    if is_saved and (precision is not None or changes_outputs or settings.operators):
        raise Error(f"{model} is already compiled, so it takes no options of the compiler")
    if simulate:
        if profile or trace or vs or threads:
            raise Error("--simulate cannot be combined with --profile, --trace, --vs or --threads")
        _simulate(model, settings, options.parse_shapes(shape), inputs, simulate)
        return
    if profile or trace:
        _profile(model, settings, options.parse_shapes(shape), inputs, trace, count)
        return
    chosen = {
        name: x for name, x in vars(settings).items() if name not in ("data_folder", "weights")
    }
    entrants = [Entrant("tilewright", chosen), *map(Entrant, vs or ())]
    if settings.precision != FULL_PRECISION:
        entrants.append(Entrant("tilewright", {**chosen, "precision": None}))
    with working(f"Timing {model}"):
        specs = (tilewright.load(model) if is_saved else compile_source(model, settings)).inputs
        feed = options.make_feed(specs, inputs, options.parse_shapes(shape))
        ours, *others = contest(entrants, model, feed, count, rounds)
    say(f"{options.describe(feed)}, {count} threads")
    say(f"tilewright: {ours.seconds * 1e3:.3f} ms")
    for name, peer in zip(vs or (), others, strict=False):
        speed = f"Tilewright has {ours.speed_against(peer):.2f}× its speed"
        if not changes_outputs:
            speed += f", and differs by {max(map(relative_error, ours.outputs, peer.outputs)):.1e}"
        say(f"{name}: {peer.seconds * 1e3:.3f} ms; {speed}")
    for full in others[len(vs or ()) :]:
        error = max(map(l2_error, ours.outputs, full.outputs))
        gain = (
            f"{ours.speed_against(full):.2f}× its speed, and an error of {error:.1e} of the L2 norm"
        )
        say(f"full precision: {full.seconds * 1e3:.3f} ms; precision={precision} has {gain}")


def _loaded(
    model: Path, settings: Options, shapes: Mapping[str, tuple[int, ...]], inputs: Path | None
) -> tuple["Executable", "Compiled | None", dict[str, "Array"]]:
    """The code, what the compiler knows of it unless it was saved, and a feed."""
    from tilewright.pipeline import lower
    from tilewright.runtime.plan import StreamPlan
    from tilewright.timing.profile import with_chief_sources

    if model.suffix == ".tw":
        executable, compiled = tilewright.load(model)._executable, None
        executable.require_tensors("a profile")
    else:
        compiled = lower(*options.read_program(model, settings))
        executable = with_chief_sources(compiled)
    feed = options.make_feed(StreamPlan(executable).fed, inputs, {} if compiled else shapes)
    return executable, compiled, feed


def _simulate(
    model: Path,
    settings: Options,
    shapes: Mapping[str, tuple[int, ...]],
    inputs: Path | None,
    cores: int,
) -> None:
    from tilewright.timing.simulation import BARRIER, limiting_kernels, simulate

    with working(f"Simulating {model}"):
        executable, _, feed = _loaded(model, settings, shapes, inputs)
        run = simulate(executable, feed, cores)
    say(f"{options.describe(feed)}: {run.alone * 1e3:.3f} ms on one thread")
    say(f"Simulated on {cores} cores, with memory left out:")
    say(f"  the finer cut adds {run.added_work:.1%} of work, and uses {run.usage:.1%} of the cores")
    say(f"  {run.alone / run.seconds:.1f}× the speed before barriers")
    barriers = f"{run.barriers} barriers of {BARRIER * 1e6:.0f} µs"
    say(f"  {run.alone / run.seconds_with_barriers:.1f}× with {barriers}\n")
    table = [
        [
            row.name,
            row.launches,
            row.tasks,
            row.threads,
            f"{row.seconds * 1e3:.3f}",
            f"{row.idle / run.seconds:.1%}",
            name_some(row.sources),
        ]
        for row in limiting_kernels(executable, run)[:SHOWN_LIMITS]
    ]
    show_table(["kernel", " launches", " tasks", " threads", " ms", " lost", "nodes"], table)


def _profile(
    model: Path,
    settings: Options,
    shapes: Mapping[str, tuple[int, ...]],
    inputs: Path | None,
    trace: Path | None,
    threads: int,
) -> None:
    from tilewright.timing import limits
    from tilewright.timing.profile import by_kernel, chrome_trace, costs, typical_run

    with working(f"Profiling {model}"):
        executable, compiled, feed = _loaded(model, settings, shapes, inputs)
        run = typical_run(executable, feed, threads)
        flops, bandwidth = limits.peak_flops(threads), limits.peak_bandwidth(threads)
    rows = by_kernel(executable, run, costs(compiled, feed) if compiled else ())
    total = sum(row.seconds for row in rows)
    say(f"{options.describe(feed)}, {threads} threads: {total * 1e3:.3f} ms in kernels")
    say(f"Measured limits: {flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.1f} GB/s from memory\n")
    table = []
    for row in rows:
        seconds = max(row.seconds, 1e-9)  # A launch can be shorter than the clock's tick.
        computed, moved = row.flops / seconds, row.bytes / seconds
        rates = {
            " GFLOP/s": f"{computed / 1e9:.1f}",
            " of peak": f"{computed / flops:.0%}",
            " GB/s": f"{moved / 1e9:.1f}",
            " of RAM": f"{moved / bandwidth:.0%}" if moved <= bandwidth else "cached",
        }
        table.append(
            {
                "kernel": row.name,
                " launches": row.launches,
                " ms": f"{row.seconds * 1e3:.3f}",
                " share": f"{seconds / max(total, seconds):.1%}",
                **(rates if compiled else {}),
                " idle": f"{row.waiting / seconds:.0%}",
                "nodes": name_some(row.sources),
            }
        )
    if table:
        show_table(list(table[0]), [list(cells.values()) for cells in table])
    if trace:
        write_atomically(trace, [json.dumps(chrome_trace(executable, run)).encode()])
