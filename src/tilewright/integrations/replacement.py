"""`tilewright.replace_onnxruntime`, for libraries that make their own sessions."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType

from tilewright.errors import Error
from tilewright.integrations.binding import IOBinding, OrtValue
from tilewright.integrations.handover import their_session_class
from tilewright.integrations.opening import Settings, require_runnable
from tilewright.integrations.ort_errors import as_ours
from tilewright.integrations.session import InferenceSession
from tilewright.options import Bits, Targets, checked_operators, checked_precision


class ReplacedSession(InferenceSession):
    """What `onnxruntime.InferenceSession` becomes."""

    def _load_model(self) -> None:
        if not self._sess_options.optimized_model_filepath:
            return super()._load_model()
        # Optimisers make a session only for the file that ONNX Runtime then writes. So it still
        # does that, and a model that cannot be compiled is refused only if it is used.
        source = self._model_path or self._model_bytes
        with as_ours("optimized_model_filepath"):
            their_session_class()(source, self._sess_options, self._providers)
        with suppress(Error):
            super()._load_model()
        return None


def replace_onnxruntime(
    precision: Bits = None,
    *,
    target: Targets = "host",
    mapped: bool = False,
    operators: Sequence[object] = (),
    skip_padding: bool = False,
    fallback: bool = True,
) -> None:
    """Makes every ONNX Runtime session that is opened from now on a Tilewright one.

    That includes those of modules that have already imported or subclassed its classes.
    """
    require_runnable(target)
    ReplacedSession._defaults = Settings(
        precision=checked_precision(precision, may_miss=True),
        target=target,
        mapped=mapped,
        operators=checked_operators(operators),
        skip_padding=skip_padding,
        fallback=fallback,
    )
    try:
        from onnxruntime.capi import onnxruntime_inference_collection as home
    except ImportError as error:
        raise Error(f"there is no ONNX Runtime to replace: {error}") from None

    original = their_session_class()
    replacements = {original: ReplacedSession, home.IOBinding: IOBinding, home.OrtValue: OrtValue}
    # The sessions that ONNX Runtime has already opened need its other classes where they were.
    home.InferenceSession = ReplacedSession
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType) and module is not home:
            _replace_names(module, replacements)
    for old in replacements:
        for subclass in old.__subclasses__():
            subclass.__bases__ = tuple(replacements.get(x, x) for x in subclass.__bases__)


def _replace_names(module: ModuleType, replacements: dict[type, type]) -> None:
    """It asks nothing of a module or its values, as a lazy one would import all that it can."""
    names = object.__getattribute__(module, "__dict__")
    for name, value in list(names.items()):
        if type(value) is type and value in replacements:
            names[name] = replacements[value]
