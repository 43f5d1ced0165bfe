"""Tells trained filters from designed ones, such as masks, counts, averages and derivatives.

Those who design a filter rely on what a direct sum gives: an exact count, a sum of one sign that
keeps its sign, or nothing at all from a tap of 0. Winograd's method gives none of that.
"""

from hashlib import shake_128

import numpy as np

from tilewright.ir.dtypes import F32, Array

SAMPLE = 128
"""So many weights of each output channel are looked at."""

FEWEST_VALUES = 16
"""Trained weights have more magnitudes than this, even if they were quantised to bytes."""

EXACT_BITS = 12
"""Weights that are all multiples of 2**-12 of the largest often have exact sums."""

LEAST_TAP = 2.0**-14
"""The least share that a tap has of a trained channel's sum of squares, over an even one."""


def channel_weights(filters: Array) -> Array | None:
    """For `[*window, inputs, outputs]`, 1 over each output's norm, or None if any was designed.

    An output whose weights are 0, or next to it, counts as trained and gets 0.
    """
    taps = filters.reshape(-1, *filters.shape[-2:])
    with np.errstate(all="ignore"):
        by_tap = np.einsum("tio,tio->to", taps, taps)
        squares = by_tap.sum(0)
    live = squares > np.finfo(F32).tiny / LEAST_TAP
    if not (np.isfinite(squares).all() and live.any()):
        return None
    has_mask = by_tap.min(0) * len(taps) < LEAST_TAP * squares
    if (live & (has_mask | _looks_designed(taps))).any():
        return None
    return np.where(live, np.where(live, squares, 1) ** -0.5, 0).astype(F32)


def with_probes(matrix: Array, weights: Array, columns: int) -> tuple[Array, Array]:
    """Fills the last panel of `[depth, outputs]` with filters whose signs are shuffled.

    The kernel judges a pixel by the sum over a panel, which over a few filters is often near 0.
    """
    depth, outputs = matrix.shape
    if columns == outputs:
        return matrix, weights
    copied = np.resize(np.flatnonzero(weights)[::-1], columns - outputs)
    noise = shake_128().digest(depth * len(copied))
    signs = np.frombuffer(noise, np.int8).reshape(depth, -1) >> 7 | 1
    return np.hstack([matrix, matrix[:, copied] * signs]), np.hstack([weights, weights[copied]])


def _looks_designed(taps: Array) -> Array:
    count = taps.shape[0] * taps.shape[1]
    chosen = np.arange(min(count, SAMPLE)) * count // min(count, SAMPLE)
    sample = taps[chosen // taps.shape[1], chosen % taps.shape[1]]
    sizes = np.sort(np.abs(sample), 0)
    one_sign = (sample.min(0) >= 0) | (sample.max(0) <= 0)
    values = 1 + np.count_nonzero(np.diff(sizes, axis=0), 0)
    few_values = values <= min(max(FEWEST_VALUES, len(taps)), len(sample) // 2)
    sparse = sizes[len(sizes) * 3 // 4] == 0
    steps = np.ldexp(sizes, EXACT_BITS - np.frexp(sizes[-1])[1])
    designed: Array = one_sign | few_values | sparse | (steps == np.rint(steps)).all(0)
    return designed
