"""Download or export the benchmark models into a folder outside the repository.

python benchmarks/fetch_models.py [NAME ...] [--models DIR]
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from platformdirs import user_cache_path

DEFAULT_FOLDER = user_cache_path("tilewright-models")


def download(repo: str, file: str, destination: Path) -> None:
    shutil.copyfile(hf_hub_download(repo, file), destination)


def export_text_model(repo: str, loader: str, destination: Path) -> None:
    """Export with a dynamic batch and length, and no key-value cache."""
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = getattr(transformers, loader).from_pretrained(repo, dtype=torch.float32)
            self.model.config.use_cache = False

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]

    ids = torch.arange(100, 118).reshape(2, 9)
    mask = torch.ones_like(ids)
    mask[1, 6:] = 0
    sizes = {0: "batch", 1: "sequence"}
    torch.onnx.export(
        FirstOutput().eval(),
        (ids, mask),
        destination,
        dynamic_shapes=(sizes, sizes),
        output_names=["output"],
    )


MODELS: dict[str, Callable[[Path], None]] = {
    "minilm": partial(download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "bert": partial(export_text_model, "google-bert/bert-base-uncased", "AutoModel"),
    "distilgpt2": partial(export_text_model, "distilbert/distilgpt2", "AutoModelForCausalLM"),
    "smollm2": partial(
        export_text_model, "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"
    ),
}


def fetch(name: str, folder: Path = DEFAULT_FOLDER) -> Path:
    """The path of a model, fetched first if the folder lacks it."""
    home = folder / name
    if not home.exists():
        folder.mkdir(parents=True, exist_ok=True)
        # An interrupted export must not look finished.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            staged = Path(scratch, name)
            staged.mkdir()
            MODELS[name](staged / "model.onnx")
            staged.rename(home)
    return home / "model.onnx"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--models", type=Path, default=DEFAULT_FOLDER)
    arguments = parser.parse_args()
    for name in arguments.names or MODELS:
        print(fetch(name, arguments.models))


if __name__ == "__main__":
    main()
