"""Hands a valid model that cannot be compiled, whole, to ONNX Runtime."""

from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.errors import Error, FallbackWarning, InputError, OptionError, UnsupportedError
from tilewright.integrations.binding import OrtValue, contents_of
from tilewright.integrations.ort_errors import also, as_ours, warn
from tilewright.integrations.ort_options import HeldByOptions, as_native, data_folder_of, is_native
from tilewright.records import record
from tilewright.runtime.files import version_of


@cache
def their_session_class() -> Any:
    """`replace_onnxruntime` asks for it first. Raises `ImportError`."""
    from onnxruntime.capi import onnxruntime_inference_collection as home

    return home.InferenceSession


def is_their_method(name: str) -> bool:
    try:
        return not name.startswith("_") and callable(getattr(their_session_class(), name, None))
    except ImportError:
        return False


@record
class Spare:
    """What ONNX Runtime needs to open a session's model, should it come to that."""

    source: Any
    options: Any
    keywords: Mapping[str, Any]
    versions: Mapping[Path, object] = field(default_factory=dict)
    """Of the model's files, as the session read them."""

    def take_over(self, refusal: Exception) -> "HandedOver":
        """Raises `refusal` if the model is not known to be valid, or ONNX Runtime fails it too."""
        try:
            their_session_class()
        except ImportError:
            raise refusal from None
        if isinstance(refusal, OptionError):
            raise refusal
        vetted = self.vetted(is_valid=isinstance(refusal, UnsupportedError))
        if vetted is None:
            raise refusal
        try:
            handed = HandedOver(vetted)
        except Error as error:
            raise refusal from error
        cause = refusal if isinstance(refusal, Error) else f"the compiler failed: {refusal!r}"
        advice = "So ONNX Runtime runs this session, which fallback=False would make an error"
        warn(f"{cause}. {advice}", FallbackWarning)
        return handed

    def vetted(self, is_valid: bool) -> "Spare | None":
        """Refuses a file that is damaged or unsafe. None if ONNX's checker finds another fault."""
        from tilewright.frontends.onnx.vetting import passes_checker, require_intact

        if changed := [x for x, version in self.versions.items() if version_of(x) != version]:
            raise Error(f"{changed[0]} has changed or is gone since the session was opened")
        is_given = (
            is_native(self.options, "SessionOptions")
            and HeldByOptions(self.options).has_external_data()
        )
        files = require_intact(self.source, data_folder_of(self.options), is_given)
        if not (is_valid or passes_checker(self.source)):
            return None
        return replace(self, versions={x: version_of(x) for x in files})


class HandedOver:
    """Answers as `opening.Opened` does. What it does not define is ONNX Runtime's own."""

    def __init__(self, spare: Spare) -> None:
        self._spare, source = spare, spare.source
        source = source if isinstance(source, str | bytes) else source.SerializeToString()
        with as_ours("ONNX Runtime"):
            self.session = their_session_class()(source, as_native(spare.options), **spare.keywords)
        types = (x.type for x in self.session.get_outputs())
        self._has_narrow_outputs = any("bfloat" in x or "float8" in x for x in types)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("session"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        """It holds the model, unless that has external data."""
        spare = self._spare
        if is_native(spare.options, "SessionOptions"):
            raise Error(
                "ONNX Runtime runs this session, and its SessionOptions do not pickle: "
                "open the session with tilewright.SessionOptions"
            )
        spare.vetted(is_valid=True)
        is_one_file = isinstance(spare.source, str) and len(spare.versions) == 1
        source = Path(spare.source).read_bytes() if is_one_file else spare.source
        return _reopened, (replace(spare, source=source, versions={}),)

    def run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], options: Any, adapted: bool
    ) -> list[Any]:
        if not isinstance(feed, Mapping):
            problem = f"the inputs must be a mapping of names, not a {type(feed).__name__}"
            raise also(InputError(problem), "TypeError")
        if getattr(options, "terminate", False):
            raise also(Error("the run was not started, as run_options.terminate is set"), "Fail")
        options = options if is_native(options, "RunOptions") else None
        given = {name: _for_them(x) for name, x in feed.items()}
        with as_ours("ONNX Runtime"):
            if not self._has_narrow_outputs:
                return list(self.session.run(names, given, options))
            # Its `run` returns only the types that NumPy itself has.
            given = {x: OrtValue(y) if isinstance(y, np.ndarray) else y for x, y in given.items()}
            results = self.session.run_with_ort_values(names, given, options)
        return [contents_of(x).copy() for x in results]


def _reopened(spare: Spare) -> HandedOver:
    return HandedOver(spare.vetted(is_valid=True) or spare)


def _for_them(value: Any) -> Any:
    """Arrays of types such as bfloat16 reach it only within an `OrtValue`."""
    array = contents_of(value) if isinstance(value, OrtValue) else value
    if isinstance(array, np.ndarray) and array.dtype.isbuiltin == 2:
        return OrtValue.ortvalue_from_numpy(array)
    return array
