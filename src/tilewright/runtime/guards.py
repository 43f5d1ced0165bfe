"""Guards: what one piece of a model's code assumes of a call.

The code itself refuses a call that breaks a guard, so a call that succeeds never looks at them.
They tell afterwards whether a refusal means a bad call, or one for another variant. Only `Value`
has to be tested first. Like edges, guards are saved under the names of their classes and fields.
"""

from collections.abc import Mapping
from dataclasses import field
from typing import TypeAlias

from tilewright.errors import InputError
from tilewright.records import record
from tilewright.runtime.edges import Array

Axis: TypeAlias = tuple[str, int]
"""An input's name, and the number of an axis."""


@record
class Request:
    """What guards see of a call."""

    arrays: Mapping[str, Array]
    """By input. One that is no tensor has its edge's example here, if any."""
    fed: frozenset[str] = frozenset()
    """The inputs that it gives, of those that it may leave out."""

    def size(self, axis: Axis) -> int | None:
        name, number = axis
        shape = self.arrays[name].shape if name in self.arrays else ()
        return shape[number] if number < len(shape) else None


@record
class Guard:
    """Its `str` completes "the code assumes that"."""

    strict: bool = field(default=False, kw_only=True)
    """Whether a call that breaks it is taken for a mistake, and gets no variant."""

    def holds(self, call: Request) -> bool:
        """True, too, if the call cannot tell."""
        return True


class BrokenGuardError(InputError):
    """The entry function has stopped at a guard that only it can test."""

    def __init__(self, guard: Guard) -> None:
        super().__init__(guard)
        self.guard = guard


@record
class Fed(Guard):
    """Which of the optional inputs, and of the initialisers that are inputs too, are given."""

    names: tuple[str, ...]

    def holds(self, call: Request) -> bool:
        return call.fed == set(self.names)

    def __str__(self) -> str:
        subject = "of the inputs that may be left out"
        return f"{subject}, {f'just {list(self.names)} are' if self.names else 'none is'} fed"


@record
class Rank(Guard):
    name: str
    rank: int

    def holds(self, call: Request) -> bool:
        return self.name not in call.arrays or call.arrays[self.name].ndim == self.rank

    def __str__(self) -> str:
        return f"input {self.name!r} has rank {self.rank}"


@record
class Scalar(Guard):
    name: str

    def holds(self, call: Request) -> bool:
        return self.name not in call.arrays or call.arrays[self.name].shape != (1,)

    def __str__(self) -> str:
        return f"input {self.name!r} is a scalar, and not a vector of one"


@record
class Equal(Guard):
    name: str
    axes: tuple[Axis, ...]

    def holds(self, call: Request) -> bool:
        return len({*map(call.size, self.axes)} - {None}) <= 1

    def __str__(self) -> str:
        return f"the sizes named {self.name!r} are equal"


@record
class Value(Guard):
    """An input is compiled in, as it decides axes or a rank."""

    name: str
    shape: tuple[int, ...]
    data: str
    """Its bytes, in hexadecimal."""
    shown: str

    @classmethod
    def of(cls, name: str, array: Array) -> "Value":
        return cls(name, array.shape, array.tobytes().hex(), f"{array.tolist()!s:.80}")

    def holds(self, call: Request) -> bool:
        array = call.arrays.get(self.name)
        return array is not None and (array.shape, array.tobytes().hex()) == (self.shape, self.data)

    def __str__(self) -> str:
        return f"input {self.name!r} is {self.shown}"


@record
class Condition(Guard):
    """A statement that decides a rank. The entry function tests it as soon as it can."""

    claim: str
    truth: bool

    @property
    def refusal(self) -> str:
        return f"this code assumes that {self}."

    def __str__(self) -> str:
        return self.claim if self.truth else f"it is not so that {self.claim}"
