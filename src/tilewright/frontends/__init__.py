"""Readers that turn a model into the graph IR. Each is imported when it is first needed."""

from __future__ import annotations

import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, cast

from tilewright.errors import Error
from tilewright.options import ByNode, Options
from tilewright.runtime.files import checked_path

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram

    from tilewright.ir.program import Program

Source: TypeAlias = "str | os.PathLike[str] | bytes | ModelProto | ExportedProgram"

_IN_MEMORY = ("ModelProto", "ExportedProgram")
EXPORTED = "torch.exported"
READERS = {".mlir": "mlir", ".json": "onednn", ".gguf": "checkpoints", ".pt2": EXPORTED}
"""By the file's suffix. A folder is a checkpoint too, and anything else is ONNX."""


def check_source(source: object) -> None:
    if isinstance(source, str | os.PathLike):
        checked_path(source, "a model")
    elif _is_module(source):
        raise Error(
            "a PyTorch module must be exported first, with example inputs: "
            "tw.compile(torch.export.export(module.eval(), (x,)))"
        )
    elif not isinstance(source, bytes) and type(source).__name__ not in _IN_MEMORY:
        raise Error(
            "a model is a path, bytes, an onnx.ModelProto or a torch.export.ExportedProgram, "
            f"not {type(source).__name__}"
        )


def _is_module(source: object) -> bool:
    """`isinstance`, without importing PyTorch."""
    return any(x.__module__ == "torch.nn.modules.module" for x in type(source).__mro__)


def format_of(source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        return EXPORTED if type(source).__name__ == "ExportedProgram" else "onnx"
    is_folder = os.path.isdir(source)
    return "checkpoints" if is_folder else READERS.get(Path(source).suffix.lower(), "onnx")


def read(source: Source, options: Options | None = None) -> Program:
    from tilewright.frontends.outputs import with_outputs

    check_source(source)
    options, format = options or Options(), format_of(source)
    if format == EXPORTED and not find_spec("torch"):
        raise Error(f"{source!s} can be read only with PyTorch: `pip install torch`")
    if options.operators and format != "onnx":
        raise Error("operators define ONNX nodes, and this is no ONNX model")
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
