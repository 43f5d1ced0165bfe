"""Runs every oneDNN Graph file under a folder as generated code, against the interpreter.

python -m benchmarks.onednn_graphs oneDNN/tests/benchdnn/inputs/graph

The files hold no data, so the inputs are made up. The exit status is 1 if any graph is wrong.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright.frontends.onednn import read
from tilewright.ir.dtypes import BOOL, FLOATS, MINIFLOATS, extremes
from tilewright.ir.interpreter import interpret
from tilewright.passes.context import Context
from tilewright.reports.check import TOLERANCE
from tilewright.reports.explain import lower_and_report
from tilewright.runtime.model import Model
from tilewright.targets import find_target

PERIOD = 1_000_003
"""Large inputs repeat after this many elements. It is prime, so no two rows are alike."""

MOST_FLIPPED = 1e-2
"""The share of an output that may differ, if a value within the graph is rounded to 8 bits."""


def made_up(rng, spec):
    """A lone number is a scale, a fill or a length, and is positive."""
    count = int(np.prod(spec.shape))
    drawn = min(count, PERIOD)
    if spec.dtype in FLOATS:
        values = rng.uniform(0.5, 1, 1) if count == 1 else rng.standard_normal(drawn) / 4 + 0.05
    else:
        low, high = (0, 1) if spec.dtype == BOOL else extremes(spec.dtype)
        values = rng.integers(max(low, -8), min(high, 8) + 1, drawn)
    return np.resize(values.astype(spec.dtype), spec.shape)


def shares_that_differ(actual, expected, tolerance):
    """The elements further off than `tolerance` times the largest: those that are the 8-bit
    neighbour of the right value, and the others."""
    neighbours = False
    if actual.itemsize == 1 and actual.dtype != BOOL:
        codes = np.int8 if actual.dtype == np.int8 else np.uint8
        neighbours = abs(actual.view(codes).astype(np.int16) - expected.view(codes)) == 1
    actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    off = ~np.isclose(actual, expected, rtol=0, atol=tolerance * largest, equal_nan=True)
    near = np.mean(off & neighbours)
    return near, off.mean() - near


def rounds_to_bytes(node):
    from_floats = any(x.dtype in FLOATS and x.dtype.itemsize > 1 for x in node.operands)
    return from_floats and node.dtype.itemsize == 1 and node.dtype != BOOL


def judge(path, most_elements, threads):
    """The verdict on one file, and its details."""
    try:
        program = read(path)
        nodes = program.graph.nodes()
        compiled, report = lower_and_report(program.copy(), Context(find_target("host")))
    except tw.Error as error:
        return "refused", str(error).removeprefix(f"{path}: ")
    raised = " ".join(f"{name}={count}" for name, count in report.raised.items())
    if max(node.type.count for node in nodes) > most_elements:
        return "compiled only", raised
    rng = np.random.default_rng(0)
    feed = {spec.name: made_up(rng, spec) for spec in program.input_specs}
    actual = Model(compiled.executable, threads).run(feed)
    floats = {node.dtype for node in nodes} & FLOATS - set(MINIFLOATS)
    tolerance = max([TOLERANCE, *(4 * float(ml_dtypes.finfo(dtype).eps) for dtype in floats)])
    requantizes = any(rounds_to_bytes(node) and node.users for node in nodes)
    # Between fused ops a narrow float may or may not be rounded, so either reading is right.
    for wide in (False, True):
        shares = [
            shares_that_differ(actual[name], expected.astype(actual[name].dtype), tolerance)
            for name, expected in interpret(program, feed, wide).items()
        ]
        near, far = np.max(shares, axis=0)
        details = f"{raised} ({near:.4%} one step off, {far:.4%} further)" if near + far else raised
        # An error within the tolerance can tip about that share of values over an 8-bit boundary.
        if near <= max(tolerance, MOST_FLIPPED) and far <= MOST_FLIPPED * requantizes:
            return "matched", details
    return "wrong", details


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="*", help="a pattern for the names of the files")
    parser.add_argument("--threads", type=int)
    parser.add_argument(
        "--most-elements",
        type=float,
        default=np.inf,
        help="only compile graphs with larger tensors",
    )
    arguments = parser.parse_args()
    counts = Counter()
    for path in sorted(arguments.folder.rglob(f"{arguments.only}.json")):
        verdict, details = judge(path, arguments.most_elements, arguments.threads)
        counts[verdict] += 1
        print(f"{verdict:13} {path.relative_to(arguments.folder)}  {details}", flush=True)
    print(", ".join(f"{n} {verdict}" for verdict, n in counts.most_common()) or "No files found")
    sys.exit(bool(counts["wrong"]) or not counts)


if __name__ == "__main__":
    main()
