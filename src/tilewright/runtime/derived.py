"""Constants that a file leaves out, since loading can work them out from smaller ones."""

import numpy as np
from numpy.typing import NDArray

from tilewright.records import record
from tilewright.runtime.memory import Bytes, weights_buffer

Matrix = tuple[tuple[float, ...], ...]

_AT_ONCE = 512
"""So many sums stay in the cache, and take no threads."""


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
    factors = np.array(matrix)
    runs, sums = panel.reshape(factors.shape[1], -1), to.reshape(len(factors), -1)
    for start in range(0, runs.shape[1], _AT_ONCE):
        sums[:, start : start + _AT_ONCE] = factors @ runs[:, start : start + _AT_ONCE]
