"""Tilewright compiles neural networks to native CPU code."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tilewright.errors import Error, FallbackWarning, InputError, UnsupportedError
from tilewright.runtime.shield import shielded as _shielded

if TYPE_CHECKING:
    from tilewright.compiler import compile
    from tilewright.integrations.replacement import replace_onnxruntime
    from tilewright.integrations.session import InferenceSession, SessionOptions
    from tilewright.language import LanguageModel
    from tilewright.reports.explain import explain
    from tilewright.reports.tuning import tune
    from tilewright.runtime.executable import TensorSpec
    from tilewright.runtime.model import Model, load
    from tilewright.runtime.stream import Stream

__all__ = [
    "Error",
    "FallbackWarning",
    "InferenceSession",
    "InputError",
    "LanguageModel",
    "Model",
    "SessionOptions",
    "Stream",
    "TensorSpec",
    "UnsupportedError",
    "compile",
    "explain",
    "load",
    "replace_onnxruntime",
    "tune",
]

# Imported on first use, so that a process that only loads models never imports the compiler.
_HOMES = {
    "compile": "compiler",
    "explain": "reports.explain",
    "load": "runtime.model",
    "replace_onnxruntime": "integrations.replacement",
    "tune": "reports.tuning",
    "InferenceSession": "integrations.session",
    "LanguageModel": "language",
    "Model": "runtime.model",
    "SessionOptions": "integrations.session",
    "Stream": "runtime.stream",
    "TensorSpec": "runtime.executable",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    with _shielded():
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
