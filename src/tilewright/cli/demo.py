"""`tilewright demo`."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING

import numpy as np

from tilewright.cli import options
from tilewright.cli.terminal import say
from tilewright.errors import Error
from tilewright.progress import working

if TYPE_CHECKING:
    from tilewright.ir.program import Program

LAYERS, HEADS, WIDTH, VOCABULARY = 4, 8, 256, 1000


def demo(threads: options.Threads = None) -> None:
    """Compiles a built-in transformer, checks it and times it."""
    from tilewright.ir.interpreter import interpret
    from tilewright.passes.context import Context
    from tilewright.reports.check import TOLERANCE, relative_error
    from tilewright.reports.explain import lower_and_report
    from tilewright.runtime.model import Model
    from tilewright.targets import find_target
    from tilewright.timing.contest import time_calls
    from tilewright.timing.profile import costs

    target, program, reference = find_target("host"), transformer(), transformer()
    say(f"A {LAYERS}-layer transformer, spelled out in {len(program.graph.nodes())} primitive ops.")
    start = time.perf_counter()
    with working("Compiling"):
        compiled, report = lower_and_report(program, Context(target))
        model = Model(compiled.executable, threads)
    say(f"Compiled once for {target.baseline} in {time.perf_counter() - start:.1f} s.")
    raised = ", ".join(f"{count} {name}" for name, count in report.raised.items())
    say(f"Raised {raised}; {len(report.kernels)} kernel launches remain.\n")
    for shape in [(1, 7), (1, 128), (4, 33)]:
        feed = {"ids": np.random.default_rng(0).integers(0, VOCABULARY, shape)}
        error = relative_error(model.run(feed)["hidden"], interpret(reference, feed)["hidden"])
        if error > TOLERANCE:
            raise Error(f"the result differs from the NumPy interpreter's by {error:.1e}")
        seconds = time_calls(lambda feed=feed: model.run(feed))  # type: ignore[misc]
        rate = sum(flops for flops, _ in costs(compiled, feed)) / seconds / 1e9
        timing = f"{seconds * 1e3:6.2f} ms, {rate:4.0f} GFLOP/s"
        say(f"{options.describe(feed):10} {timing}, within {error:.0e} of the NumPy interpreter")


def transformer(layers: int = LAYERS) -> Program:
    """An encoder with random weights, written the long way, as an old exporter would."""
    from tilewright.ir import functions as fn
    from tilewright.ir.builder import Builder
    from tilewright.ir.dtypes import F32, I64
    from tilewright.ir.graph import Node
    from tilewright.ir.program import Program
    from tilewright.ir.sizes import Symbol

    b, rng = Builder(), np.random.default_rng(0)
    tokens = (Symbol("batch"), Symbol("length"))

    def weights(*shape: int) -> Node:
        return b.constant(rng.standard_normal(shape) / math.sqrt(shape[0]), F32)

    def dense(x: Node, inputs: int, outputs: int) -> Node:
        return b.add(b.matmul(x, weights(inputs, outputs)), weights(outputs))

    def norm(x: Node) -> Node:
        centred = b.sub(x, b.mean(x, [-1], keep=True))
        variance = b.mean(b.apply(fn.POW, centred, 2), [-1], keep=True)
        return b.add(b.div(centred, b.apply(fn.SQRT, b.add(variance, 1e-5))), weights(WIDTH))

    def heads(x: Node, order: list[int]) -> Node:
        return b.transpose(
            b.reshape(dense(x, WIDTH, WIDTH), [*tokens, HEADS, WIDTH // HEADS]), order
        )

    def attend(x: Node) -> Node:
        scores = b.div(
            b.matmul(heads(x, [0, 2, 1, 3]), heads(x, [0, 2, 3, 1])), math.sqrt(WIDTH // HEADS)
        )
        powers = b.apply(
            fn.EXP, b.sub(scores, b.reduce(fn.Combiner.MAXIMUM, scores, [-1], keep=True))
        )
        mixed = b.matmul(b.div(powers, b.sum(powers, [-1], keep=True)), heads(x, [0, 2, 1, 3]))
        return dense(b.reshape(b.transpose(mixed, [0, 2, 1, 3]), [*tokens, WIDTH]), WIDTH, WIDTH)

    def feed_forward(x: Node) -> Node:
        x = dense(x, WIDTH, 4 * WIDTH)
        x = b.mul(b.mul(x, b.add(b.apply(fn.ERF, b.div(x, math.sqrt(2))), 1)), 0.5)
        return dense(x, 4 * WIDTH, WIDTH)

    ids = b.input(I64, tokens)
    x = norm(b.take(weights(VOCABULARY, WIDTH), ids, 0))
    for _ in range(layers):
        x = norm(b.add(x, attend(x)))
        x = norm(b.add(x, feed_forward(x)))
    return Program(b.finish(x), {"ids": ids.type}, ["hidden"])
