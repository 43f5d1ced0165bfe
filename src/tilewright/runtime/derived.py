"""Constants that a file leaves out, since loading can work them out from smaller ones."""

from math import gcd

import numpy as np
from numpy.typing import NDArray

from tilewright.records import record
from tilewright.runtime.memory import Bytes, weights_buffer

Matrix = tuple[tuple[float, ...], ...]

_AT_ONCE = 512
"""The columns of each product, which are too few for BLAS to start threads."""


@record
class Mixture:
    """Constant `number` is `matrix` times each panel of constant `source`.

    Both hold f32: the source `[panels, columns of the matrix, length]`, and the result
    `[rows of the matrix, panels, length]`.
    """

    number: int
    source: int
    panels: int
    matrix: Matrix

    def of(self, source: Bytes) -> Bytes:
        rows, columns = np.shape(self.matrix)
        mixed = weights_buffer(source.size // columns * rows)
        to = mixed.view(np.float32).reshape(rows, self.panels, -1)
        for i, panel in enumerate(source.view(np.float32).reshape(self.panels, -1)):
            mix(self.matrix, panel, to[:, i])
        return mixed


def mix(matrix: Matrix, panel: NDArray[np.float32], to: NDArray[np.float32]) -> None:
    """In f64, so that every machine rounds the same sums."""
    factors, length = np.array(matrix), gcd(to[0].size, _AT_ONCE)
    runs = panel.reshape(factors.shape[1], -1, length).swapaxes(0, 1)
    to.reshape(len(factors), -1, length).swapaxes(0, 1)[...] = factors @ runs
