"""This machine's limits, measured with generated loops."""

import ctypes
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from itertools import cycle

import numpy as np

from tilewright.codegen.llvm import write_llvm
from tilewright.codegen.machine import emit_object
from tilewright.ir.dtypes import F32
from tilewright.runtime.loader import Library
from tilewright.runtime.memory import Bytes, weights_buffer
from tilewright.targets import find_target
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import INDEX, POINTER, Module, Type, Value

SECONDS = 0.5
"""How long the threads work. It gives the system time to spread them over the cores."""

WINDOW = 0.003
"""In seconds. A limit is the most that all threads together finish within so long."""

_PIECE = 1 << 20
"""The bytes that one call reads."""


def peak_flops(threads: int) -> float:
    """f32 operations a second, from independent vector FMAs."""
    target = find_target("host")
    lanes, chains, trips = (
        target.lanes(F32),
        target.product_tile[0] * target.product_tile[1],
        12_000,
    )

    def advance(b: Builder, _: Value, totals: Values) -> Values:
        return [b.fma(total, total, total) for total in totals]

    return 2 * lanes * chains * trips * _calls_a_second(advance, chains, trips, 1, threads)


def peak_bandwidth(threads: int) -> float:
    """Bytes a second, read from more memory than a cache holds."""
    pieces, step = max(512 // threads, 16), 4 * find_target("host").vector_bytes

    def advance(b: Builder, trip: Value, totals: Values) -> Values:
        start = b.offset(b.arguments[0], trip * step)
        return [x + b.load(x.type, b.offset(start, i * step // 4)) for i, x in enumerate(totals)]

    return _PIECE * _calls_a_second(advance, 4, _PIECE // step, pieces, threads)


def best_rate(calls: Sequence[tuple[float, float]], window: float) -> float:
    """The most calls a second, from when each began and ended.

    Only whole calls count, so threads that take turns on one core never look like two cores.
    """
    starts, ends = np.array(sorted(calls)).T
    window = max(window, 8 * float(np.median(ends - starts)))
    lasts = np.searchsorted(starts, starts + window)
    counts = ((ends[i:last] <= starts[i] + window).sum() for i, last in enumerate(lasts))
    return int(max(counts)) / window


def _calls_a_second(
    advance: Callable[[Builder, Value, Values], Values],
    chains: int,
    trips: int,
    pieces: int,
    threads: int,
) -> float:
    """Each thread calls a short loop again and again, on its pieces of memory in turn."""
    target = find_target("host")
    module: Module = {}
    b = Builder(module, "measure", [POINTER, INDEX])
    b.function.exported = True
    memory, type = b.arguments[0], Type(F32, (target.lanes(F32),))
    zeros = [b.load(type, b.offset(memory, i * target.vector_bytes)) for i in range(chains)]
    totals = b.fold(0, b.arguments[1], 1, zeros, lambda trip, carried: advance(b, trip, carried))
    b.store(reduce(Value.__add__, totals), memory)
    b.finish()
    library = Library([emit_object([write_llvm(module)], target)], "measure")
    measure = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address)
    ready = threading.Barrier(threads)

    def work(buffer: Bytes) -> list[tuple[float, float]]:
        addresses = cycle(range(buffer.ctypes.data, buffer.ctypes.data + buffer.size, _PIECE))
        buffer.fill(0)
        ready.wait()
        calls, deadline = [], time.perf_counter() + SECONDS
        while (start := time.perf_counter()) < deadline:
            measure(next(addresses), trips)
            calls.append((start, time.perf_counter()))
        return calls

    buffers = [weights_buffer(pieces * _PIECE) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        return best_rate([call for calls in pool.map(work, buffers) for call in calls], WINDOW)
