"""`tilewright explain`, `check` and `opt`."""

from __future__ import annotations

import dataclasses
import json
import re
from collections import Counter
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tilewright.cli import options
from tilewright.cli.terminal import name_some, say, say_wrapped, show_table
from tilewright.errors import Error, UnsupportedError
from tilewright.options import FULL_PRECISION, Options
from tilewright.progress import working
from tilewright.runtime.files import write_atomically
from tilewright.runtime.plan import StreamPlan
from tilewright.runtime.threads import thread_count
from tilewright.stopwatch import Lap, recorded_laps, timed

if TYPE_CHECKING:
    from tilewright.ir.program import Program
    from tilewright.passes.context import Context
    from tilewright.pipeline import Compiled
    from tilewright.reports.explain import Report
    from tilewright.reports.page import Timing

WORST_SHOWN = 8


@options.compiles()
def explain(
    settings: Options,
    model: options.ModelPath,
    as_json: Annotated[bool, Option("--json", help="Print the whole report as JSON.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write it as a web page.")] = None,
    profile: Annotated[bool, Option("--profile", help="Time each kernel, for the page.")] = False,
    inputs: options.Inputs = None,
    threads: options.Threads = None,
    require: Annotated[
        list[str] | None, Option(metavar="attention=6", help="Fail unless this many were raised.")
    ] = None,
    target: options.Target = "host",
) -> None:
    """Says what was raised, which kernels run, and what was missed."""
    from tilewright.reports.explain import lower_and_report
    from tilewright.reports.page import render

    wanted = dict(map(_requirement, require or ()))
    if profile and not html:
        raise Error("--profile needs --html FILE; for a table, use `tilewright bench --profile`")
    if (inputs or threads) and not profile:
        raise Error("--input and --threads are for --profile")
    options.refuse_overwriting(model, inputs, html)
    with working(f"Compiling {model}"):
        compiled, report = lower_and_report(*options.read_program(model, settings))
        timing = _timing(compiled, inputs, threads) if profile else None
    if html:
        machine = f"{target} ({compiled.target.triple})"
        write_atomically(html, [render(report, str(model), machine, timing)])
    if as_json:
        print(json.dumps(dataclasses.asdict(report), indent=2))
    elif html:
        say(f"Wrote {html}")
    else:
        _show(report)
    found = {name: report.raised.get(name, 0) for name in wanted}
    if unmet := [
        f"{name}={wanted[name]} is required, but {n} raised"
        for name, n in found.items()
        if n != wanted[name]
    ]:
        raise Error("; ".join(unmet))


def _timing(compiled: Compiled, inputs: Path | None, threads: int | None) -> Timing:
    from tilewright.reports.page import Timing
    from tilewright.timing.profile import typical_run

    feed = options.make_feed(StreamPlan(compiled.executable).fed, inputs, {})
    count = thread_count(threads)
    seconds = [0.0] * len(compiled.launched)
    for launch in typical_run(compiled.executable, feed, count):
        seconds[launch.number] += launch.end - launch.start
    return Timing(f"{options.describe(feed)} and threads={count}", seconds)


def _requirement(text: str) -> tuple[str, int]:
    from tilewright.reports.explain import RAISED

    parts = re.fullmatch(r"(\w+)=([0-9]{1,9})", text)
    if parts is None or parts[1] not in RAISED:
        raise Error(f"--require takes NAME=COUNT, not '{text}'; the names are {', '.join(RAISED)}")
    return parts[1], int(parts[2])


def _show(report: Report) -> None:
    say(f"Raised: {', '.join(f'{n} {name}' for name, n in report.raised.items()) or 'nothing'}")
    launches = Counter(kernel.name for kernel in report.kernels)
    say(f"{len(report.kernels)} launches of {len(launches)} kernels\n")
    first = {kernel.name: kernel for kernel in reversed(report.kernels)}
    show_table(
        ["kernel", " launches", "dtype", "FLOPs", "bytes", "nodes"],
        [
            (
                name,
                count,
                first[name].dtype,
                first[name].flops,
                first[name].bytes,
                name_some(first[name].sources),
            )
            for name, count in launches.items()
        ],
    )
    for remark in report.remarks:
        if (remark.pass_name, remark.status) == ("padding", "applied"):
            say(f"\n{remark.message[0].upper()}{remark.message[1:]}.")
    missed = [remark for remark in report.remarks if remark.status == "missed"]
    if missed:
        say("\nMissed:")
    for remark in missed:
        say_wrapped(f"{remark.pass_name}: {remark.message} ({name_some(remark.sources)})", indent=2)


@options.compiles()
def check(
    settings: Options,
    model: options.ModelPath,
    inputs: options.Inputs = None,
) -> None:
    """Compares each pass, then the generated code, with the interpreter in f64.

    With --precision, it gives that precision's error instead.
    """
    from tilewright.reports import check as checking

    program, context = options.read_program(model, settings)
    feed = options.make_feed(program.input_specs, inputs, {})
    say(f"Inputs: {options.describe(feed)}")
    if settings.precision != FULL_PRECISION:
        _show_accuracy(program, context, feed)
        return
    for step in checking.check(program, context, feed):
        if step.diverges:
            raise Error(f"{step.subject} diverges, by {step.error:.1e} of the largest value")
        say(f"{step.subject}: within {step.error:.1e}")


def _show_accuracy(program: Program, context: Context, feed: options.Arrays) -> None:
    from tilewright.reports.accuracy import effects, output_errors
    from tilewright.reports.probe import Probe

    program = dataclasses.replace(program, declared=None, pairs={})
    with working("Comparing with full precision"):
        outputs = output_errors(program, context, feed)
        products = sorted(effects(Probe(program, context, feed)), key=lambda x: -x[1])
    say("Errors against full precision, as a share of the L2 norm:\n")
    show_table(["output", " error"], [(name, f"{error:.1e}") for name, error in outputs.items()])
    say(f"\n{len(products)} products are narrow. What the worst do to the outputs, each alone:\n")
    rows = [(name_some(x.names), str(x.formats[x.bits]), f"{error:.1e}") for x, error in products]
    show_table(["nodes", "format", " error"], rows[:WORST_SHOWN])


class Stage(StrEnum):
    GRAPH = "graph"
    MLIR = "mlir"
    BUFFERS = "buffers"
    VECTOR = "vector"
    LEGAL = "legal"
    LLVM = "llvm"
    ASM = "asm"


@options.compiles(without="optimize")
def opt(
    settings: Options,
    model: options.ModelPath,
    passes: Annotated[str, Option(metavar="A,B", help="The passes to run, or `all`.")] = "",
    emit: Annotated[Stage, Option(help="The stage to print.")] = Stage.GRAPH,
    time: Annotated[bool, Option("--time", help="Compile, and print each stage's time.")] = False,
    target: options.Target = "host",
) -> None:
    """Prints a stage of the compiler.

    A graph and MLIR are printed after the given passes. Code follows those passes and the minimal
    pipeline's, or the whole pipeline if none are given. A .vec file of vector IR is legalized.
    """
    if model.suffix == ".vec":
        print(_vector_stage(model, emit, target))
        return
    if time:
        if passes or emit is not Stage.GRAPH:
            raise Error("--time runs the whole compiler, so it takes neither --passes nor --emit")
        _show_times(model, settings)
        return
    from tilewright.bufferize.printer import format_schedule
    from tilewright.frontends.mlir.writer import format_mlir
    from tilewright.ir.printer import format_graph
    from tilewright.pipeline import PASSES, Compiled, pass_names, run_passes
    from tilewright.vector.printer import format_module

    is_code = emit not in (Stage.GRAPH, Stage.MLIR)
    names = [name.strip() for name in passes.split(",") if name.strip()]
    if names == ["all"] or (is_code and not names):
        names = list(PASSES)
    if unknown := [name for name in names if name not in PASSES]:
        raise Error(f"there is no pass '{unknown[0]}': use {', '.join(PASSES)}")
    on_kernels = _after_tokenize(list(PASSES))
    if (later := _after_tokenize(names)) != [name for name in on_kernels if name in later]:
        raise Error(f"no pass can follow tokenize, except {' and then '.join(on_kernels)}")
    if is_code and "tokenize" not in names:
        names += pass_names(optimize=False)
    program, context = options.read_program(model, settings)
    run_passes(program, context, names)
    if emit is Stage.GRAPH:
        say(format_graph(program.graph, sources=True))
    elif emit is Stage.MLIR:
        print(format_mlir(program))
    else:
        compiled = Compiled(program, context)
        if emit is Stage.BUFFERS:
            say(format_schedule(compiled.schedule))
        elif emit in (Stage.VECTOR, Stage.LEGAL):
            print(format_module(compiled.module if emit is Stage.VECTOR else compiled.legal))
        else:
            print(compiled.llvm if emit is Stage.LLVM else compiled.assembly)


def _show_times(model: Path, settings: Options) -> None:
    with recorded_laps() as laps:
        with timed("import"):
            from tilewright.pipeline import lower
        with timed("read"):
            program, context = options.read_program(model, settings)
        executable = lower(program, context).executable
    stages: dict[str, list[Lap]] = {}
    for lap in laps:
        stages.setdefault(lap.stage, []).append(lap)

    def row(stage: str, laps: list[Lap]) -> tuple[object, ...]:
        worst = max(laps, key=lambda lap: lap.seconds)
        longest = worst.subject and f"{worst.subject}, {1e3 * worst.seconds:.0f} ms"
        return stage, len(laps), f"{1e3 * sum(lap.seconds for lap in laps):.0f}", longest

    show_table(["stage", " times", " CPU ms", "longest"], [row(*x) for x in stages.items()])
    total = sum(lap.seconds for lap in laps)
    say(f"\n{total:.2f} CPU seconds for {len(executable.objects)} units")


def _vector_stage(path: Path, emit: Stage, target_name: str) -> str:
    from tilewright.targets import find_target
    from tilewright.vector.lowering import lower_module
    from tilewright.vector.parser import parse_module
    from tilewright.vector.printer import format_module
    from tilewright.vector.verifier import MalformedFunctionError

    if emit not in (Stage.GRAPH, Stage.VECTOR, Stage.LEGAL):
        raise Error(f"{path} holds vector IR, of which --emit takes `vector` or `legal`")
    target = find_target(target_name)
    try:
        module = parse_module(path.read_text("utf-8-sig"), str(path), "sme" in target.features)
        return format_module(module if emit is Stage.VECTOR else lower_module(module, target))
    except (OSError, UnicodeDecodeError, MalformedFunctionError, UnsupportedError) as error:
        raise Error(f"{path}: {error}") from None


def _after_tokenize(names: list[str]) -> list[str]:
    return names[names.index("tokenize") + 1 :] if "tokenize" in names else []
