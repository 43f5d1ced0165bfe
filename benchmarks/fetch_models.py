"""Download or export the benchmark models into a folder outside the repository.

python -m benchmarks.fetch_models [NAME ...] [--models DIR]
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

DEFAULT_FOLDER = user_cache_path("tilewright-models")
CLASSIFIER = "AutoModelForImageClassification"


def download(repo: str, file: str, destination: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repo, file), destination)


def pretrained(repo: str, loader: str) -> Any:
    import torch
    import transformers

    return getattr(transformers, loader).from_pretrained(repo, dtype=torch.float32)


def export(model: Any, examples: dict[str, Any], sizes: dict[int, str], destination: Path) -> None:
    """Export the model's first output. `sizes` names the dynamic axes of every input."""
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            return self.model(**dict(zip(examples, inputs, strict=True)))[0]

    torch.onnx.export(
        FirstOutput().eval(),
        tuple(examples.values()),
        destination,
        dynamic_shapes=((sizes,) * len(examples),),
        input_names=list(examples),
        output_names=["output"],
    )


def export_text_model(repo: str, loader: str, destination: Path) -> None:
    """Export with a dynamic batch and length, and no key-value cache."""
    import torch

    model = pretrained(repo, loader)
    model.config.use_cache = False
    ids = torch.arange(100, 118).reshape(2, 9)
    mask = torch.ones_like(ids)
    mask[1, 6:] = 0
    examples = {"input_ids": ids, "attention_mask": mask}
    export(model, examples, {0: "batch", 1: "sequence"}, destination)


def export_image_model(repo: str, loader: str, destination: Path) -> None:
    """Export a model of 224x224 images, with a dynamic batch."""
    import torch

    model = pretrained(repo, loader)
    export(model, {"pixel_values": torch.zeros(2, 3, 224, 224)}, {0: "batch"}, destination)


def export_speech_encoder(repo: str, destination: Path) -> None:
    """Export the encoder of 30 seconds of mel spectrogram, with a dynamic batch."""
    import torch

    model = pretrained(repo, "AutoModel").get_encoder()
    export(model, {"input_features": torch.zeros(2, 80, 3000)}, {0: "batch"}, destination)


def export_family(name: str, destination: Path) -> None:
    from benchmarks import families

    families.export_family(name, destination)


MODELS: dict[str, Callable[[Path], None]] = {
    "minilm": partial(download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": partial(download, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "bert": partial(export_text_model, "google-bert/bert-base-uncased", "AutoModel"),
    "distilgpt2": partial(export_text_model, "distilbert/distilgpt2", "AutoModelForCausalLM"),
    "smollm2": partial(
        export_text_model, "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"
    ),
    "resnet50": partial(export_image_model, "microsoft/resnet-50", CLASSIFIER),
    "vit": partial(export_image_model, "google/vit-base-patch16-224", CLASSIFIER),
    "whisper": partial(export_speech_encoder, "openai/whisper-tiny"),
    "mpnet": partial(export_text_model, "sentence-transformers/all-mpnet-base-v2", "AutoModel"),
    "distilbert": partial(export_text_model, "distilbert/distilbert-base-uncased", "AutoModel"),
    "dinov2": partial(export_image_model, "facebook/dinov2-small", "AutoModel"),
    "piper": partial(
        download, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
    **{
        name: partial(export_family, name)
        for name in (
            *("mobilenet", "convnext", "swin", "wav2vec2", "yolo", "unet", "lstm"),
            *("mask2former", "encodec"),
        )
    },
}


def fetch(
    name: str,
    folder: Path = DEFAULT_FOLDER,
    make: Callable[[Path], None] | None = None,
    file: str = "model.onnx",
) -> Path:
    """The path of a model, made first if the folder lacks it. `make` is for one not in `MODELS`."""
    home = folder / name
    if not home.exists():
        folder.mkdir(parents=True, exist_ok=True)
        # An interrupted export must not look finished.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            staged = Path(scratch, name)
            staged.mkdir()
            (make or MODELS[name])(staged / file)
            try:
                staged.rename(home)
            except OSError:
                if not home.exists():  # Otherwise another process fetched it meanwhile.
                    raise
    return home / file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--models", type=Path, default=DEFAULT_FOLDER)
    arguments = parser.parse_args()
    for name in arguments.names or MODELS:
        print(fetch(name, arguments.models))


if __name__ == "__main__":
    main()
