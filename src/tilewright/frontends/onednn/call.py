"""What a kind's function sees of its op, and the table of those functions.

A function may give its results in a wider float type. The reader rounds them to the declared one.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import Error
from tilewright.frontends.onednn.document import Op
from tilewright.ir.builder import Builder, normal_axis
from tilewright.ir.dtypes import F32, FLOATS, DType
from tilewright.ir.graph import Node, expect
from tilewright.records import record

ATTRIBUTES = frozenset(
    """accumulation_mode alpha auto_broadcast auto_pad axes axis begin_norm_axis beta
    coordinate_transformation_mode data_format dilations epsilon exclude_pad group_shape groups
    keep_dims keep_stats kernel max min mode momentum order output_padding pads_begin pads_end
    per_channel_broadcast qtype rounding_type scales shape sizes special_zero strides transpose_a
    transpose_b use_affine weights_format zps""".split()  # noqa: SIM905
)
"""Those of the forward kinds. Any other might change an op's meaning, and is refused."""


@record
class Call:
    """A getter without a default reads an attribute that the op must have."""

    op: Op
    operands: Sequence[Node]

    # Operands and results

    @property
    def dtype(self) -> DType:
        """The declared type of the first result."""
        return self.op.outputs[0].dtype

    def floats(self) -> Sequence[Node]:
        for x in self.operands:
            expect(x.dtype in FLOATS, f"it takes floats, not {x.type}")
        return self.operands

    def widened(self, b: Builder) -> list[Node]:
        """The operands as f32, for a formula of several steps that is rounded once."""
        return [b.cast(x, F32) for x in self.floats()]

    def alike(self, b: Builder, *operands: Node) -> list[Node]:
        """`operands` in one type for one step: their own, unless floats of several types meet."""
        dtypes = {x.dtype for x in operands}
        mixed = len(dtypes | ({self.dtype} & FLOATS)) > 1 and dtypes <= FLOATS
        return [b.cast(x, F32) if mixed else x for x in operands]

    # Attributes

    def _attribute(self, name: str, default: object) -> Any:
        value = self.op.attributes.get(name, default)
        expect(value is not None, f"attribute '{name}' is missing")
        return value

    def _list(self, name: str, default: Sequence[object] | None) -> list[object]:
        value = self._attribute(name, default)
        if not isinstance(value, list | tuple):
            raise _wrong(name, value, "a list")
        return list(value)

    def integer(self, name: str, default: int | None = None) -> int:
        return _integer(name, self._attribute(name, default))

    def integers(self, name: str, default: Sequence[int] | None = None) -> list[int]:
        return [_integer(name, value) for value in self._list(name, default)]

    def real(self, name: str, default: float | None = None) -> float:
        return _real(name, self._attribute(name, default))

    def reals(self, name: str, default: Sequence[float] | None = None) -> list[float]:
        return [_real(name, value) for value in self._list(name, default)]

    def flag(self, name: str, default: bool | None = None) -> bool:
        value = self._attribute(name, default)
        if value not in (0, 1):
            raise _wrong(name, value, "0 or 1")
        return bool(value)

    def choice(self, name: str, choices: Collection[str]) -> str:
        """One of `choices`, and by default the first. oneDNN writes both `None` and `none`."""
        value = self._attribute(name, next(iter(choices)))
        for choice in choices:
            if isinstance(value, str) and value.lower() == choice.lower():
                return choice
        raise _wrong(name, value, f"one of {', '.join(choices)}")

    def axis(self, name: str, default: int | None = None) -> int:
        """An axis of the first operand, which is not negative."""
        return normal_axis(self.integer(name, default), self.operands[0].rank)

    def channel_axis(self) -> int:
        last = self.choice("data_format", ["NXC", "NCX"]) == "NXC"
        return normal_axis(-1 if last else 1, self.operands[0].rank)


def _wrong(name: str, value: object, wanted: str) -> Error:
    return Error(f"attribute '{name}' holds {value!r:.40}, not {wanted}")


def _integer(name: str, value: object) -> int:
    if type(value) is not int or not -(2**63) <= value < 2**63:
        raise _wrong(name, value, "an integer")
    return value


def _real(name: str, value: object) -> float:
    """Rounded to f32, as oneDNN holds it."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise _wrong(name, value, "a number")
    with np.errstate(over="ignore"):
        return float(np.float32(value))


Lowering: TypeAlias = Callable[[Builder, Call], "Node | Sequence[Node]"]


@record
class Kind:
    lower: Lowering
    fewest_inputs: int
    most_inputs: float


KINDS: dict[str, Kind] = {}


def kind(*names: str, inputs: int = 1, optional: float = 0) -> Callable[[Lowering], Lowering]:
    """Registers a function as the meaning of these kinds."""

    def register(function: Lowering) -> Lowering:
        KINDS.update(dict.fromkeys(names, Kind(function, inputs, inputs + optional)))
        return function

    return register
