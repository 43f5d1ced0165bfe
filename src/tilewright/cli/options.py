"""The arguments that several commands take."""

from __future__ import annotations

import inspect
import io
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import numpy as np
from typer import Argument, Option

from tilewright.errors import Error
from tilewright.options import Options, StatePairs
from tilewright.runtime.executable import ANY_RANK, TensorSpec
from tilewright.runtime.files import read_file, write_atomically

if TYPE_CHECKING:
    from tilewright.ir.program import Program
    from tilewright.passes.context import Context

Arrays: TypeAlias = dict[str, np.ndarray[Any, Any]]
Command: TypeAlias = Callable[..., None]

ModelPath = Annotated[
    Path,
    Argument(metavar="MODEL", help="An .onnx, .pt2, .gguf, .mlir or .json file, or a folder."),
]
Target = Annotated[str, Option(help="host, or a name such as x86-64-avx2 or aarch64-sme-macos.")]
Targets = Annotated[
    list[str] | None,
    Option("--target", help="host, or a name such as x86-64-avx2. Give several, the best first."),
]
Threads = Annotated[int | None, Option(min=1, help="By default, one for each usable core.")]
Shapes = Annotated[
    list[str] | None, Option("--shape", metavar="NAME=1x128", help="Pins an input's shape.")
]
Function = Annotated[str | None, Option(help="Which function of an MLIR file.")]
Optimize = Annotated[bool, Option(help="Without it, nothing is raised or fused.")]
Precision = Annotated[
    str | None,
    Option(
        metavar="BITS|FILE",
        help="The bits that the operands of products need, such as 16 or 8, or JSON by node.",
    ),
]
Only = Annotated[
    list[str] | None, Option(metavar="NAME[INDEX]", help="An output to compute, and no others.")
]
State = Annotated[
    list[str] | None, Option(metavar="OUTPUT=INPUT", help="State that a stream keeps, or `auto`.")
]
Operators = Annotated[
    list[Path] | None,
    Option(metavar="FILE", help="An ONNX function as text, or an .onnx model that holds some."),
]
SkipPadding = Annotated[
    bool, Option("--skip-padding", help="Outputs hold zeros for masked tokens, which cost nothing.")
]
Strict = Annotated[bool, Option(help="Without it, sizes that share a name may differ.")]
Cache = Annotated[bool, Option(help="Use the compile cache.")]
Inputs = Annotated[
    Path | None, Option("--input", "-i", help="An .npz file with an array for each input.")
]

MADE_UP_SIZE = 1


def parse_shapes(texts: list[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts or ():
        parts = re.fullmatch(r"(.+)=((?:[0-9]{1,18}(?:x[0-9]{1,18})*)?)", text)
        if parts is None:
            raise Error(f"--shape takes NAME=SIZES, as in input_ids=1x128, not '{text}'")
        shapes[parts[1]] = tuple(int(size) for size in parts[2].split("x") if size)
    return shapes


def parse_state(texts: list[str] | None) -> StatePairs | None:
    if texts == ["auto"]:
        return "auto"
    if odd := [text for text in texts or () if "=" not in text]:
        raise Error(f"--state takes 'auto' alone, or OUTPUT=INPUT, not '{odd[0]}'")
    return dict(text.split("=", 1) for text in texts) if texts else None


def parse_precision(text: str | None) -> Any:
    """A number, a JSON object, or a file that holds one."""
    if text is None:
        return None
    is_inline = re.fullmatch(r"[-+]?[0-9.]+|\s*\{.*", text, re.DOTALL)
    try:
        return json.loads(text if is_inline else Path(text).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise Error(f"--precision takes bits or a JSON file, not '{text}': {error}") from None


def read_functions(path: Path) -> list[object]:
    import onnx.parser
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        data = read_file(path)
        if path.suffix != ".onnx":
            return [onnx.parser.parse_function(data.decode())]
        if functions := onnx.ModelProto.FromString(data).functions:
            return list(functions)
    except (OSError, ValueError, DecodeError, onnx.parser.ParseError) as error:
        raise Error(f"--operators: {path} cannot be read: {error}") from None
    raise Error(f"--operators: {path} holds no function")


def settings(
    *,
    target: Target = "host",
    shape: Shapes = None,
    function: Function = None,
    optimize: Optimize = True,
    precision: Precision = None,
    only: Only = None,
    state: State = None,
    operators: Operators = None,
    skip_padding: SkipPadding = False,
    strict: Strict = True,
) -> Options:
    return Options.checked(
        target=",".join([target] if isinstance(target, str) else target or ["host"]).split(","),
        shapes=parse_shapes(shape),
        function=function,
        optimize=optimize,
        precision=parse_precision(precision),
        outputs=only or None,
        state=parse_state(state),
        strict=strict,
        skip_padding=skip_padding,
        operators=[x for path in operators or () for x in read_functions(path)],
    )


def compiles(without: str = "") -> Callable[[Command], Command]:
    """Gives a command the flags of `settings`, whose result it gets as its first argument.

    It may also declare one of them itself, to see it as it was typed.
    """

    def decorate(command: Command) -> Command:
        _, *own = inspect.signature(command, eval_str=True).parameters.values()
        shared = inspect.signature(settings, eval_str=True).parameters
        names = [x.name for x in own]
        added = [x for name, x in shared.items() if name not in (*names, without)]

        def run(*arguments: Any, **given: Any) -> None:
            chosen = settings(**{name: x for name, x in given.items() if name in shared})
            command(chosen, *arguments, **{name: x for name, x in given.items() if name in names})

        run.__name__, run.__doc__, run.__annotations__ = command.__name__, command.__doc__, {}
        vars(run)["__signature__"] = inspect.Signature([*own, *added])
        return run

    return decorate


def require_source(model: Path) -> None:
    if model.suffix == ".tw":
        raise Error(f"{model} is already compiled, and this needs the model's source")


def read_program(model: Path, options: Options) -> tuple[Program, Context]:
    from tilewright.frontends import read
    from tilewright.passes.context import Context

    require_source(model)
    context = Context.of(options)
    return read(model, options), context


def refuse_overwriting(model: Path, inputs: Path | None, *results: Path | None) -> None:
    """Refuses to write a result over anything that the command reads, under whatever name."""
    from tilewright.frontends import format_of

    existing = [path for path in results if path and os.path.exists(path)]
    read = {model: "the model", inputs: "the inputs"}
    if existing and model.suffix != ".tw" and format_of(model) == "onnx":
        from tilewright.frontends.onnx.files import data_files_of

        read |= dict.fromkeys(data_files_of(model), "the model's external data")
    elif existing and format_of(model) == "checkpoints":
        from tilewright.frontends import checkpoints

        read |= dict.fromkeys(checkpoints.data_files_of(model), "a part of the model")
    for result, (path, role) in product(existing, read.items()):
        if path and os.path.exists(path) and result.samefile(path):
            raise Error(f"{result} holds {role}, which writing to it would destroy")


def read_arrays(path: Path) -> Arrays:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise Error(f"{path} cannot be read as an .npz file: {error}") from None


def write_arrays(path: Path, arrays: Arrays) -> None:
    """As `np.savez` does, which cannot take an array named `file`."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray):
                raise Error(f"output '{name}' is no tensor, so an .npz file cannot hold it")
            array = array.astype(str) if array.dtype == object else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                # NumPy's format knows none of the narrow types, whose values f32 holds exactly.
                np.save(member, array.astype(np.float32) if array.dtype.isbuiltin == 2 else array)
    write_atomically(path, [content.getbuffer()])


def make_feed(
    specs: Iterable[TensorSpec], path: Path | None, shapes: Mapping[str, tuple[int, ...]]
) -> Arrays:
    """The arrays in a file, or made-up ones: random floats, and ones, which suit ids and masks."""
    from tilewright.ir.dtypes import FLOATS
    from tilewright.runtime.arrays import as_arrays, in_order

    specs = tuple(specs)
    if odd := [spec.name for spec in specs if spec.shape == ANY_RANK or spec.dtype == object]:
        raise Error(f"input '{odd[0]}' is no tensor of numbers with a rank: --shape may give one")
    if path:
        arrays = as_arrays(specs, in_order(specs, read_arrays(path)))
        return {spec.name: array for spec, array in zip(specs, arrays, strict=True)}
    named = {
        a: b for spec in specs for a, b in zip(spec.shape, shapes.get(spec.name, ()), strict=False)
    }
    rng, feed = np.random.default_rng(0), {}
    for name, dtype, declared in specs:
        sizes = [
            named.get(size, MADE_UP_SIZE) if isinstance(size, str) else size for size in declared
        ]
        shape = shapes.get(name, sizes)
        try:
            feed[name] = np.asarray(
                rng.standard_normal(shape) if dtype in FLOATS else np.ones(shape), dtype
            )
        except (MemoryError, ValueError):
            raise Error(f"there is no room for input '{name}' of shape {list(shape)}") from None
    return feed


def describe(feed: Arrays) -> str:
    return " ".join(f"{name}={'x'.join(map(str, array.shape))}" for name, array in feed.items())
