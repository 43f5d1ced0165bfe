"""Tells the user what runs in eager mode, or with `fallback=False` makes that an error."""

import warnings
from weakref import WeakKeyDictionary

from torch._dynamo import symbolic_convert

from tilewright.errors import Error, FallbackWarning

_told: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()
"""The causes that were named for each call of `torch.compile`, which may lead to many graphs."""


class Handover:
    """Make it while Dynamo calls the backend."""

    def __init__(self, is_allowed: bool) -> None:
        self._is_allowed = is_allowed
        frame = getattr(symbolic_convert.tls, "current_tx", None)
        self._told = _told.setdefault(frame.output.compiler_fn if frame else self, set())

    def __call__(self, error: Exception, subject: str = "a graph") -> None:
        if not self._is_allowed:
            raise error
        reason = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        causes = getattr(error, "operators", {reason})
        if not self._told.issuperset(causes):
            message = f"Tilewright leaves {subject} to eager mode, as {reason}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
            self._told.update(causes)
