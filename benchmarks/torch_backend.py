"""Time eager PyTorch, Inductor and Tilewright on the same models, in alternating rounds.

python benchmarks/torch_backend.py [NAME ...] [--threads N] [--rounds N]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

ENGINES = {
    "eager": None,
    "inductor": {"backend": "inductor"},
    "tilewright": {"backend": "tilewright", "options": {"fallback": False}},
    "frozen": {"backend": "tilewright", "options": {"fallback": False, "freeze": True}},
}
ROUND_SECONDS = 0.5
PAUSE_SECONDS = 0.2
"""Lets one engine's threads stop spinning before the next engine is timed."""


def encoder_layer() -> tuple[Any, list[Any]]:
    layer = torch.nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
    return layer, [torch.randn(4, 128, 512)]


def minilm() -> tuple[Any, list[Any]]:
    ids = torch.randint(1000, 20000, (1, 128))
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return model, [ids, torch.ones_like(ids)]


def resnet50() -> tuple[Any, list[Any]]:
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return model, [torch.randn(1, 3, 224, 224)]


MODELS = {build.__name__: build for build in (encoder_layer, minilm, resnet50)}


def first_output(result: Any) -> Any:
    return result if isinstance(result, torch.Tensor) else result[0]


def time_round(run: Callable[..., Any], inputs: list[Any]) -> float:
    """The median seconds of a call."""
    time.sleep(PAUSE_SECONDS)
    times: list[float] = []
    while sum(times) < ROUND_SECONDS:
        start = time.perf_counter()
        run(*inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(name: str, engines: list[str], rounds: int) -> None:
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    expected = first_output(model.eval()(*inputs))
    runs = {x: model if x == "eager" else torch.compile(model, **ENGINES[x]) for x in engines}
    notes = {}
    for engine, run in runs.items():
        start = time.perf_counter()
        error = (first_output(run(*inputs)) - expected).abs().max() / expected.abs().max()
        notes[engine] = f"{time.perf_counter() - start:.1f} | {error:.0e}"
    timed = [{x: time_round(run, inputs) for x, run in runs.items()} for _ in range(rounds)]
    for engine in engines:
        times = sorted(1000 * seconds[engine] for seconds in timed)
        spread = f"{statistics.median(times):.2f} | {times[0]:.2f} to {times[-1]:.2f}"
        print(f"| {name} | {engine} | {spread} | {notes[engine]} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(MODELS):
        parser.error(f"there is no model {sorted(unknown)}")
    torch.set_num_threads(arguments.threads)
    print(f"PyTorch {torch.__version__}, {arguments.threads} threads\n")
    print("| Model | Engine | Median (ms) | Rounds (ms) | First call (s) | Relative error |")
    print("|---|---|---|---|---|---|")
    with torch.no_grad():
        for name in arguments.names or MODELS:
            measure(name, arguments.engines, arguments.rounds)


if __name__ == "__main__":
    main()
