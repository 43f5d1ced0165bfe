"""The command line. Each command imports what it needs, so that `--help` is quick."""

import io
import sys
from typing import Annotated

import typer

from tilewright.cli import bench, chat, demo, inspecting, report, running, tuning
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
    report.report,
    inspecting.explain,
    inspecting.check,
    tuning.tune,
    inspecting.opt,
):
    app.command()(command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(*report.describe_machine(), sep="\n")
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
