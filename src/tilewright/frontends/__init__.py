"""Readers that turn a model into the graph IR. Each is imported when it is first needed."""

from __future__ import annotations

import operator
import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tilewright.errors import Error

if TYPE_CHECKING:
    from onnx import ModelProto

    from tilewright.frontends.signature import Shapes
    from tilewright.ir.program import Program

Source: TypeAlias = "str | os.PathLike[str] | bytes | ModelProto"

READERS = {".mlir": "mlir", ".json": "onednn"}
"""By the file's suffix. Anything else is ONNX."""


def check_options(source: object, shapes: object, function: object) -> dict[str, tuple[int, ...]]:
    """Refuses arguments of the wrong type, and gives `shapes` as plain integers."""
    if not isinstance(source, str | os.PathLike | bytes) and type(source).__name__ != "ModelProto":
        raise Error(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    if not isinstance(function, str | None):
        raise Error(f"function must be a name, not {function!r}")
    given: Any = {} if shapes is None else shapes
    try:
        return {name: tuple(map(operator.index, shape)) for name, shape in given.items()}
    except (AttributeError, TypeError):
        raise Error(
            f"shapes must map input names to sizes, as in {{'x': (1, 128)}}, not {shapes!r}"
        ) from None


def format_of(source: Source) -> str:
    suffix = Path(source).suffix.lower() if isinstance(source, str | os.PathLike) else ""
    return READERS.get(suffix, "onnx")


def read(source: Source, shapes: Shapes, function: str | None) -> Program:
    program: Program = import_module(f"{__name__}.{format_of(source)}").read(
        source, shapes, function
    )
    return program
