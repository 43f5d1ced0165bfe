"""Generates text with SmolLM2-135M, which is compiled once for every prompt and every step.

    python examples/generate.py "The capital of France is"

The first run exports the model to ONNX with its past keys and values as inputs. That needs
`torch` and `transformers`, and takes a few minutes.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from platformdirs import user_cache_path
from tokenizers import Tokenizer

import tilewright as tw

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOME = user_cache_path("tilewright-models") / "smollm2-cache"
LAYERS, KEY_HEADS, HEAD_SIZE = 30, 3, 64
END_OF_TEXT = 2


def export(destination: Path) -> None:
    """`(input_ids, *past)` gives `(logits, *present)`, with the logits of the last token only."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(REPO, dtype=torch.float32)

        def forward(self, input_ids: Any, past: list[Any]) -> Any:
            cache: Any = DynamicCache(zip(past[::2], past[1::2], strict=True))
            logits = self.model(input_ids, past_key_values=cache, logits_to_keep=1).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    names = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
    past = [torch.zeros(2, KEY_HEADS, 5, HEAD_SIZE) for _ in names]
    torch.onnx.export(
        Step().eval(),
        (torch.arange(100, 108).reshape(2, 4), past),
        destination,
        input_names=["input_ids", *(f"past.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=({0: "batch", 1: "length"}, [{0: "batch", 2: "past"}] * len(names)),
        verbose=False,
    )


def model_path() -> Path:
    if not HOME.exists():
        HOME.parent.mkdir(parents=True, exist_ok=True)
        # An interrupted export must not look finished.
        with tempfile.TemporaryDirectory(dir=HOME.parent) as scratch:
            staged = Path(scratch, HOME.name)
            staged.mkdir()
            export(staged / "model.onnx")
            staged.rename(HOME)
    return HOME / "model.onnx"


def greedy_tokens(step: Callable[..., Any], prompt: Sequence[int]) -> Iterator[int]:
    """The likeliest token, again and again. The first step reads the prompt, with an empty past."""
    past = [np.zeros((1, KEY_HEADS, 0, HEAD_SIZE), np.float32)] * (2 * LAYERS)
    unread = list(prompt)
    while True:
        logits, *past = step(np.array([unread], np.int64), *past)
        unread = [int(logits[0, -1].argmax())]
        yield unread[0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Generates text with SmolLM2-135M.")
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to generate")
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json"))
    prompt = tokenizer.encode(arguments.prompt).ids
    if not prompt:
        parser.error("the prompt is empty")

    model = tw.compile(model_path())
    tokens = takewhile(lambda token: token != END_OF_TEXT, greedy_tokens(model, prompt))
    print(arguments.prompt + tokenizer.decode(list(islice(tokens, arguments.tokens))))


if __name__ == "__main__":
    main()
