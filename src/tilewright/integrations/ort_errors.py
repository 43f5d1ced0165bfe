"""Makes a session's errors ONNX Runtime's too, so that a program's `except` clauses still catch.

Each stays the `tilewright.Error` that it was. Where ONNX Runtime's own choice of class depends on
the operator, the error has all of them.
"""

import builtins
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tilewright.errors import Error, InputError, UnsupportedError
from tilewright.runtime.edges import PLAIN, Absent
from tilewright.runtime.executable import ANY_RANK, Interface, Port

NATIVE_MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"

_INNER_MODULES = ("tilewright.", "functools")

ErrorT = TypeVar("ErrorT", bound=Error)


def also(error: ErrorT, *names: str) -> ErrorT:
    """Gives `error` these classes too, of Python's or ONNX Runtime's.

    A program that has not imported ONNX Runtime cannot catch its classes, so those are left out.
    """
    known = {**vars(builtins), **getattr(sys.modules.get(NATIVE_MODULE), "__dict__", {})}
    if not isinstance(error, _Joined):
        classes = (known.get(name) for name in names)
        ours: type = type(error)
        error.__class__ = _joined(ours, *(x for x in classes if isinstance(x, type)))
    return error


class _Joined(Exception):
    def __reduce__(self) -> tuple[Any, ...]:
        ours, *theirs, _ = (x for x in type(self).__bases__ if x is not _Joined)
        return also, (ours(*self.args), *(x.__name__ for x in theirs))


@cache
def _joined(ours: type, *theirs: type) -> type:
    return type(ours.__name__, (ours, *theirs, _Joined, Exception), {"__module__": ours.__module__})


@contextmanager
def as_ours(subject: str) -> Iterator[None]:
    """For calls into ONNX Runtime, whose errors keep their class."""
    try:
        yield
    except Exception as error:
        name = type(error).__name__
        is_bad_call = type(error) in (TypeError, ValueError) or name == "InvalidArgument"
        if not (is_bad_call or type(error).__module__ == NATIVE_MODULE or name == "RuntimeError"):
            raise
        raise also((InputError if is_bad_call else Error)(f"{subject}: {error}"), name) from None


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """From the first caller outside the package, whose line is the one to change."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_INNER_MODULES):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, level)


def of_loading(error: Error, source: Any) -> Error:
    if not isinstance(source, str | bytes):
        return also(error, "TypeError")
    if isinstance(source, str) and not os.path.exists(source):
        return also(error, "NoSuchFile")
    if isinstance(error, UnsupportedError):
        return also(error, "NotImplemented", "InvalidGraph", "Fail")
    if NATIVE_MODULE in sys.modules and not _can_be_parsed(source):
        return also(error, "InvalidProtobuf")
    return also(error, "InvalidGraph", "InvalidArgument", "Fail")


def of_running(error: Error, interface: Interface, feed: object) -> Error:
    inputs = interface.inputs
    if not isinstance(error, InputError):
        return also(error, "Fail")
    if not isinstance(feed, Mapping):
        return also(error, "TypeError")
    if any(x.spec.name not in feed and not isinstance(x.edge, Absent) for x in inputs):
        return also(error, "ValueError")
    ports = {x.spec.name: x for x in (*inputs, *interface.initializers)}
    if any(name not in ports or _is_misfit(ports[name], x) for name, x in feed.items()):
        return also(error, "InvalidArgument")
    return also(error, "InvalidArgument", "Fail", "RuntimeException")


def _is_misfit(port: Port, value: object) -> bool:
    _, dtype, shape = port.spec
    if port.edge != PLAIN or not isinstance(value, np.ndarray):
        return False
    fixed = (n if isinstance(n, int) else m for n, m in zip(shape, value.shape, strict=False))
    fits = shape == ANY_RANK or (len(shape) == value.ndim and (*fixed,) == value.shape)
    return value.dtype != dtype or not fits


def _can_be_parsed(source: str | bytes) -> bool:
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    from tilewright.frontends import format_of

    if isinstance(source, str) and (format_of(source) != "onnx" or not os.path.isfile(source)):
        return os.path.isfile(source)
    with suppress(DecodeError, OSError):
        onnx.ModelProto.FromString(Path(source).read_bytes() if isinstance(source, str) else source)
        return True
    return False
