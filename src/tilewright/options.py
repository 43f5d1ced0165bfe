"""The options that every door to the compiler takes, checked and in one record."""

import hashlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any, Literal, Self, TypeAlias

from tilewright.errors import Error, OptionError
from tilewright.records import record

PRECISIONS = (32, 16, 8, 6, 5, 4)
FULL_PRECISION = 32
"""Products keep the model's own types, even where those are wider."""

EVERY_NODE = "*"

Bits: TypeAlias = int | Mapping[str, int | None] | None
"""`precision` as a caller gives it."""

Targets: TypeAlias = str | Sequence[str]
"""A target's name, or several in order of preference."""

Shapes: TypeAlias = Mapping[str, Sequence[int | str | None]]
"""By input: a number pins a size, a string names it, and None leaves it as the model has it."""

StatePairs: TypeAlias = Mapping[str, str] | Literal["auto"]
"""For each output, the input that it feeds on the next call."""


@record
class Weight:
    """A tensor as ONNX stores it."""

    element_type: int
    shape: tuple[int, ...]
    data: bytes

    def __repr__(self) -> str:
        """It is part of the cache's key."""
        return f"Weight({self.element_type}, {self.shape}, {hashlib.sha256(self.data).hexdigest()})"


@record
class Function:
    """An ONNX `FunctionProto`, which defines the nodes of its domain and name."""

    name: str
    data: bytes

    def __repr__(self) -> str:
        """It is part of the cache's key."""
        return f"Function({self.name!r}, {hashlib.sha256(self.data).hexdigest()})"


@record
class ByNode:
    """A precision for each pattern over the names of nodes."""

    patterns: tuple[tuple[str, int], ...]
    may_miss: bool = False
    """Whether a pattern may match nothing, as it was given for several graphs."""

    def last_match(self, aliases: Sequence[str]) -> tuple[str, int] | None:
        return next((x for x in reversed(self.patterns) if _fits(x[0], aliases)), None)

    def require_matches(self, aliases: Iterable[str]) -> None:
        """`aliases` are the names and module paths of all of a model's nodes."""
        if self.may_miss:
            return
        known = sorted({*aliases})
        for pattern, _ in self.patterns:
            if pattern != EVERY_NODE and not _fits(pattern, known):
                from difflib import get_close_matches

                hints = [f": did you mean {x!r}?" for x in get_close_matches(pattern, known, 1)]
                problem = f"no node or module matches {pattern!r}{''.join(hints)}"
                raise OptionError(f"precision: {problem}")


Precision: TypeAlias = int | ByNode


def _fits(pattern: str, names: Sequence[str]) -> bool:
    if "*" not in pattern:
        return pattern in names
    only_stars = pattern.replace("[", "[[]").replace("?", "[?]")
    return any(fnmatchcase(name, only_stars) for name in names)


@record
class Options:
    """All that decides a model's code, beside its source and the machine."""

    target: str | tuple[str, ...] = "host"
    shapes: Shapes = field(default_factory=dict)
    function: str | None = None
    optimize: bool = True
    precision: Precision = FULL_PRECISION
    outputs: tuple[str, ...] | None = None
    state: StatePairs | None = None
    strict: bool = True
    skip_padding: bool = False
    operators: tuple[Function, ...] = ()
    data_folder: str | None = None
    """Where ONNX external data lies, if not beside the model."""
    weights: Mapping[str, Weight] = field(default_factory=dict)
    """By name, what an ONNX model takes in place of its own."""

    @property
    def targets(self) -> tuple[str, ...]:
        return (self.target,) if isinstance(self.target, str) else self.target

    @classmethod
    def checked(
        cls,
        *,
        target: object = "host",
        shapes: object = None,
        function: object = None,
        optimize: object = True,
        precision: object = None,
        outputs: object = None,
        state: object = None,
        strict: object = True,
        operators: object = (),
        skip_padding: object = False,
    ) -> Self:
        """Refuses arguments of the wrong type, and keeps none that the caller could change."""
        if not isinstance(function, str | None):
            raise Error(f"function must be a name, not {function!r:.80}")
        if skip_padding and not optimize:
            raise Error("skip_padding=True needs optimize=True, which finds the attentions")
        return cls(
            checked_target(target),
            _checked_shapes(shapes),
            function,
            bool(optimize),
            checked_precision(precision),
            _checked_outputs(outputs),
            _checked_state(state),
            bool(strict),
            bool(skip_padding),
            operators=checked_operators(operators),
        )


def checked_target(target: object) -> str | tuple[str, ...]:
    names = target if isinstance(target, list | tuple) else [target]
    if not names or not all(isinstance(x, str) for x in names):
        raise Error(f"target must be a name or a list of names, not {target!r:.80}")
    return tuple(map(str, names)) if len(names) > 1 else str(names[0])


def checked_precision(precision: object, may_miss: bool = False) -> Precision:
    """How many bits the operands of products need."""
    if isinstance(precision, ByNode):
        return precision
    if not isinstance(precision, Mapping):
        return _checked_bits(precision, "precision")
    if odd := [x for x in precision if not isinstance(x, str)]:
        raise Error(f"the keys of precision must be patterns, as in '/stem/*', not {odd[0]!r:.80}")
    patterns = {str(x): _checked_bits(bits, f"precision[{x!r}]") for x, bits in precision.items()}
    if patterns.keys() <= {EVERY_NODE}:
        return patterns.get(EVERY_NODE, FULL_PRECISION)
    return ByNode(tuple(patterns.items()), may_miss)


def _checked_bits(precision: object, subject: str) -> int:
    if precision is None:
        return FULL_PRECISION
    if isinstance(precision, Integral) and int(precision) in PRECISIONS:
        return int(precision)
    raise Error(f"{subject} must be None, 32, 16, 8, 6, 5 or 4, not {precision!r:.80}")


def checked_operators(operators: object) -> tuple[Function, ...]:
    """Copies of the functions, and of those that ONNX Script's call in turn."""
    if not isinstance(operators, list | tuple | None):
        raise Error(f"operators must be a list of ONNX functions, not {operators!r:.80}")
    found: dict[str, Function] = {}
    for function in (x for given in operators or () for x in _functions_in(given)):
        if found.setdefault(function.name, function) != function:
            raise Error(f"operators: {function.name} is defined twice")
    return tuple(found.values())


def _functions_in(given: Any) -> list[Function]:
    if isinstance(given, Function):
        return [given]
    if type(given).__name__ == "FunctionProto":
        protos = [given]
    elif hasattr(given, "to_function_proto"):
        called = given.function_ir.get_called_functions().values()
        protos = [x.to_function_proto() for x in (given, *called)]
    else:
        wanted = "an onnx.FunctionProto or a function of ONNX Script"
        raise Error(f"each of operators must be {wanted}, not {given!r:.80}")
    names = [".".join(filter(None, [x.domain, x.name, x.overload])) for x in protos]
    return list(map(Function, names, (x.SerializeToString(deterministic=True) for x in protos)))


def _checked_shapes(shapes: Any) -> Shapes:
    def sizes(shape: Any) -> tuple[int | str | None, ...]:
        if isinstance(shape, str):
            raise TypeError
        return tuple(x if isinstance(x, str | None) else operator.index(x) for x in shape)

    try:
        return {} if shapes is None else {name: sizes(shape) for name, shape in shapes.items()}
    except (AttributeError, TypeError):
        raise Error(
            f"shapes must map input names to sizes, as in {{'x': (1, 128)}}, not {shapes!r:.200}"
        ) from None


def _checked_outputs(outputs: object) -> tuple[str, ...] | None:
    if outputs is None:
        return None
    if isinstance(outputs, list | tuple) and outputs and all(isinstance(x, str) for x in outputs):
        return tuple(outputs)
    raise Error(f"outputs must be a list of names, as in ['logits[:, -1:]'], not {outputs!r:.80}")


def _checked_state(state: object) -> StatePairs | None:
    if state is None:
        return None
    if isinstance(state, str) and state == "auto":
        return "auto"
    if isinstance(state, Mapping) and all(isinstance(x, str) for x in (*state, *state.values())):
        return dict(state) or None
    raise Error(f"state must be 'auto', or map outputs to the inputs they feed, not {state!r:.80}")
