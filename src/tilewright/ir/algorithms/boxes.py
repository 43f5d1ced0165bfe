"""Pooling over boxes, each of which covers its own number of pixels."""

import numpy as np

from tilewright.ir.dtypes import F32, F64, I64, Array
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Op, TensorType, expect
from tilewright.records import record


@record
class PoolBoxes(Op):
    """`pool_boxes(image, *down, *across)` combines weighted pixels into the bins of each box.

    `image` is `[lines, columns, channels]`. Each axis has positions and weights, both
    `[boxes, bins, taps]`, and `[boxes, bins]` counts of the taps that are in use. A bin takes
    every pair of a tap down and a tap across. A pair without weight gives 0, whatever its pixel.
    """

    combiner: Combiner
    arithmetic = True

    def infer(self, *operands: TensorType) -> TensorType:
        image, down, across = operands[0], operands[1:4], operands[4:]
        expect(image.rank == 3 and image.dtype in (F32, F64), f"{image} is not an image")
        for positions, weights, counts in (down, across):
            shape = (*down[0].shape[:1], *positions.shape[1:])
            wanted = TensorType(I64, shape), TensorType(image.dtype, shape)
            expect(len(shape) == 3 and (positions, weights) == wanted, f"{weights} are no taps")
            expect(counts == TensorType(I64, shape[:2]), f"{counts} do not count taps")
        return TensorType(image.dtype, (*down[0].shape[:2], across[0].shape[1], image.shape[2]))

    def evaluate(self, *operands: Array) -> Array:
        image, down, across = operands[0], operands[1:4], operands[4:]
        result = np.empty((*down[0].shape[:2], across[0].shape[1], image.shape[2]), image.dtype)
        start = self.combiner.identity(image.dtype)
        for box, i, j in np.ndindex(result.shape[:3]):
            (lines, first), (columns, second) = _taps(down, box, i), _taps(across, box, j)
            weights = np.outer(first, second)[..., None]
            terms = np.where(weights == 0, 0, weights * image[np.ix_(lines, columns)])
            result[box, i, j] = self.combiner.ufunc.reduce(terms, (0, 1), initial=start)
        return result


def _taps(axis: tuple[Array, ...], box: int, part: int) -> tuple[Array, Array]:
    positions, weights, count = (x[box, part] for x in axis)
    return positions[: max(count, 0)], weights[: max(count, 0)]
