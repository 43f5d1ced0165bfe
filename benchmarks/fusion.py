"""Find the kernels that take longer than their ops do with a kernel each.

python -m benchmarks.fusion [ROW ...] [--set NAME] [--threads N] [--runs N]

Both forms come from one graph, after every pass before tokenization, so only fusion differs.
The exit status is 1 if there are such kernels.
"""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.compare import SETS
from benchmarks.feeds import make_feed
from benchmarks.fetch_models import DEFAULT_FOLDER, fetch
from tilewright.frontends import read
from tilewright.ir import ops
from tilewright.passes.context import Context
from tilewright.pipeline import Compiled, pass_names, run_passes
from tilewright.runtime.model import Model
from tilewright.runtime.profile import profile
from tilewright.targets import find_target

SLOWER, LEAST_SHARE = 1.2, 0.002
"""A smaller factor, or a loss of less of the run, is noise."""

TAG = "\0"


def both_forms(program, context):
    """Each op gets a tag among its sources, by which its kernel is found in either form."""
    names = pass_names(optimize=True)
    run_passes(program, context, names[: names.index("tokenize")])
    for number, node in enumerate(program.graph.all_nodes()):
        if not isinstance(node.op, ops.View):
            node.sources = (*node.sources, f"{TAG}{number}")
    forms = []
    for optimize in (True, False):
        copy = program.copy()
        run_passes(copy, replace(context, optimize=optimize), ["tokenize"])
        forms.append(Compiled(copy, context))
    return forms


def seconds_by_launch(forms, feed, threads, runs):
    """For each form, the least over runs that alternate."""
    models = [Model(x.executable, threads) for x in forms]
    times = [np.zeros((runs, len(x.executable.launches))) for x in forms]
    for run in range(runs):
        for model, table in zip(models, times, strict=True):
            for launch in profile(model, feed):
                table[run, launch.number] += launch.end - launch.start
    return [table.min(axis=0) for table in times]


def losses(program, feed, context, threads, runs):
    """The time of a run, and by a kernel's ops: its time, that of its parts, and a node's name."""
    forms = both_forms(program, context)
    fused, apart = seconds_by_launch(forms, feed, threads, runs)
    kernels, parts = ([step.node for step in x.schedule.launches()] for x in forms)
    part_of = {name: i for i, x in enumerate(parts) for name in x.sources if name.startswith(TAG)}
    rows = {}
    for kernel, seconds in zip(kernels, fused, strict=True):
        own = {part_of[name] for name in kernel.sources if name in part_of}
        if len(own) > 1:
            work = (x.op for x in kernel.op.body.nodes() if x.operands)
            counts = Counter(getattr(x, "function", x).name for x in work)
            text = " ".join(name if n == 1 else f"{n}×{name}" for name, n in counts.items())
            row = rows.setdefault((text, kernel.op.results[0]), [0, 0, kernel.sources[0]])
            row[0] += seconds
            row[1] += apart[list(own)].sum()
    return fused.sum(), rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW")
    parser.add_argument("--set", default="first", choices=SETS, help="the rows, if none are given")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--target", default="host")
    parser.add_argument("--models", type=Path, default=DEFAULT_FOLDER)
    arguments = parser.parse_args()
    slow = 0
    for row in arguments.rows or SETS[arguments.set]:
        name, sizes = row.split(":")
        program = read(fetch(name, arguments.models))
        feed = make_feed(name, program.inputs, tuple(map(int, sizes.split("x"))))
        context = Context(find_target(arguments.target), cache=True)
        total, kernels = losses(program, feed, context, arguments.threads, arguments.runs)
        worst = max((fused / apart for fused, apart, _ in kernels.values() if apart), default=0)
        print(f"{row}: of {len(kernels)} fusions, the worst takes {worst:.2f}× its parts' time")
        for (text, type), (fused, apart, node) in kernels.items():
            if fused > SLOWER * apart and fused - apart > LEAST_SHARE * total:
                print(f"  {fused * 1e3:.2f} ms, apart {apart * 1e3:.2f}: {type}, {node}: {text}")
                slow += 1
    raise SystemExit(slow > 0)


if __name__ == "__main__":
    main()
