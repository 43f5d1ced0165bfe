"""Time Tilewright, ONNX Runtime and OpenVINO, a process each, in alternating rounds.

python -m benchmarks.compare [ROW ...] [--set NAME] [--precisions 16 8] [--threads N] [--rounds N]

A row is a model and a shape, such as minilm:1x128. Sizes stay dynamic, and the peers run in f32.
With a precision of 8, they also run their own int8 models.
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.charts import speed_against_error
from benchmarks.feeds import make_feed
from benchmarks.fetch_models import DEFAULT_FOLDER, fetch
from benchmarks.int8_peers import int8_model
from tilewright.frontends import read
from tilewright.ir.interpreter import interpret
from tilewright.reports.accuracy import l2_error
from tilewright.reports.check import relative_error
from tilewright.timing.contest import Entrant, contest

SETS = {
    "first": [
        *("minilm:1x16", "minilm:1x128", "minilm:1x512", "minilm:16x32", "minilm-int8:1x128"),
        *("bert:1x128", "distilgpt2:1x128", "smollm2:1x128"),
        *("vit:1x3x224x224", "whisper:1x80x3000", "resnet50:1x3x224x224"),
    ],
    "families": [
        *("mobilenet:1x3x224x224", "yolo:1x3x640x640", "unet:1x3x256x256"),
        *("convnext:1x3x224x224", "swin:1x3x224x224", "wav2vec2:1x48000"),
        *("lstm:1x64", "piper:1x100", "mask2former:1x3x384x384", "encodec:1x1x72000"),
    ],
    "narrow": [
        *("minilm:1x128", "bert:1x128", "whisper:1x80x3000"),
        *("resnet50:1x3x224x224", "mobilenet:1x3x224x224", "unet:1x3x256x256"),
    ],
    "untuned": [
        *("minilm:5x77", "bert:3x21", "distilgpt2:1x300", "resnet50:3x3x224x224"),
        *("mpnet:2x50", "distilbert:1x200", "dinov2:1x3x224x224"),
    ],
}
PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
OURS = "Tilewright"
OURS_AT_8 = f"{OURS} at 8"

# Rounding to 8 bits amplifies the last bit of a float, so no two engines agree closely.
TOLERANCE, QUANTISED_TOLERANCE = 1e-4, 0.1

# Its decoder rounds masks to booleans, so the last bit of a float changes a query or two.
OWN_TOLERANCES = {"mask2former": 1e-2}


class Result(NamedTuple):
    seconds: float
    speed: float
    """Against the faster of the peers."""
    error: float
    """The L2 distance from the first peer's outputs, over their length."""
    first_result: float
    int8_speed: float | None
    """Against the faster of the peers' int8 models."""


def entrants_of(arguments, feed):
    ours = {"target": arguments.target, "cache": False}
    if arguments.pinned:
        pinned = {**ours, "shapes": {name: array.shape for name, array in feed.items()}}
        return {OURS: Entrant("tilewright", ours), "pinned": Entrant("tilewright", pinned)}
    entrants = {
        OURS: Entrant("tilewright", ours),
        **{PEERS[x]: Entrant(x) for x in arguments.peers},
    }
    for bits in arguments.precisions:
        entrants[f"{OURS} at {bits}"] = Entrant("tilewright", {**ours, "precision": bits})
    if arguments.precisions and "openvino" in arguments.peers:
        entrants["OpenVINO's defaults"] = Entrant("openvino", {"own_precision": True})
    return entrants


def error_of(outputs, reference, measure=relative_error):
    """Of the floats. Indices such as those of NMS may differ where two scores nearly tie."""
    pairs = [(a, b) for a, b in zip(outputs, reference, strict=True) if b.dtype.kind == "f"]
    return max(measure(a, b) if a.shape == b.shape else np.inf for a, b in pairs)


def measure(row, arguments):
    """The results by entrant, and whether the model is quantised already."""
    name, sizes = row.split(":")
    path = fetch(name, arguments.models)
    program = read(path)
    shape = tuple(map(int, sizes.split("x")))
    feed = make_feed(name, program.inputs, shape)
    quantised = any(node.dtype == np.uint8 for node in program.graph.nodes())
    entrants = entrants_of(arguments, feed)
    for peer in arguments.peers if OURS_AT_8 in entrants and not quantised else ():
        own = int8_model(peer, name, program.inputs, shape, arguments.models)
        options = {"own_precision": True} if peer == "openvino" else {}
        entrants[f"{PEERS[peer]}'s int8"] = Entrant(peer, options, own)
    timings = contest([*entrants.values()], path, feed, arguments.threads, arguments.rounds)
    int8 = [x for entrant, x in zip(entrants.values(), timings, strict=True) if entrant.path]
    peers = timings[1 : 1 + (1 if arguments.pinned else len(arguments.peers))]
    results = {
        label: Result(
            timing.seconds,
            min(map(timing.speed_against, peers)),
            error_of(timing.outputs, peers[0].outputs, l2_error),
            timing.first_result,
            min(map(timing.speed_against, int8), default=None),
        )
        for label, timing in zip(entrants, timings, strict=True)
    }
    largest = error_of(timings[0].outputs, peers[0].outputs)
    if largest > (QUANTISED_TOLERANCE if quantised else OWN_TOLERANCES.get(name, TOLERANCE)):
        # Some models amplify rounding. Then f64 decides whether ours is any worse than theirs.
        exact = interpret(program, feed, wide=True).values()
        ours, theirs = (error_of(x.outputs, exact) for x in (timings[0], peers[0]))
        if ours > 3 * theirs:
            raise SystemExit(f"{row}: the error is {ours:.1e}, and the peer's only {theirs:.1e}")
    return results, quantised


def show(row, results, columns):
    """Returns the table's columns. A row whose own differ starts a new table."""
    cells = {"row": row}
    for label, result in results.items():
        cells[f"{label}, ms"] = f"{result.seconds * 1e3:.1f}"
        if label.startswith(OURS) or label.endswith("int8"):
            cells[f"{label}: speed, error"] = f"{result.speed:.2f}×, {result.error:.0e}"
        if label == OURS_AT_8 and result.int8_speed:
            cells["against the faster int8"] = f"{result.int8_speed:.2f}×"
    cells["first result, s"] = " / ".join(f"{x.first_result:.1f}" for x in results.values())
    if list(cells) != columns:
        print("\n|", " | ".join(cells), "|\n" + "|---" * len(cells) + "|")
    print("|", " | ".join(cells.values()), "|", flush=True)
    return list(cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW")
    parser.add_argument("--set", default="first", choices=SETS, help="the rows, if none are given")
    parser.add_argument("--precisions", nargs="+", type=int, default=[], metavar="BITS")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=PEERS)
    parser.add_argument("--pinned", action="store_true", help="compare with pinned sizes instead")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument("--target", default="host")
    parser.add_argument("--models", type=Path, default=DEFAULT_FOLDER)
    arguments = parser.parse_args()
    every, floats, columns = [], [], []
    for row in arguments.rows or SETS[arguments.set]:
        results, quantised = measure(row, arguments)
        columns = show(row, results, columns)
        every.append(results)
        floats += [] if quantised else [results]
    speeds = [results[OURS].speed for results in every]
    print(f"\nAll rows: {statistics.geometric_mean(speeds):.2f}×, lowest {min(speeds):.2f}×")
    points = {
        label: (
            max(results[label].error for results in floats),
            statistics.geometric_mean(results[label].speed for results in floats),
        )
        for label in (floats[0] if floats else ())
    }
    for label, (error, speed) in points.items():
        print(f"f32 rows, {label}: {speed:.2f}×, worst error {error:.1e}")
    if speeds := [results[OURS_AT_8].int8_speed for results in floats if OURS_AT_8 in results]:
        mean = statistics.geometric_mean(speeds)
        print(f"{OURS_AT_8}, against the faster int8 peer: {mean:.2f}×, lowest {min(speeds):.2f}×")
    if arguments.chart:
        arguments.chart.write_text(speed_against_error(points), "utf-8")


if __name__ == "__main__":
    main()
