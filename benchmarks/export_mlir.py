"""Export MiniLM as linalg on tensors with torch-mlir, beside a sample of what PyTorch computes.

python -m benchmarks.export_mlir [--models DIR] [--shape BATCH LENGTH]

Writes `minilm-mlir/model.mlir` and `sample.npz`. Needs torch, transformers and torch-mlir.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.fetch_models import DEFAULT_FOLDER

REPO = "sentence-transformers/all-MiniLM-L6-v2"


def export(folder: Path, batch: int, length: int) -> None:
    import torch
    import transformers
    from torch_mlir import fx

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(REPO, dtype=torch.float32)

        def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
            return self.model(input_ids, attention_mask, token_type_ids)[0]

    encoder = Encoder().eval()
    # torch-mlir finds constants in the state dict, which leaves out non-persistent buffers.
    for module in encoder.modules():
        module._non_persistent_buffers_set.clear()
    torch.manual_seed(0)
    ids = torch.randint(1000, 20000, (batch, length))
    mask = torch.ones_like(ids)
    mask[-1, length * 3 // 4 :] = 0
    inputs = (ids, mask, torch.zeros_like(ids))
    exported = fx.export_and_import(encoder, *inputs, output_type="linalg-on-tensors")
    (folder / "model.mlir").write_text(str(exported))
    with torch.no_grad():
        named = {f"arg{position}": x.numpy() for position, x in enumerate(inputs)}
        np.savez(folder / "sample.npz", **named, result0=encoder(*inputs).numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--shape", type=int, nargs=2, default=(1, 128), metavar=("BATCH", "LENGTH"))
    arguments = parser.parse_args()
    home = arguments.models / "minilm-mlir"
    home.mkdir(parents=True, exist_ok=True)
    # An interrupted export must not look finished.
    with tempfile.TemporaryDirectory(dir=home) as scratch:
        export(Path(scratch), *arguments.shape)
        for file in Path(scratch).iterdir():
            file.replace(home / file.name)
    print(home / "model.mlir")


if __name__ == "__main__":
    main()
