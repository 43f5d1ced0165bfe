"""The command line. Each command imports what it needs, so that `--help` is quick."""

import sys

import typer

from tilewright.cli import bench, demo, inspecting, running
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
    running.run,
    running.compile,
    bench.bench,
    inspecting.explain,
    inspecting.check,
    inspecting.opt,
):
    app.command()(command)


def main() -> None:
    try:
        app()
    except Error as error:
        sys.exit(f"error: {printable(str(error))}")
