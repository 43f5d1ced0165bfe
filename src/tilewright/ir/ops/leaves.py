"""Ops without operands."""

from functools import cached_property

import numpy as np

from tilewright.ir.dtypes import I64, Array, Scalar, working_type
from tilewright.ir.graph import Op, TensorType
from tilewright.ir.sizes import Size, ints
from tilewright.records import record


@record
class Input(Op):
    """The graph's input at `position`."""

    position: int
    type: TensorType

    def infer(self, *operands: TensorType) -> TensorType:
        return self.type


@record(eq=False)
class Constant(Op):
    """Data known at compile time. Small constants are equal by value, weights by identity."""

    value: Array

    @cached_property
    def _key(self) -> object:
        value = self.value
        return (value.dtype, value.shape, value.tobytes()) if value.size <= 256 else id(value)

    @cached_property
    def scalar(self) -> Scalar | None:
        """Its element, if it has just one."""
        value = self.value
        return value.astype(working_type(value.dtype)).item() if value.size == 1 else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.value.dtype, self.value.shape)

    def evaluate(self, *operands: Array) -> Array:
        return self.value

    def release(self) -> None:
        """Gives up a weight's data, which leaves None in its place. A small one keeps it."""
        if isinstance(self._key, int) and self.scalar is None:  # Both are known from now on.
            vars(self)["value"] = None


@record
class Sizes(Op):
    """A small i64 tensor of symbolic sizes: what a model's shape arithmetic folds into."""

    values: tuple[Size, ...]
    shape: tuple[int, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(I64, self.shape)

    def evaluate(self, *operands: Array) -> Array:
        return np.array(self.values, I64).reshape(self.shape)


@record
class Iota(Op):
    """0, 1, … `size - 1`, as i64."""

    size: Size

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(I64, (self.size,))

    def evaluate(self, *operands: Array) -> Array:
        return np.arange(ints([self.size])[0], dtype=I64)
