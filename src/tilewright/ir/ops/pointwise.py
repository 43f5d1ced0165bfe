"""Ops that compute each element from the elements at the same position."""

import numpy as np

from tilewright.ir.axes import AxisMap, alike
from tilewright.ir.dtypes import BOOL, F64, FLOATS, INTEGERS, Array, DType, extremes, working_type
from tilewright.ir.functions import SELECT, Function
from tilewright.ir.graph import Op, TensorType, expect
from tilewright.records import record


@record
class Pointwise(Op):
    """Operands and result have one shape, and the op holds for any shape."""

    def axis_map(self, *operands: TensorType) -> AxisMap:
        return alike([x.rank for x in operands])


@record
class Elementwise(Pointwise):
    """Applies a scalar function."""

    function: Function
    arithmetic = True

    @property
    def name(self) -> str:
        return self.function.name

    def infer(self, *operands: TensorType) -> TensorType:
        function, last = self.function, operands[-1]
        wanted = [last] * function.arity
        if function is SELECT:
            wanted[0] = TensorType(BOOL, last.shape)
        if list(operands) != wanted or last.dtype not in function.domain:
            expect(False, f"{function} cannot take {', '.join(map(str, operands))}")
        return TensorType(BOOL, last.shape) if function.predicate else last

    def evaluate(self, *operands: Array) -> Array:
        return np.asarray(self.function.numpy(*operands))


@record
class Cast(Pointwise):
    """Converts each element.

    Floats round to the nearest even value, and integers wrap. A float becomes an integer by
    truncation, saturating at the ends, with 0 for NaN. Anything but zero is true.
    """

    dtype: DType
    arithmetic = True

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.dtype, operands[0].shape)

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        wide = working_type(self.dtype)
        if x.dtype in FLOATS and self.dtype in INTEGERS:
            low, high = (np.array(end, wide) for end in extremes(self.dtype))
            x = np.nan_to_num(x.astype(F64))
            x = np.where(x >= high, high, np.where(x <= low, low, x.astype(wide)))
        return (x if x.dtype == F64 else x.astype(wide)).astype(self.dtype)


@record
class Bitcast(Pointwise):
    """Reads the bits of each element as another type of the same width."""

    dtype: DType

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        fits = x.dtype.itemsize == self.dtype.itemsize and BOOL not in (x.dtype, self.dtype)
        expect(fits, f"the bits of {x} cannot be read as {self.dtype}")
        return TensorType(self.dtype, x.shape)

    def evaluate(self, *operands: Array) -> Array:
        return operands[0].view(self.dtype)
