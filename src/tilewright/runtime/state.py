"""What a stream keeps between calls. It is saved under the names of these classes and fields."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from tilewright.records import record
from tilewright.runtime.edges import Array
from tilewright.runtime.guards import Axis

EXPONENT_BITS = 0x7F800000
HEADROOM = 2.0**14
"""A scale brings the largest element of its row to between this and twice it."""
LEAST_MAGNITUDE = 2.0**-126 * HEADROOM
"""So that no scale is subnormal."""

CallSize: TypeAlias = int | Axis | tuple[str, int, int]
"""A number, the size of an axis of an input, or such a size times a factor."""


@record
class Room:
    """State that grows in place. Its input is then a buffer with room to spare, which the code
    writes into beyond the length so far. Only lengths come back out.

    The lengths are an i64 vector, with one for each item of the batch.
    """

    length_input: str
    length_output: str
    added: CallSize
    """The most that a call adds."""
    least: CallSize = 0
    """A length that a call reaches whatever it adds, as when its mask is padded."""


@record
class State:
    input: str
    output: str
    dtype: str
    """The model's own, which a buffer's need not be."""
    start: tuple[CallSize, ...]
    """Each size of the zeros that a stream starts with."""
    batch_axis: int | None
    """None if the graph shows none."""
    growing_axis: int | None = None
    steady: bool = False
    """Whether no call computes it from earlier state, as with a cross-attention cache."""
    room: Room | None = None
    appends: bool = True
    """Whether what grows keeps all that it held, so that its first part is an earlier state."""
    shared: bool = False
    """Whether it is the same for every item of the batch, as a count of steps is."""
    kept_if: str | None = None
    """An output that is true when the call took a branch that gives a placeholder for it."""
    scales: State | None = None
    """For a buffer in 16 bits: another, with a factor for each of its rows."""
    may_be_paged: bool = False
    """For a buffer: whether the code also takes it in pages, which streams can share."""

    @property
    def parts(self) -> tuple[State, ...]:
        return (self, self.scales) if self.scales else (self,)

    @property
    def row_axis(self) -> int:
        """The axis along which elements share a scale."""
        last = len(self.start) - 1
        return last - 1 if self.growing_axis == last else last


def narrowed(x: Array, axis: int) -> tuple[Array, Array]:
    """An f32 array as values in f16, and a power of two for each row along `axis`."""
    largest = np.abs(x).max(axis, keepdims=True, where=np.isfinite(x), initial=LEAST_MAGNITUDE)
    scales = (largest.view(np.int32) & EXPONENT_BITS).view(np.float32) / HEADROOM
    return (x / scales).astype(np.float16), scales
