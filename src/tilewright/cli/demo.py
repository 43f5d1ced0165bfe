"""`tilewright demo`."""

import time

import numpy as np

from tilewright.cli import options
from tilewright.cli.terminal import say
from tilewright.errors import Error
from tilewright.progress import working


def demo(threads: options.Threads = None) -> None:
    """Compiles a built-in transformer, checks it and times it."""
    from tilewright.frontends import read
    from tilewright.ir.interpreter import interpret
    from tilewright.options import Options
    from tilewright.passes.context import Context
    from tilewright.reports.check import TOLERANCE, relative_error
    from tilewright.reports.explain import lower_and_report
    from tilewright.runtime.model import Model
    from tilewright.targets import find_target
    from tilewright.timing.contest import time_calls
    from tilewright.timing.profile import costs
    from tilewright.timing.sample import LAYERS, VOCABULARY, transformer

    target, source = find_target("host"), transformer()
    program, reference = read(source, Options()), read(source, Options())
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
