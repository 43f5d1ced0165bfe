"""The randomised Hadamard transform, which spreads a run's outliers over all of its values.

Both operands of a product are rotated along K, run by run, and the product stays as it was. No
value is then far above the others, so a long block can share one scale.
"""

from functools import cache

import numpy as np

from tilewright.ir.dtypes import F32, Array

LONGEST_ROTATION = 128

_SIGNS = 0x9E3779B97F4A7C15F39CC0605CEDC834
"""The golden ratio's bits. Without them, the transform would gather a constant run in one value."""


def left_factors(length: int) -> Array:
    """What A's values are first multiplied by. They shrink, so that no sum can overflow."""
    return np.array([(-1) ** (_SIGNS >> i & 1) / length for i in range(length)], F32)


def _butterflies(runs: Array) -> Array:
    """Along the last axis, between the nearest values first."""
    length = runs.shape[-1]
    for apart in (1 << i for i in range(length.bit_length() - 1)):
        low, high = np.moveaxis(runs.reshape(-1, 2, apart), 1, 0)
        runs = np.stack([low + high, low - high], 1).reshape(runs.shape)
    return runs


def rotate_left(x: Array, length: int) -> Array:
    """Along the last axis, with the roundings of the kernel."""
    return _butterflies(x.reshape(-1, length) * left_factors(length)).reshape(x.shape)


@cache
def hadamard(length: int) -> Array:
    """It is symmetric, and its square is `length` times the identity."""
    return _butterflies(np.eye(length, dtype=F32))


def rotate_right(weights: Array, length: int) -> Array:
    """Along the last axis but one."""
    matrix = hadamard(length) * (left_factors(length) * length)
    return np.asarray(matrix @ weights.reshape(-1, length, weights.shape[-1])).reshape(
        weights.shape
    )
