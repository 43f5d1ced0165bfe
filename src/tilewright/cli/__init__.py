"""The command line. Each command imports what it needs, so that `--help` is quick."""

import io
import sys
from typing import Annotated

import typer

from tilewright.cli import bench, chat, demo, inspecting, running, tuning
from tilewright.cli.terminal import printable
from tilewright.errors import Error

app = typer.Typer(
    help="Compiles neural networks to native CPU code.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    chat.chat,
    running.run,
    running.compile,
    bench.bench,
    inspecting.explain,
    inspecting.check,
    tuning.tune,
    inspecting.opt,
):
    app.command()(command)


def _show_version(is_asked: bool) -> None:
    if not is_asked:
        return
    from importlib.metadata import version

    from llvmlite.binding import get_host_cpu_name

    from tilewright.runtime.threads import usable_cpus
    from tilewright.targets import find_target

    print(f"tilewright {version('tilewright')}, llvmlite {version('llvmlite')}")
    print(f"CPU: {get_host_cpu_name()}, {usable_cpus()} threads")
    print(f"Target: {find_target('host').name}")
    raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_show_version,
            is_eager=True,
            help="Print it, the CPU and the target.",
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe's encoding may lack a letter.
    try:
        app()
    except Error as error:
        sys.exit(f"error: {printable(str(error))}")
