"""A record does what a frozen dataclass does."""

import copy
from dataclasses import FrozenInstanceError, dataclass, field, fields, replace

import pytest

from tilewright.records import record


def family(decorate):
    @decorate
    class Base:
        size: int
        note: str = field(default="", compare=False)
        strict: bool = field(default=False, kw_only=True, repr=False)

    @decorate
    class Derived(Base):
        parts: tuple = field(default_factory=tuple)

        def __post_init__(self):
            if self.size < 0:
                raise ValueError("negative")

    @decorate
    class Alike(Base):
        pass

    return Base, Derived, Alike


def behaviour(decorate):
    base, derived, alike = family(decorate)
    values = [derived(1), base(1), base(1, "a"), base(1, strict=True), alike(1), base(2)]
    values += [derived(1, "a", (2,)), replace(values[0], parts=(2,)), copy.deepcopy(values[1])]
    return (
        [repr(x) for x in values],
        [[x == y for y in values] for x in values],
        len(set(values)),
        [x.name for x in fields(derived)],
        derived.__match_args__,
    )


def test_it_agrees_with_a_frozen_dataclass():
    assert behaviour(record) == behaviour(dataclass(frozen=True))


def test_it_takes_the_options_of_one():
    assert behaviour(record(eq=False)) == behaviour(dataclass(frozen=True, eq=False))
    base, _, _ = family(record(kw_only=True))
    assert base(size=1).size == 1
    with pytest.raises(TypeError):
        base(1)


def test_misuse_is_refused():
    base, derived, _ = family(record)
    for wrong in (base, lambda: base(1, "a", True), lambda: base(1, other=2)):
        with pytest.raises(TypeError, match=r"Base\.__init__"):
            wrong()
    with pytest.raises(ValueError, match="negative"):
        derived(-1)
    with pytest.raises(FrozenInstanceError):
        base(1).size = 2
    with pytest.raises(FrozenInstanceError):
        del base(1).size
