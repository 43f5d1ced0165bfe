"""`tilewright report`, and what `--version` says of the machine."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from tilewright.cli.terminal import say
from tilewright.errors import Error
from tilewright.progress import working
from tilewright.runtime.threads import thread_count, usable_cpus

LENGTH = 128


def report(
    threads: Annotated[
        list[int] | None, Option(min=1, help="A count to time. By default several, up to all.")
    ] = None,
    batch: Annotated[int, Option(min=1, max=64, help=f"Rows of {LENGTH} tokens in a call.")] = 2,
    rounds: Annotated[int, Option(min=1, help="How many turns each engine gets.")] = 4,
) -> None:
    """Times a built-in model beside any installed peer, for you to paste. It sends nothing."""
    from tilewright.timing.survey import survey

    cores = thread_count(None)
    counts = sorted({*map(thread_count, threads or [1, -(-cores // 4), -(-cores // 2), cores])})
    with working("Timing"), tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        rows = survey(Path(folder), (batch, LENGTH), counts, rounds)
    for line in describe_machine("onnxruntime", "openvino"):
        say(f"- {line}")
    say(f"\nMilliseconds for the demo's transformer on {batch}x{LENGTH} tokens:\n")
    table = [["engine", *(f"{n} thread{'s' * (n > 1)}" for n in counts), "error"]]
    for row in rows:
        times = (f"{row.seconds[n] * 1e3:.2f}" if n in row.seconds else "-" for n in counts)
        table.append([row.label, *times, f"{row.error:.0e}" if row.seconds else "-"])
    first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
    table.insert(1, ["-" * first, *(":".rjust(width, "-") for width in others)])
    for label, *cells in table:
        say(f"| {' | '.join([label.ljust(first), *map(str.rjust, cells, others)])} |")
    for row in rows:
        if row.fault:
            say(f"\n{row.label}: {row.fault}")
    if any(row.fault and row.is_ours for row in rows):
        raise Error("Tilewright failed on this machine: please report the lines above")


def describe_machine(*peers: str) -> Iterator[str]:
    from importlib.metadata import PackageNotFoundError, version

    from llvmlite.binding import get_host_cpu_name

    from tilewright.targets import find_target

    versions = []
    for package in ("tilewright", "llvmlite", *peers):
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    yield ", ".join(versions)
    yield f"CPU: {get_host_cpu_name()}, {usable_cpus()} threads"
    yield f"Target: {find_target('host').name}"
