"""The C interface of a model: its header, its weights file, and the runtime behind the header."""

import ctypes
import json
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from itertools import accumulate
from string import Template

import numpy as np

from tilewright.errors import Error
from tilewright.runtime import abi, cpu
from tilewright.runtime.executable import Executable, TensorSpec
from tilewright.runtime.files import Chunk
from tilewright.runtime.native.streams import NativeStream
from tilewright.runtime.plan import StreamPlan
from tilewright.runtime.saved import WeightsArea
from tilewright.runtimegen import c_runtime
from tilewright.runtimegen.c_api import Exported, TargetCode

_PLATFORMS = {triple: platform for platform, triple in cpu.TRIPLES.items()}
_PIECE = 1 << 20


def platform_of(executable: Executable) -> tuple[str, str]:
    """The architecture and the system."""
    return _PLATFORMS[executable.triple]


_LATER_DTYPES = {"float8_e8m0fnu"}
"""The header defines them apart, as the block that all headers share never changes."""


def read_part(file: str) -> str:
    return (resources.files("tilewright.shipping") / "c" / file).read_text("utf-8")


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise Error(f"the name {name!r} must be a letter followed by letters, digits or '_'")
    if name.partition("_")[0] in ("pthread", "timer"):
        raise Error(f"the name {name!r} would clash with functions of the C library")


def header(executable: Executable, name: str) -> str:
    codes = [item for item in abi.DTYPE_CODES.items() if item[0] not in _LATER_DTYPES]
    return Template(read_part("header.h")).substitute(
        name=name,
        triple=executable.triple,
        libraries="MinGW" if platform_of(executable)[1] == "windows" else "-lm -lpthread",
        features="\n// or else: ".join(" ".join(sorted(x.features)) for x in executable.by_target),
        inputs=_listing(executable.inputs),
        outputs=_listing(executable.outputs),
        input_count=len(executable.inputs),
        output_count=len(executable.outputs),
        dtypes=",\n".join(f"  TILEWRIGHT_{str(dtype).upper()} = {code}" for dtype, code in codes),
        max_rank=abi.MAX_RANK,
        streams=_streams(StreamPlan(executable), name) if executable.interface.state else "",
    )


def _streams(plan: StreamPlan, name: str) -> str:
    return Template(read_part("stream.h")).substitute(
        name=name,
        inputs=_listing(plan.fed),
        input_count=len(plan.fed),
        output_count=len(plan.results),
        private_words=ctypes.sizeof(NativeStream) // 8,
    )


def _listing(specs: Iterable[TensorSpec]) -> str:
    """Names are quoted in ASCII and never end a line, so none can get out of its comment."""
    lines = [
        f"//   {i}: {json.dumps(spec.name)} {spec.dtype} {json.dumps(spec.shape)}"
        for i, spec in enumerate(specs)
    ]
    return "\n".join(lines) or "//   none"


def _table_starts(executable: Executable) -> list[int]:
    """Where each target's constants start in the one table, and last where that ends."""
    lengths = (0 if x.takes_block else len(x.constants) for x in executable.by_target)
    return list(accumulate(lengths, initial=0))


def weights_file(executable: Executable) -> list[Chunk]:
    """The offset of each constant, the constants, and zeros up to the next multiple of 64, so that
    the file is never empty."""
    area, table = WeightsArea(), np.zeros(_table_starts(executable)[-1], "<i8")
    area.extent(table.view(np.uint8))
    constants = (x for code in executable.by_target for x in code.constants)
    table[:] = [area.extent(x)[0] for x in constants][: table.size]
    return [*area.chunks, bytes(abi.ALIGNMENT - area.size % abi.ALIGNMENT)]


def checksum(executable: Executable) -> tuple[int, int]:
    """Of the weights file: the sum of its 32-bit words, and the sum of its running values."""
    total, totals, rest = 0, 0, b""
    for chunk in weights_file(executable):
        for start in range(0, len(chunk), _PIECE):
            piece = rest + chunk[start : start + _PIECE]
            words = np.frombuffer(piece, "<u4", len(piece) // 4)
            totals += total * words.size + int(words.cumsum(dtype=np.uint64).sum())
            total, rest = total + int(words.sum(dtype=np.uint64)), piece[words.nbytes :]
    return total % 2**64, totals % 2**64


def runtime_source(executable: Executable, name: str, entries: Sequence[str]) -> str:
    """LLVM IR that defines the header's functions. `entries` has a symbol for each target."""
    starts, features = _table_starts(executable), (x.features for x in executable.by_target)
    model = Exported(
        targets=tuple(map(TargetCode, entries, features, starts)),
        input_count=len(executable.inputs),
        output_count=len(executable.outputs),
        constant_count=starts[-1],
        weights_bytes=sum(map(len, weights_file(executable))),
        checksum=checksum(executable),
        plan=StreamPlan(executable).data if executable.interface.state else None,
    )
    return c_runtime(*platform_of(executable), name, model)
