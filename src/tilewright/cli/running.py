"""`tilewright run` and `tilewright compile`."""

from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from tilewright.cli import options
from tilewright.cli.terminal import say
from tilewright.errors import Error
from tilewright.options import Options
from tilewright.progress import working
from tilewright.runtime.files import checked_path


@options.compiles()
def run(
    settings: Options,
    model: options.ModelPath,
    inputs: options.Inputs = None,
    output: Annotated[Path | None, Option("--output", "-o", help="The .npz file to write.")] = None,
    emulator: Annotated[
        str | None, Option(help="A command that runs the target's programs.")
    ] = None,
    threads: options.Threads = None,
    precision: options.Precision = None,
    cache: options.Cache = True,
    mapped: Annotated[
        bool, Option("--mapped", help="Share the weights' file, which nothing may then write to.")
    ] = False,
) -> None:
    """Runs a model, or a saved .tw file."""
    from tilewright.compiler import compile_source
    from tilewright.runtime import saved
    from tilewright.runtime.model import Model

    options.refuse_overwriting(model, inputs, output)
    feed = options.read_arrays(inputs) if inputs else {}
    if model.suffix == ".tw":
        if settings != Options() or precision is not None:
            raise Error(f"{model} is already compiled, so it takes no options of the compiler")
        compiled = Model(saved.read(checked_path(model, "a saved model"), mapped), threads)
    else:
        compiled = compile_source(model, settings, threads, cache, mapped)
    if emulator:
        from tilewright.shipping.emulation import EmulatedModel

        results = EmulatedModel(compiled._executable).run(feed, emulator, threads)
    else:
        results = compiled.run(feed)
    if output:
        options.write_arrays(output, results)
    for name, array in results.items():
        kind = f" {array.dtype} {list(array.shape)}" if isinstance(array, np.ndarray) else ""
        say(f"{name}:{kind}" + ("" if output else f"\n{array}"))


@options.compiles()
def compile(
    settings: Options,
    model: options.ModelPath,
    output: Annotated[Path | None, Option("--output", "-o", help="The .tw file to write.")] = None,
    export: Annotated[
        Path | None, Option(help="A folder for an object file, a C header and the weights.")
    ] = None,
    name: Annotated[str, Option(help="The prefix of the export's files and symbols.")] = "model",
    target: options.Targets = None,
) -> None:
    """Compiles a model to a .tw file, or for a C program."""
    from tilewright.pipeline import lower_each
    from tilewright.runtime import saved
    from tilewright.runtime.sharing import joined
    from tilewright.shipping import export as c_export

    if not output and not export:
        raise Error("say where the result goes: -o FILE.tw, or --export DIR")
    exported = c_export.paths_of(export, name) if export else []
    options.refuse_overwriting(model, None, output, *exported)
    written = []
    with working(f"Compiling {model}"):
        each = list(lower_each(lambda: options.read_program(model, settings)[0], settings))
        if export:
            written += c_export.export(each, export, name)
        if output:
            saved.write(joined(x.executable for x in each), output)
            written.append(output)
    for path in written:
        say(f"wrote {path}")
