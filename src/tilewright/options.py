"""The options that every door to the compiler takes, checked and in one record."""

import hashlib
import operator
from collections.abc import Mapping, Sequence
from dataclasses import field
from numbers import Integral
from typing import Any, Literal, Self, TypeAlias

from tilewright.errors import Error
from tilewright.records import record

PRECISIONS = (32, 16, 8, 4)
FULL_PRECISION = 32
"""Products keep the model's own types, even where those are wider."""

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
class Options:
    """All that decides a model's code, beside its source and the machine."""

    target: str = "host"
    shapes: Shapes = field(default_factory=dict)
    function: str | None = None
    optimize: bool = True
    precision: int = FULL_PRECISION
    outputs: tuple[str, ...] | None = None
    state: StatePairs | None = None
    strict: bool = True
    data_folder: str | None = None
    """Where ONNX external data lies, if not beside the model."""
    weights: Mapping[str, Weight] = field(default_factory=dict)
    """By name, what an ONNX model takes in place of its own."""

    @classmethod
    def checked(
        cls,
        *,
        target: str = "host",
        shapes: object = None,
        function: object = None,
        optimize: object = True,
        precision: object = None,
        outputs: object = None,
        state: object = None,
        strict: object = True,
    ) -> Self:
        """Refuses arguments of the wrong type, and keeps none that the caller could change."""
        if not isinstance(function, str | None):
            raise Error(f"function must be a name, not {function!r:.80}")
        return cls(
            target,
            _checked_shapes(shapes),
            function,
            bool(optimize),
            checked_precision(precision),
            _checked_outputs(outputs),
            _checked_state(state),
            bool(strict),
        )


def checked_precision(precision: object) -> int:
    """How many bits the operands of a product need."""
    if precision is None:
        return FULL_PRECISION
    if isinstance(precision, Integral) and int(precision) in PRECISIONS:
        return int(precision)
    raise Error(f"precision must be None, 32, 16, 8 or 4, not {precision!r:.80}")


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
