"""Readers that turn a model into the graph IR. Each is imported when it is first needed."""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from onnx import ModelProto

    from tilewright.frontends.signature import Shapes
    from tilewright.ir.program import Program

Source: TypeAlias = "str | os.PathLike[str] | bytes | ModelProto"

READERS = {".mlir": "mlir", ".json": "onednn"}
"""By the file's suffix. Anything else is ONNX."""


def format_of(source: Source) -> str:
    suffix = Path(source).suffix.lower() if isinstance(source, str | os.PathLike) else ""
    return READERS.get(suffix, "onnx")


def read(source: Source, shapes: Shapes, function: str | None) -> Program:
    program: Program = import_module(f"{__name__}.{format_of(source)}").read(
        source, shapes, function
    )
    return program
