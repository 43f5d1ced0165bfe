"""The JSON that oneDNN dumps, as ops and tensor descriptions whose fields have the right types.

Strides, layouts and engines are not read: arrays have the logical shape whatever their place in
memory.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.common.errors import located
from tilewright.ir.dtypes import BF16, BOOL, F16, F32, I8, I32, I64, U8, DType
from tilewright.ir.graph import expect
from tilewright.ir.sizes import MAX_SIZE
from tilewright.records import record
from tilewright.runtime.abi import MAX_RANK
from tilewright.runtime.files import read_file

T = TypeVar("T")

MAX_FILE_BYTES = 1 << 28
UNKNOWN = -(2**63)
"""An unknown size, or alone in a shape, an unknown rank."""

DTYPES: dict[str, DType] = {
    "f32": F32,
    "bf16": BF16,
    "f16": F16,
    "f8_e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8_e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "s64": I64,
    "s32": I32,
    "s8": I8,
    "u8": U8,
    "s4": np.dtype(ml_dtypes.int4),
    "u4": np.dtype(ml_dtypes.uint4),
    "boolean": BOOL,
}

_MODES_OF_16_BITS = ("f16", "bf16", "tf32", "any")
_JSON_TYPES = {dict: "an object", list: "a list", str: "a string", int: "an integer"}
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*+"?)|//.*|/\*(?s:.*?)(?:\*/|\Z)')


@record
class Tensor:
    """One description of a tensor. The file repeats it at every use."""

    id: int
    dtype: DType
    shape: tuple[int | None, ...] | None


@record
class Op:
    id: int
    name: str
    kind: str
    attributes: Mapping[str, object]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    def __str__(self) -> str:
        return f"op {self.id} '{self.name}' ({self.kind})"


@record
class Document:
    ops: tuple[Op, ...]
    input_ports: list[object]
    output_ports: list[object]
    """The ports only suggest an order: oneDNN's own files have wrong and repeated ones."""
    allows_16_bits: bool


def load(path: str | PathLike[str]) -> Document:
    top = _parse(path)
    with located(str(path)):
        expect(type(top) is dict and "graph" in top, "not a oneDNN graph: it has no 'graph' list")
        ops = tuple(_op(entry, place) for place, entry in enumerate(_field(top, "graph", list)))
        expect(len(ops) > 0, "the graph is empty")
        ((most_used, uses),) = Counter(op.id for op in ops).most_common(1)
        expect(uses == 1, f"{uses} ops have the id {most_used}")
        inputs, outputs = (_field(top, f"{x}_ports", list, []) for x in ("input", "output"))
        return Document(ops, inputs, outputs, top.get("fpmath_mode") in _MODES_OF_16_BITS)


def _parse(path: str | PathLike[str]) -> Any:
    try:
        size = Path(path).stat().st_size
        expect(size <= MAX_FILE_BYTES, f"{path}: it is larger than {MAX_FILE_BYTES} bytes")
        return json.loads(_without_comments(read_file(Path(path)).decode("utf-8-sig")))
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise Error(f"{path}:{error.lineno}:{error.colno}: not JSON: {error.msg}") from None
    except ValueError as error:
        raise Error(f"{path}: not JSON in UTF-8: {error}") from None
    except RecursionError:
        raise Error(f"{path}: its lists and objects are nested too deeply") from None


def _without_comments(text: str) -> str:
    """Everything else keeps its line and column."""
    return _STRING_OR_COMMENT.sub(lambda found: found[1] or re.sub(".", " ", found[0]), text)


def _field(holder: Any, key: str, kind: type[T], default: T | None = None) -> T:
    if type(holder) is not dict:
        raise Error(f"{holder!r:.40} is not an object")
    value = default if holder.get(key) is None else holder[key]
    expect(value is not None, f"'{key}' is missing")
    if type(value) is not kind:
        raise Error(f"'{key}' is {value!r:.40}, not {_JSON_TYPES[kind]}")
    return value


def _op(entry: object, place: int) -> Op:
    with located(f"entry {place} of the graph"):
        number, kind = _field(entry, "id", int), _field(entry, "kind", str)
    with located(f"op {number} ({kind})"):
        written = _field(entry, "attrs", dict, {})
        attributes = {name: _field(written, name, dict).get("value") for name in written}
        inputs, outputs = (
            tuple(map(_tensor, _field(entry, side, list))) for side in ("inputs", "outputs")
        )
        return Op(number, _field(entry, "name", str, "") or kind, kind, attributes, inputs, outputs)


def _tensor(entry: object) -> Tensor:
    number = _field(entry, "id", int)
    with located(f"tensor {number}"):
        dtype, shape = _field(entry, "dtype", str), _field(entry, "shape", list)
        if dtype not in DTYPES:
            raise UnsupportedError(f"its dtype '{dtype}' is not one of {', '.join(DTYPES)}")
        expect(len(shape) <= MAX_RANK, f"it has rank {len(shape)}, and the limit is {MAX_RANK}")
        return Tensor(number, DTYPES[dtype], None if shape == [UNKNOWN] else (*map(_size, shape),))


def _size(size: object) -> int | None:
    if type(size) is not int or not (size == UNKNOWN or -1 <= size <= MAX_SIZE):
        raise Error(f"{size!r:.40} is not a size from 0 to {MAX_SIZE}")
    return None if size < 0 else size
