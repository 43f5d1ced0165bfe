"""The blocked layout in which a matmul reads its weights."""

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.ir.graph import Op, TensorType
from tilewright.ir.indexing import Index
from tilewright.ir.ops import View
from tilewright.ir.sizes import Shape, ceil_div, ints
from tilewright.records import record
from tilewright.runtime import derived


@record
class Pack(Op):
    """Cuts `[*batch, k, n]` into panels `[*batch, n/width, k/ways, width*ways]`, padded with 0.

    Each column has `ways` consecutive steps of K side by side, as widening products want them.
    It is not folded into a new constant, but evaluated straight into the model's weights.
    """

    width: int
    ways: int = 1
    foldable = False

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        *batch, depth, columns = x.shape
        panel = (ceil_div(depth, self.ways), self.width * self.ways)
        return TensorType(x.dtype, (*batch, ceil_div(columns, self.width), *panel))

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        type = self.infer(TensorType(x.dtype, x.shape))
        packed = np.empty(ints(type.shape), type.dtype)
        self.fill(packed, x)
        return packed

    def fill(self, packed: Array, x: Array) -> None:
        for way in range(self.ways):
            rows, places = x[..., way :: self.ways, :], packed[..., way :: self.ways]
            self._fill_panels(places[..., : rows.shape[-2], :], rows)
            places[..., rows.shape[-2] :, :] = 0

    def _fill_panels(self, packed: Array, x: Array) -> None:
        whole, rest = divmod(x.shape[-1], self.width)
        panels = x[..., : whole * self.width].reshape(*x.shape[:-1], whole, self.width)
        packed[..., :whole, :, :] = panels.swapaxes(-2, -3)
        if rest:
            packed[..., whole, :, :rest] = x[..., -rest:]
            packed[..., whole, :, rest:] = 0


@record(kw_only=True)
class MixAndPack(Pack):
    """Cuts f32 `[k, n]` into equal runs of rows, and packs their sums by each row of `matrix`."""

    matrix: derived.Matrix

    def infer(self, *operands: TensorType) -> TensorType:
        (x,), (count, runs) = operands, np.shape(self.matrix)
        return super().infer(TensorType(x.dtype, (count, x.shape[0] // runs, x.shape[1])))

    def fill(self, packed: Array, x: Array) -> None:
        plain, width = Pack(self.width), self.width
        for i in range(packed.shape[1]):
            derived.mix(
                self.matrix, plain.evaluate(x[:, i * width : (i + 1) * width]), packed[:, i]
            )


@record
class Unpack(View):
    """The matrix of `columns` columns that a `Pack` holds, less `padding` rows of zeros."""

    columns: int
    ways: int = 1
    padding: int = 0
    foldable = False

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        depth = x.shape[-2] * self.ways - self.padding
        return TensorType(x.dtype, (*x.shape[:-3], depth, self.columns))

    def evaluate(self, *operands: Array) -> Array:
        *batch, panels, groups, length = operands[0].shape
        width, depth = length // self.ways, groups * self.ways
        split = operands[0].reshape(*batch, panels, groups, width, self.ways)
        rows = np.moveaxis(split, (-4, -2), (-2, -1)).reshape(*batch, depth, panels * width)
        return rows[..., : depth - self.padding, : self.columns]

    def source_index(self, index: Index, source: Shape) -> Index:
        *batch, row, column = index
        ways, width = self.ways, source[-1] // self.ways
        return (*batch, column // width, row // ways, column % width * ways + row % ways)
