"""The named values that a checkpoint describes itself with. A stranger wrote them."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from tilewright.errors import Error, UnsupportedError

T = TypeVar("T")

LARGEST_COUNT = 1 << 24


class Settings:
    """A value of None counts as missing, which is an error where there is no default."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values, self._prefix = values, prefix
        self._asked: set[str] = set()

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        self._asked.add(self._prefix + name)
        value = self._values.get(self._prefix + name)
        if value is None and default is None:
            raise Error(f"it lacks the setting '{self._prefix}{name}'")
        value = default if value is None else value
        value = float(value) if kind is float and type(value) is int else value
        if not isinstance(value, kind):
            raise self._wrong(name, value, f"of type {kind.__name__}")
        return value

    def count(self, name: str, default: int | None = None) -> int:
        if not 0 < (value := self.get(name, int, default)) <= LARGEST_COUNT:
            raise self._wrong(name, value, f"from 1 to {LARGEST_COUNT}")
        return value

    def positive(self, name: str, default: float | None = None) -> float:
        if not 0 < (value := self.get(name, float, default)) < math.inf:
            raise self._wrong(name, value, "a positive number")
        return value

    def is_set(self, name: str) -> bool:
        """Whether it is anything but missing, zero, false or empty."""
        return bool(self.get(name, object, False))

    def choice(self, name: str, known: Mapping[str, T], default: str | None = None) -> T:
        if (value := self.get(name, str, default)) not in known:
            problem = f"{self._prefix}{name} {value!r:.80} is not supported"
            raise UnsupportedError(f"{problem}. These are: {', '.join(known)}")
        return known[value]

    def refuse(self, *names: str) -> None:
        for name in filter(self.is_set, names):
            raise UnsupportedError(f"the setting '{self._prefix}{name}' is not supported")

    def refuse_the_rest(self) -> None:
        """All that have the prefix, and that nothing has asked for."""
        rest = (x for x in self._values if x.startswith(self._prefix) and x not in self._asked)
        self.refuse(*(name.removeprefix(self._prefix) for name in rest))

    def _wrong(self, name: str, value: object, wanted: str) -> Error:
        return Error(f"its setting '{self._prefix}{name}' is {value!r:.80}, and must be {wanted}")
