"""The blocked layout in which a matmul reads its weights."""

from dataclasses import dataclass

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.ir.graph import Op, TensorType
from tilewright.ir.indexing import Index
from tilewright.ir.ops import View
from tilewright.ir.sizes import Shape, ceil_div, ints


@dataclass(frozen=True)
class Pack(Op):
    """Cuts `[*batch, k, n]` into panels `[*batch, n/width, k, width]`, and pads the last with 0.

    It is not folded into a new constant, but evaluated straight into the model's weights.
    """

    width: int
    foldable = False

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        *batch, depth, columns = x.shape
        return TensorType(x.dtype, (*batch, ceil_div(columns, self.width), depth, self.width))

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        packed = np.empty(ints(self.infer(TensorType(x.dtype, x.shape)).shape), x.dtype)
        self.fill(packed, x)
        return packed

    def fill(self, packed: Array, x: Array) -> None:
        whole, rest = divmod(x.shape[-1], self.width)
        panels = x[..., : whole * self.width].reshape(*x.shape[:-1], whole, self.width)
        packed[..., :whole, :, :] = panels.swapaxes(-2, -3)
        if rest:
            packed[..., whole, :, :rest] = x[..., -rest:]
            packed[..., whole, :, rest:] = 0


@dataclass(frozen=True)
class Unpack(View):
    """The matrix of `columns` columns that a `Pack` holds."""

    columns: int
    foldable = False

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return TensorType(x.dtype, (*x.shape[:-3], x.shape[-2], self.columns))

    def evaluate(self, *operands: Array) -> Array:
        rows = operands[0].swapaxes(-2, -3)
        return rows.reshape(*rows.shape[:-2], -1)[..., : self.columns]

    def source_index(self, index: Index, source: Shape) -> Index:
        *batch, row, column = index
        return (*batch, column // source[-1], row, column % source[-1])
