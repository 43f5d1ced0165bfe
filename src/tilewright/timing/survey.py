"""Times the built-in model in each way that this machine can run it, and checks the answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import tilewright
from tilewright.errors import Error
from tilewright.frontends import read
from tilewright.ir.dtypes import Array
from tilewright.ir.interpreter import interpret
from tilewright.options import Options
from tilewright.progress import reached
from tilewright.reports.check import TOLERANCE, relative_error
from tilewright.runtime.files import write_atomically
from tilewright.targets import BASELINES, find_target
from tilewright.targets.fleet import runs_here
from tilewright.timing.contest import Entrant, contest
from tilewright.timing.sample import VOCABULARY, transformer

NARROW_TOLERANCE = 0.1
"""For 8 bits or bf16, which are off by about a fifth of it. A fault gives far more."""


@dataclass
class Row:
    """One engine with one setting."""

    label: str
    entrant: Entrant
    tolerance: float = TOLERANCE
    seconds: dict[int, float] = field(default_factory=dict)
    """By the number of threads."""
    answers: list[Array] = field(default_factory=list)
    error: float = 0
    fault: str = ""

    @property
    def is_ours(self) -> bool:
        return self.entrant.engine == "tilewright"

    def check(self, answer: Array, expected: Array) -> None:
        self.answers.append(answer)
        self.error = max(self.error, relative_error(answer, expected))
        if self.error > self.tolerance:
            self.fault = "its answer is wrong"
        elif self.is_ours and not np.array_equal(answer, self.answers[0]):
            self.fault = "its answer depends on the number of threads"


def survey(folder: Path, shape: Sequence[int], threads: Sequence[int], rounds: int) -> list[Row]:
    """An engine that fails keeps its row, with the cause, and the others go on."""
    source = folder / "transformer.onnx"
    write_atomically(source, [transformer().SerializeToString()], durable=False)
    feed = {"ids": np.random.default_rng(0).integers(0, VOCABULARY, shape)}
    expected = interpret(read(source, Options()), feed)["hidden"]
    rows = [*_our_rows(source), *_peers_rows()]

    def note_failure(entrant: Entrant, error: Error) -> None:
        (row,) = (x for x in rows if x.entrant is entrant)
        row.fault = str(error).replace(str(folder), "…")

    for count in threads:
        reached(f"{count} threads")
        entrants = [x.entrant for x in rows if not x.fault]
        timings = contest(entrants, source, feed, count, rounds, note_failure)
        for row, timing in zip([x for x in rows if not x.fault], timings, strict=True):
            row.seconds[count] = timing.seconds
            row.check(timing.outputs[0], expected)
    return rows


def _our_rows(source: Path) -> Iterator[Row]:
    """Other baselines too, which shows whether `host` chooses well."""
    host = find_target("host")
    others = [x for x in BASELINES if x != host.baseline and runs_here(find_target(x))]
    for target, precision in [("host", None), ("host", 8), *((x, None) for x in others)]:
        saved = source.with_name(f"{target}-{precision}.tw")
        tilewright.compile(source, target=target, precision=precision, cache=False).save(saved)
        setting = f"precision={precision}" if precision else f"target={target}"
        tolerance = NARROW_TOLERANCE if precision else TOLERANCE
        yield Row(f"tilewright, {setting}", Entrant("tilewright", path=saved), tolerance)


def _peers_rows() -> Iterator[Row]:
    if find_spec("onnxruntime"):
        yield Row("onnxruntime", Entrant("onnxruntime"))
    if find_spec("openvino"):
        yield Row("openvino, f32", Entrant("openvino"))
        entrant = Entrant("openvino", {"own_precision": True})
        yield Row("openvino, its default", entrant, NARROW_TOLERANCE)
