"""Builds a model's variants: code for a call that breaks what the code so far assumes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from tilewright.cache.models import ModelCache
from tilewright.cache.origin import Origin
from tilewright.errors import Error, InputError, UnsupportedError
from tilewright.options import Options
from tilewright.progress import LOGGER, compiling
from tilewright.runtime import cpu
from tilewright.runtime.executable import Compilation, Executable
from tilewright.runtime.guards import Guard, Request
from tilewright.runtime.sharing import joined

if TYPE_CHECKING:
    from tilewright.frontends.onnx import Reader
    from tilewright.ir.program import Program

MOST_REFUSALS = 16
"""So many calls that no code could be built for are remembered."""

SMALL_INPUT = 256
"""In bytes. Such an input may hold axes or sizes, so a refusal is remembered with its values."""


def generate(
    read: Callable[[], Program], options: Options, consume: bool = True, cache: bool = False
) -> Executable:
    """`read` is called once for each target. With `consume`, its programs lose their weights."""
    from tilewright.pipeline import lower_each

    return joined(x.executable for x in lower_each(read, options, cache, consume))


def settings_of(options: Options) -> str:
    """All that decides the code, but for the model."""
    features = sorted(cpu.host_choices()) if "host" in options.targets else ()
    host = cpu.host_architecture(), cpu.host_system(), features
    return repr((replace(options, data_folder=None), host))


class VariantBuilder:
    """A `runtime.variants.Build`. `open` gives a reader of the model as it was first compiled."""

    def __init__(
        self,
        label: str,
        open: Callable[[], Reader],
        fingerprint: bytes | None,
        options: Options,
        cache: ModelCache | None,
    ) -> None:
        self._label, self._open, self._fingerprint = label, open, fingerprint
        self._options, self._cache = options, cache
        self._refusals: dict[Hashable, str] = {}

    @classmethod
    def with_copy(cls, origin: Origin, options: Options, cache: ModelCache | None) -> Self:
        """For a model that always needs variants. It never looks at its files again."""
        from tilewright.frontends.onnx import Reader

        reader = Reader(deepcopy(origin.source), options, copy=True)
        fingerprint = origin.fingerprint_as_read(reader.data_files) if cache else None
        return cls(origin.label, lambda: reader, fingerprint, options, cache)

    @classmethod
    def rereading(
        cls,
        origin: Origin,
        fingerprint: bytes | None,
        versions: Mapping[str, object],
        options: Options,
        cache: ModelCache | None,
    ) -> Self:
        """Without a cache nothing has hashed the files, so their `versions` tell of a change."""
        source = origin.path or deepcopy(origin.source)  # The caller may edit a `ModelProto`.
        is_hashed = cache and (origin.path or (options.data_folder and origin.digest))

        def open() -> Reader:
            from tilewright.frontends.onnx import Reader

            again = Origin(source, options.data_folder) if is_hashed else None
            gone = Error(
                f"this call needs more code, but {origin.path or options.data_folder} has changed "
                "or is gone since the model was compiled: compile it again"
            )
            if (again and again.digest != origin.digest) or not (
                cache or origin.is_as_read(versions)
            ):
                raise gone
            reader = Reader(source, options)
            if again and (again.fingerprint_as_read(reader.data_files) or b"") != fingerprint:
                raise gone
            if not (cache or origin.is_as_read(versions)):
                raise gone
            return reader

        return cls(origin.label, open, fingerprint, options, cache)

    @property
    def data_files(self) -> Mapping[str, object]:
        return self._open().data_files

    def without_code(self, reason: str) -> Compilation:
        reader = self._open()
        return Compilation((), reader.declared_interface(), reader.metadata, reason)

    def __call__(self, call: Request, tried: Sequence[tuple[Executable, Guard]]) -> Executable:
        program = self._program(call, tried)
        reason = f"its code assumes that {tried[0][1]}" if tried else "it has no code yet"
        LOGGER.info("a call needs a variant of %s, as %s", self._label, reason)
        executable = self._executable(program, lambda: self._program(call, tried))
        for other, guard in tried[:1]:
            if other.interface.state != executable.interface.state:
                raise InputError(f"a stream's state needs it to be so that {guard}")
        return executable

    def _executable(self, program: Program, read_again: Callable[[], Program]) -> Executable:
        subject, unused = f"a variant of {self._label}", [program]

        def read() -> Program:
            return unused.pop() if unused else read_again()

        def compile() -> Executable:
            with compiling(subject):
                return generate(read, self._options, cache=self._cache is not None)

        if self._cache is None or self._fingerprint is None:
            return compile()
        settings = f"{settings_of(self._options)} {program.guards}"
        return self._cache.find_by_fingerprint(self._fingerprint, settings, subject, compile)

    def _program(self, call: Request, tried: Sequence[tuple[Executable, Guard]]) -> Program:
        failures = [(executable.guards, failed) for executable, failed in tried]
        arrays = call.arrays.values()
        seen = tuple((x.shape, x.nbytes <= SMALL_INPUT and x.tobytes()) for x in arrays)
        key = call.fed, seen, tuple(failures)
        if key not in self._refusals:
            reader = self._open()
            try:
                return reader.program(call, failures)
            except UnsupportedError:
                raise
            except Error as error:
                if len(self._refusals) == MOST_REFUSALS:
                    self._refusals.clear()
                self._refusals[key] = f"for these inputs, {error}"
        raise InputError(self._refusals[key])
