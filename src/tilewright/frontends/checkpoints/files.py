"""A checkpoint's files. They are read, as writing into a mapped file kills the process."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.frontends.data_folder import DataFolder
from tilewright.ir.graph import expect
from tilewright.runtime.files import open_regular, version_of

_LFS_POINTER = b"version https://git-lfs"


class Files:
    """They are known by their names within the model's folder."""

    def __init__(self, source: Path) -> None:
        self._folder = DataFolder.of(source)
        assert self._folder.model
        self.first = self._folder.model.name
        """The GGUF file, or a folder's configuration."""
        self.paths = {self.first: self._folder.model}
        self._versions: dict[str, object] = {self.first: version_of(self._folder.model)}

    @property
    def further(self) -> dict[str, object]:
        """As `Program.data_files`. That a file was missing matters too."""
        return {name: x for name, x in self._versions.items() if name != self.first}

    def has(self, name: str) -> bool:
        if name not in self.paths:
            self.paths[name] = self._folder.find(name)
            self._versions[name] = version_of(self.paths[name])
        return self._versions[name] is not None

    @contextmanager
    def open(self, name: str) -> Iterator[io.BufferedReader]:
        """All that is ever read from one file is of one version."""
        expect(self.has(name), f"{name!r} is missing")
        try:
            with open_regular(self.paths[name]) as file:
                is_real = not file.peek().startswith(_LFS_POINTER)
                expect(is_real, f"{name!r} is a Git LFS pointer: run `git lfs pull`")
                yield file
        except OSError as error:
            raise Error(f"{name!r} cannot be read: {error.strerror}") from None
        is_same = version_of(self.paths[name]) == self._versions[name]
        expect(is_same, f"{name!r} changed while it was being read")

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def json(self, name: str) -> dict[str, Any]:
        return json_object(self.read(name), repr(name))


def json_object(text: bytes, subject: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except ValueError as error:
        raise Error(f"{subject} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise Error(f"{subject} is not a JSON object")
    return content
