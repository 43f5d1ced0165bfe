"""Simulate the benchmark's models on many cores, as `tilewright bench --simulate` does for one.

python -m benchmarks.many_cores [ROW ...] [--cores N] [--limits N]

A row is a model, a shape and perhaps a precision, such as minilm:1x128:8.
"""

import argparse
import statistics
from pathlib import Path

import tilewright
from benchmarks.feeds import make_feed
from benchmarks.fetch_models import DEFAULT_FOLDER, fetch
from tilewright.timing.simulation import RUNS, limiting_kernels, simulate

ROWS = [
    *("minilm:1x128", "minilm:1x128:8", "bert:1x128", "whisper:1x80x3000"),
    *("resnet50:1x3x224x224", "mobilenet:1x3x224x224", "yolo:1x3x640x640", "unet:1x3x256x256"),
    "piper:1x100",
]


def load(row, models):
    """The row's code, and its feed."""
    name, sizes, *bits = row.split(":")
    model = tilewright.compile(fetch(name, models), precision=int(*bits) if bits else None)
    inputs = {spec.name: spec for spec in model.inputs}
    feed = make_feed(name, inputs, tuple(map(int, sizes.split("x"))))
    return model._executable, feed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", default=ROWS)
    parser.add_argument("--cores", type=int, default=32)
    parser.add_argument("--runs", type=int, default=RUNS)
    parser.add_argument("--limits", type=int, default=0, help="kernels to list for each row")
    parser.add_argument("--models", type=Path, default=DEFAULT_FOLDER)
    arguments, usages = parser.parse_args(), []
    print("| row | ms | cores used | in launches | added work | speed-up | barriers | with them |")
    print("|---" * 8 + "|")
    for row in arguments.rows:
        executable, feed = load(row, arguments.models)
        run = simulate(executable, feed, arguments.cores, arguments.runs)
        usages.append((run.usage, run.usage_in_launches))
        print(
            f"| {row} | {run.alone * 1e3:.1f} | {run.usage:.1%} | {run.usage_in_launches:.1%} "
            f"| {run.added_work:.1%} | {run.alone / run.seconds:.1f}× | {run.barriers} "
            f"| {run.alone / run.seconds_with_barriers:.1f}× |",
            flush=True,
        )
        for x in limiting_kernels(executable, run)[: arguments.limits]:
            cut = f"{x.launches} × {x.tasks} tasks on {x.threads} threads"
            print(f"    {x.idle / run.seconds:.1%} lost: {x.name}, {cut}, {x.seconds * 1e6:.0f} µs")
    for label, shares in zip(
        ("\nCores used", "In launches"), zip(*usages, strict=True), strict=True
    ):
        print(f"{label}: {statistics.geometric_mean(shares):.1%}, at worst {min(shares):.1%}")


if __name__ == "__main__":
    main()
