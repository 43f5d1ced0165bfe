"""`tilewright tune`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from tilewright.cli import options
from tilewright.cli.terminal import say
from tilewright.options import Options
from tilewright.runtime.files import write_atomically


@options.compiles(without="precision")
def tune(
    settings: Options,
    model: options.ModelPath,
    inputs: Annotated[
        list[Path], Option("--input", "-i", help="An .npz file of real inputs. Give several.")
    ],
    error: Annotated[float, Option(help="The budget for each output, in relative L2.")] = 0.02,
    output: Annotated[Path | None, Option("--output", "-o", help="The JSON file to write.")] = None,
    threads: options.Threads = None,
) -> None:
    """Finds a fast precision for each node within a budget of error, as JSON for --precision."""
    from tilewright.reports.tuning import search

    options.require_source(model)
    for path in inputs:
        options.refuse_overwriting(model, path, output)
    found = search(model, [*map(options.read_arrays, inputs)], error, settings, threads)
    text = json.dumps(found.precision, indent=2)
    if output:
        write_atomically(output, [f"{text}\n".encode()])
        say(f"Wrote {output}, whose worst error on these inputs is {max(found.errors):.1e}")
    else:
        print(text)
