"""Constants that a file leaves out, since loading can work them out from smaller ones."""

import numpy as np

from tilewright.records import record
from tilewright.runtime.memory import Bytes, weights_buffer

Matrix = tuple[tuple[float, ...], ...]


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
        mix(self.matrix, self.panels, source, mixed)
        return mixed


def mix(matrix: Matrix, panels: int, source: Bytes, to: Bytes) -> None:
    """In f64, so that every machine rounds the same sums."""
    factors = np.array(matrix)
    mixed = to.view(np.float32).reshape(len(factors), panels, -1)
    parts = source.view(np.float32).reshape(panels, factors.shape[1], -1)
    step = 1024  # It keeps the sums in the cache.
    for panel, part in enumerate(parts):
        for start in range(0, part.shape[1], step):
            mixed[:, panel, start : start + step] = factors @ part[:, start : start + step]
