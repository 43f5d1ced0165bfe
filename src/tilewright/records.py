"""Frozen dataclasses that cost little to define.

`@dataclass(frozen=True)` compiles six methods for each class, which for the compiler's hundreds of
classes takes longer than all else in importing it. A record compiles only its constructor, and only
when that is first called.
"""

from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform, overload

T = TypeVar("T")


@overload
def record(cls: type[T], /) -> type[T]: ...
@overload
def record(*, eq: bool = ..., kw_only: bool = ...) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type | None = None, /, *, eq: bool = True, kw_only: bool = False) -> Any:
    """As `@dataclass(frozen=True)`, with `fields`, `replace` and `match`.

    A subclass that adds fields must be a record too.
    """
    return _define(cls, eq, kw_only) if cls else partial(_define, eq=eq, kw_only=kw_only)


def _define(cls: type[T], eq: bool, kw_only: bool) -> type[T]:
    cls.__doc__ = cls.__doc__ or cls.__name__  # Or `dataclass` works one out, slowly.
    kind: Any = dataclass(init=False, repr=False, eq=False, kw_only=kw_only)(cls)
    key = attrgetter("__class__", *[x.name for x in fields(kind) if x.compare])

    def construct_first(self: T, /, *values: Any, **named: Any) -> None:
        kind.__init__ = _constructor(kind)
        kind.__init__(self, *values, **named)

    def equals(self: T, other: object) -> Any:
        return key(self) == key(other) if other.__class__ is self.__class__ else NotImplemented

    methods: dict[str, Callable[..., Any]] = {"__init__": construct_first, "__repr__": _text}
    methods |= {"__setattr__": _refuse, "__delattr__": _refuse}
    if eq:
        methods |= {"__eq__": equals, "__hash__": lambda self: hash(key(self))}
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls


def _constructor(kind: Any) -> Callable[..., None]:
    scope: dict[str, Any] = {"MISSING": MISSING}
    positional, named, body = ["self"], ["*"], ["_values = self.__dict__"]
    for x in fields(kind):
        scope[f"_default_{x.name}"], scope[f"_make_{x.name}"] = x.default, x.default_factory
        is_made = x.default_factory is not MISSING
        default = f"=_default_{x.name}" if is_made or x.default is not MISSING else ""
        (named if x.kw_only else positional).append(x.name + default)
        made = f"_make_{x.name}() if {x.name} is MISSING else " if is_made else ""
        body.append(f"_values[{x.name!r}] = {made}{x.name}")
    body += ["self.__post_init__()"] * hasattr(kind, "__post_init__")
    parameters = positional + named * (len(named) > 1)
    exec(f"def __init__({', '.join(parameters)}): {'; '.join(body)}", scope)
    constructor: Callable[..., None] = scope["__init__"]
    constructor.__qualname__ = f"{kind.__qualname__}.__init__"
    return constructor


def _text(self: Any) -> str:
    shown = (f"{x.name}={getattr(self, x.name)!r}" for x in fields(self) if x.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _refuse(self: object, name: str, *value: object) -> None:
    raise FrozenInstanceError(f"cannot change field {name!r}")
