"""Finds a language model on this machine, and downloads it first if it is on the hub."""

import glob
import os
import re
from pathlib import Path

from tilewright.errors import Error
from tilewright.frontends import format_of
from tilewright.runtime.files import checked_path

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(?::(.+\.gguf))?", re.ASCII)
_FOLDER = [
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


def local_path(source: str | os.PathLike[str]) -> Path:
    """A path that exists wins over the hub's name."""
    path = checked_path(source, "a language model")
    if os.path.exists(path):
        if format_of(path) != "checkpoints":
            raise Error(f"{path} is neither a .gguf file nor a Transformers folder")
        return path
    if not isinstance(source, str) or not (found := _HUB_NAME.fullmatch(source)):
        raise Error(f"there is no file or folder {path}")
    return _downloaded(found[1], found[2])


def _downloaded(repository: str, file: str | None) -> Path:
    from huggingface_hub import snapshot_download

    from tilewright.frontends.checkpoints.gguf import shard_names

    wanted = list(map(glob.escape, shard_names(file))) if file else _FOLDER
    try:
        folder = Path(snapshot_download(repository, allow_patterns=wanted))
    except Exception as error:  # The hub's errors and its HTTP client's have no base in common.
        problem = f"{repository} is no file or folder, and it cannot be downloaded"
        raise Error(f"{problem}: {error}") from error
    if file and not (folder / file).exists():
        raise Error(f"{repository} has no file {file}")
    if not file and not (folder / "config.json").exists():
        raise Error(f"{repository} has no config.json. Name a GGUF file as {repository}:FILE.gguf")
    return folder / (file or "")
