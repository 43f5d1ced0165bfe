"""What a model remembers of its source, so that `Model.export` can compile that for C.

A model's own code is many object files, and the export is one, with its own names.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.cache.origin import Origin
from tilewright.errors import Error
from tilewright.frontends import read
from tilewright.options import Options
from tilewright.progress import compiling
from tilewright.records import record
from tilewright.runtime.files import refuse_overwriting
from tilewright.runtime.shield import shielded

if TYPE_CHECKING:
    from tilewright.ir.program import Program
    from tilewright.pipeline import Compiled

MOST_KEPT = 16 << 20
"""In bytes. To keep a larger source in memory would double a model's size for a rare use."""


@record
class Provenance:
    """A `runtime.model.Source`."""

    lower: Callable[[], list[Compiled]]
    """For each target."""
    files: tuple[Path, ...] = ()

    @shielded()
    def export(self, folder: Path, name: str) -> list[Path]:
        from tilewright.shipping import export

        refuse_overwriting(export.paths_of(folder, name), self.files)
        with compiling("the C export"):
            return export.export(self.lower(), folder, name)


def provenance_of(
    origin: Origin,
    options: Options,
    data_files: Iterable[str],
    fingerprint: bytes | None,
    versions: Mapping[str, object],
) -> Provenance | None:
    """Without a `fingerprint`, the `versions` of the files tell of a change."""
    if origin.path:
        source: Path | bytes = origin.path.parent if origin.is_folder else origin.path
    elif isinstance(origin.source, bytes) and len(origin.source) <= MOST_KEPT:
        source = origin.source
    else:
        return None
    names = tuple(data_files)

    def require_unchanged(again: Origin) -> None:
        if not (
            again.fingerprint(names) == fingerprint if fingerprint else origin.is_as_read(versions)
        ):
            raise Error(
                f"the export reads {origin.label} again, which has changed or is gone since the "
                "model was compiled: compile it again"
            )

    def read_again() -> Program:
        require_unchanged(Origin(source))
        program = read(source, options)
        require_unchanged(Origin(source))
        return program

    def lower() -> list[Compiled]:
        from tilewright.pipeline import lower_each

        return list(lower_each(read_again, options))

    files = (origin.path, *(origin.path.parent / name for name in names)) if origin.path else ()
    return Provenance(lower, files)
