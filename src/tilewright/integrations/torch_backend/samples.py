"""Notices the edits that PyTorch does not count, by comparing elements with a copy of them.

A fused optimizer, a batch norm in training, `.data` and `.numpy()` all leave a tensor's version as
it was, and one made in inference mode has none. Comparing every element would take longer than
the model does, so a large tensor is compared at a spread of them.
"""

import ctypes
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from tilewright.frontends.torch.tensors import Tensor, span
from tilewright.ir.dtypes import Array

WHOLE_BYTES = 1 << 20
"""A graph's smallest tensors are compared whole, up to this many bytes in all."""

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

    def __init__(self, tensor: Tensor, whole: bool) -> None:
        width = tensor.element_size()
        memory = (ctypes.c_char * (span(tensor) * width)).from_address(tensor.data_ptr())
        self._memory = np.frombuffer(memory, f"u{width}")
        is_whole = whole or tensor.numel() <= max(tensor.shape, default=1)
        self._offsets = None if is_whole else spread(tensor.shape, tensor.stride())
        self._copy = self._read()

    def _read(self) -> bytes:
        chosen = self._memory if self._offsets is None else self._memory.take(self._offsets)
        return chosen.tobytes()

    def has_changed(self) -> bool:
        return self._read() != self._copy


def samples_of(tensors: Mapping[Key, Tensor]) -> dict[Key, Sample]:
    samples, total = {}, 0
    for key, tensor in sorted(tensors.items(), key=lambda item: span(item[1])):
        total += span(tensor) * tensor.element_size()
        samples[key] = Sample(tensor, whole=total <= WHOLE_BYTES)
    return samples
