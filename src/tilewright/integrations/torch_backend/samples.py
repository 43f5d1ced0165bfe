"""Notices the edits that PyTorch does not count, by comparing elements with a copy of them.

A fused optimizer, a batch norm in training, `.data` and `.numpy()` all leave a tensor's version as
it was, and one made in inference mode has none. Comparing every element would take longer than
the model does, so a large tensor is compared at a spread of them.
"""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from tilewright.frontends.torch.tensors import Tensor, span
from tilewright.ir.dtypes import Array

WHOLE_BYTES = 1 << 20
"""A graph's smallest tensors are compared whole, up to this many bytes in all."""

MOST_COMPARED = 1 << 14
"""Each of a spread's elements misses the cache. Past so many in a graph, calls take turns."""

FEWEST_COMPARED = 32
"""So many elements of each tensor are compared in every turn."""

Key = TypeVar("Key")


def spread(shape: Sequence[int], strides: Sequence[int]) -> Array:
    """The offsets of the first and last elements, and of some in each row and each column.

    They form a diagonal whose rows are shuffled. So any large block holds some of them, and those
    of one row share a cache line.
    """
    count, shuffler = max(shape), np.random.default_rng(0)
    offsets = np.zeros(count + 2, np.intp)
    for place, (stride, size) in enumerate(sorted(zip(strides, shape, strict=True))):
        order = shuffler.permutation(size) if place else np.arange(size)
        offsets += stride * np.r_[0, order[np.arange(count) * size // count], size - 1]
    return np.unique(offsets)


class Sample:
    """It does not keep the tensor's memory alive: ask it only while a tensor still lies there."""

    def __init__(self, tensor: Tensor, turns: int | None) -> None:
        """Without `turns`, it is compared whole."""
        width = tensor.element_size()
        memory = (ctypes.c_char * (span(tensor) * width)).from_address(tensor.data_ptr())
        self._memory = np.frombuffer(memory, f"u{width}")
        parts: list[Array | slice] = [slice(None)]
        if turns is not None:
            offsets = spread(tensor.shape, tensor.stride())
            turns = max(min(turns, len(offsets) // FEWEST_COMPARED), 1)
            parts = [offsets[turn::turns].copy() for turn in range(turns)]
        self._copies = [(part, self._memory[part].tobytes()) for part in parts]

    def has_changed(self, turn: int | None = None) -> bool:
        """In the part whose turn it is, or else in any."""
        copies = self._copies if turn is None else [self._copies[turn % len(self._copies)]]
        return any(self._memory[part].tobytes() != copy for part, copy in copies)


def samples_of(tensors: Mapping[Key, Tensor]) -> dict[Key, Sample]:
    large, total = {}, 0
    for key, tensor in sorted(tensors.items(), key=lambda item: span(item[1])):
        total += span(tensor) * tensor.element_size()
        if total > WHOLE_BYTES and tensor.numel() > (longest := max(tensor.shape, default=1)):
            large[key] = longest
    turns = math.ceil(sum(large.values()) / MOST_COMPARED)
    return {key: Sample(x, turns if key in large else None) for key, x in tensors.items()}
