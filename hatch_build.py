"""Puts the routines of `tilewright.ahead` into the package as it is built.

They are compiled for this machine, or for the targets in TILEWRIGHT_AHEAD, such as
"x86-64-avx2-linux aarch64-neon+dotprod+i8mm-macos". An empty value builds none.
"""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NEEDED = ("llvmlite", "ml-dtypes", "ml_dtypes", "numpy", "platformdirs")


class Hook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [x for x in self.metadata.core.dependencies if x.startswith(NEEDED)]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        source = Path(self.root, "src").resolve()
        sys.path.insert(0, str(source))
        from tilewright import UnsupportedError
        from tilewright.ahead import write_library
        from tilewright.codegen.shelf import LIBRARIES
        from tilewright.targets import find_target

        self._temporary = tempfile.TemporaryDirectory()
        is_editable = version == "editable"
        for name in os.environ.get("TILEWRIGHT_AHEAD", "host").split():
            with suppress(*[UnsupportedError] * (name == "host")):  # It may still cross-compile.
                folder = LIBRARIES if is_editable else Path(self._temporary.name)
                path = write_library(folder, find_target(name))
                if not is_editable:
                    place = LIBRARIES.relative_to(source) / path.name
                    build_data["force_include"][str(path)] = place.as_posix()

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._temporary.cleanup()
