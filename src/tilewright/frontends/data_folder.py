"""The folder of the further files that a model names, and which files it may not name."""

import os
from pathlib import Path, PureWindowsPath
from typing import Self

from tilewright.errors import Error, UnsafeError
from tilewright.records import record


@record
class DataFolder:
    """A model may come from a stranger, and whatever file it names can end up in its outputs."""

    path: Path | None
    """None for a model that was given as bytes."""
    model: Path | None
    """For a model that is a folder, the file that describes it."""

    @classmethod
    def of(cls, source: object, chosen: str | None = None) -> Self:
        """The `chosen` folder, or else the model's own."""
        model = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
        if model and os.path.isdir(model):
            model /= "config.json"
        return cls(Path(chosen) if chosen else model and model.parent, model)

    def find(self, location: str) -> Path:
        """The file's path, with no links left in it. There may be no such file."""
        subject = f"its external data {location!r}"
        if not isinstance(location, str) or "\0" in location:
            raise Error(f"{subject} is not a path")
        written = PureWindowsPath(location)  # It knows both separators, and drives.
        if written.anchor:
            raise UnsafeError(f"{subject} is at an absolute path")
        if ".." in written.parts:
            raise UnsafeError(f"{subject} climbs out of the model's folder with '..'")
        if self.path is None:
            raise Error(f"{subject} can be found only if the model is given by its path")
        folder, found = _real(self.path), _real(self.path / location)
        beside_model = [_real(self.model).parent] if self.model else []
        if not any(map(found.is_relative_to, [folder, *beside_model, *_hub_blobs(folder)])):
            raise UnsafeError(
                f"{subject} is a link out of the model's folder, to {found}: "
                "if you trust it, put that file in the link's place"
            )
        return found


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _hub_blobs(folder: Path) -> list[Path]:
    """Hugging Face's cache links `models--a--b/snapshots/…` to `models--a--b/blobs/…`, and that may
    link to a `blobs` that all repositories share."""
    repositories = [x.parent for x in folder.parents if x.match("*--*/snapshots")]
    return [home / "blobs" for x in repositories for home in (x, x.parent)]
