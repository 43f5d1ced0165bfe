"""Readers that turn a model into the graph IR. Each is imported when it is first needed."""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, cast

from tilewright.errors import Error
from tilewright.options import ByNode, Options
from tilewright.runtime.files import checked_path

if TYPE_CHECKING:
    from onnx import ModelProto

    from tilewright.ir.program import Program

Source: TypeAlias = "str | os.PathLike[str] | bytes | ModelProto"

READERS = {".mlir": "mlir", ".json": "onednn", ".gguf": "checkpoints"}
"""By the file's suffix. A folder is a checkpoint too, and anything else is ONNX."""


def check_source(source: object) -> None:
    if isinstance(source, str | os.PathLike):
        checked_path(source, "a model")
    elif not isinstance(source, bytes) and type(source).__name__ != "ModelProto":
        raise Error(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")


def format_of(source: Source) -> str:
    if not isinstance(source, str | os.PathLike):
        return "onnx"
    is_folder = os.path.isdir(source)
    return "checkpoints" if is_folder else READERS.get(Path(source).suffix.lower(), "onnx")


def read(source: Source, options: Options | None = None) -> Program:
    from tilewright.frontends.outputs import with_outputs

    check_source(source)
    options, format = options or Options(), format_of(source)
    reader = import_module(f"{__name__}.{format}")
    if format == "onnx":  # Its inner values have names too, so it chooses outputs as it reads.
        return cast("Program", reader.Reader(source, options).program())
    program: Program
    if format == "checkpoints":
        program = reader.read(checked_path(source, "a model"), options)
    else:
        program = reader.read(source, options.shapes, options.function)
    if isinstance(options.precision, ByNode):
        options.precision.require_matches(x for y in program.graph.all_nodes() for x in y.sources)
    return program if format == "checkpoints" else with_outputs(program, options)
