"""Times engines against each other.

Each engine has a process of its own, and they take short turns. So a noisy machine slows all of
them alike, and the spinning threads of one have gone to sleep before the next is timed.
"""

import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

import tilewright
from tilewright.errors import Error
from tilewright.ir.dtypes import Array

Feed: TypeAlias = Mapping[str, Array]
Runner: TypeAlias = Callable[[Feed], Sequence[Array]]

TURN = 0.25
PAUSE = 0.08
"""Seconds. ONNX Runtime's threads spin for about half this long after a run."""


def _tilewright(path: Path, threads: int, **options: Any) -> Runner:
    if path.suffix == ".tw":
        model = tilewright.load(path, threads=threads)
    else:
        model = tilewright.compile(path, threads=threads, **options)
    return lambda feed: list(model.run(feed).values())


def _onnxruntime(path: Path, threads: int) -> Runner:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feed: list(session.run(None, feed))


def _openvino(path: Path, threads: int, own_precision: bool = False) -> Runner:
    """With `own_precision` it chooses, which on some CPUs means bf16."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        **({} if own_precision else {"INFERENCE_PRECISION_HINT": "f32"}),
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


ENGINES: dict[str, Callable[..., Runner]] = {
    "tilewright": _tilewright,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
}


@dataclass(frozen=True)
class Entrant:
    engine: str
    options: Mapping[str, Any] = field(default_factory=dict)
    path: Path | None = None
    """Its own form of the model, such as a quantised one."""


@dataclass(frozen=True)
class Timing:
    outputs: Sequence[Array]
    first_result: float
    """Seconds from opening the model to its first result."""
    rounds: list[float]
    """The median seconds of a call, in each round."""

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    def speed_against(self, other: "Timing") -> float:
        """How many times faster this is, from pairs of neighbouring turns."""
        return statistics.median(b / a for a, b in zip(self.rounds, other.rounds, strict=True))


def time_calls(call: Callable[[], object], seconds: float = TURN) -> float:
    """The median time of at least three calls."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


_call: list[Callable[[], Sequence[Array]]] = []
"""In an engine's process, its model applied to the feed."""


def _open(entrant: Entrant, path: Path, threads: int, feed: Feed) -> tuple[Sequence[Array], float]:
    start = time.perf_counter()
    try:
        run = ENGINES[entrant.engine](entrant.path or path, threads, **entrant.options)
        outputs = run(feed)
    except Error:
        raise
    except Exception as error:
        raise Error(f"{entrant.engine} cannot run {path}: {error}") from None
    _call.append(lambda: run(feed))
    return outputs, time.perf_counter() - start


def _start(
    process: ProcessPoolExecutor, entrant: Entrant, path: Path, threads: int, feed: Feed
) -> Timing:
    try:
        return Timing(*process.submit(_open, entrant, path, threads, feed).result(), [])
    except BrokenExecutor:
        raise Error(f"{entrant.engine} crashed on {path}") from None


def _take_turn() -> float:
    return time_calls(_call[0])


def contest(
    entrants: Sequence[Entrant],
    path: Path,
    feed: Feed,
    threads: int,
    rounds: int,
    on_failure: Callable[[Entrant, Error], None] | None = None,
) -> list[Timing]:
    """With `on_failure`, an entrant that cannot run the model is left out, and the rest go on."""
    for entrant in entrants:
        if entrant.engine not in ENGINES:
            raise Error(f"unknown engine '{entrant.engine}': use {', '.join(ENGINES)}")
        if find_spec(entrant.engine) is None:
            raise Error(f"{entrant.engine} is not installed")
    with ExitStack() as stack:
        fresh = multiprocessing.get_context("spawn")
        turns = []
        for entrant in entrants:
            process = stack.enter_context(ProcessPoolExecutor(1, fresh))
            try:
                turns.append((process, _start(process, entrant, path, threads, feed)))
            except Error as error:
                if on_failure is None:
                    raise
                on_failure(entrant, error)
        for number in range(rounds):
            for process, timing in turns[:: -1 if number % 2 else 1]:
                time.sleep(PAUSE * (len(turns) > 1))
                timing.rounds.append(process.submit(_take_turn).result())
    return [timing for _, timing in turns]
