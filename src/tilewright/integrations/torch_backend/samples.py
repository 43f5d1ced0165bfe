"""Notices the edits that PyTorch does not count, by comparing elements with a copy of them.

A fused optimizer, a batch norm in training, `.data` and `.numpy()` all leave a tensor's version as
it was, and one made in inference mode has none. Comparing every element would take longer than
the model does. So a large tensor is compared at a spread of them, and by its checksums only if it
may have been written. As some `writes` cannot be seen, calls also take turns at the checksums.
"""

import ctypes
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from tilewright.frontends.torch.tensors import Tensor, address_of, span
from tilewright.integrations.torch_backend.writes import Pages, is_untouched, mark
from tilewright.ir.dtypes import Array

WHOLE_BYTES = 1 << 20
"""A graph's smallest tensors are compared whole, up to this many bytes in all."""

MOST_COMPARED = 1 << 14
"""Each of a spread's elements misses the cache. Past so many in a graph, calls take turns."""

FEWEST_COMPARED = 32
"""So many elements of each tensor are compared in every turn."""

BLOCK_BYTES = 1 << 18
"""A large tensor has a checksum for each block, and each call checks one of a graph's."""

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


class Block:
    def __init__(self, memory: Array) -> None:
        self._memory, self._checksum = memory, zlib.crc32(memory.data)

    def has_changed(self) -> bool:
        return zlib.crc32(self._memory.data) != self._checksum


class Sample:
    """It does not keep the tensor's memory alive: ask it only while a tensor still lies there."""

    def __init__(self, tensor: Tensor, turns: int | None) -> None:
        """Without `turns`, it is compared whole."""
        width = tensor.element_size()
        memory = (ctypes.c_char * (span(tensor) * width)).from_address(address_of(tensor))
        self._memory = np.frombuffer(memory, f"u{width}")
        parts: list[Array | slice] = [slice(None)]
        self.blocks: list[Block] = []
        self._mark: object = None
        self._pages: Pages | None = None
        if turns is not None:
            flat = self._memory.view(np.uint8)
            self.blocks = [
                Block(flat[i : i + BLOCK_BYTES]) for i in range(0, len(flat), BLOCK_BYTES)
            ]
            self._watch(tensor)
            offsets = spread(tensor.shape, tensor.stride())
            turns = max(min(turns, len(offsets) // FEWEST_COMPARED), 1)
            parts = [offsets[turn::turns].copy() for turn in range(turns)]
        self._copies = [(part, self._memory[part].tobytes()) for part in parts]

    def _watch(self, tensor: Tensor) -> None:
        self._mark = mark(tensor)
        self._pages = None if self._mark else Pages(self._memory.view(np.uint8))

    def _is_untouched(self, tensor: Tensor, faults: object) -> bool:
        return (
            self._pages.are_untouched(faults) if self._pages else is_untouched(tensor, self._mark)
        )

    def has_changed(self, tensor: Tensor, turn: int | None = None, faults: object = None) -> bool:
        """In the part whose turn it is, or else anywhere."""
        copies = self._copies if turn is None else [self._copies[turn % len(self._copies)]]
        if any(self._memory[part].tobytes() != copy for part, copy in copies):
            return True
        if self.blocks and (turn is None or not self._is_untouched(tensor, faults)):
            if any(block.has_changed() for block in self.blocks):
                return True
            self._watch(tensor)
        return False


def samples_of(tensors: Mapping[Key, Tensor]) -> dict[Key, Sample]:
    large, total = {}, 0
    for key, tensor in sorted(tensors.items(), key=lambda item: span(item[1])):
        total += span(tensor) * tensor.element_size()
        if total > WHOLE_BYTES and tensor.numel() > (longest := max(tensor.shape, default=1)):
            large[key] = longest
    turns = math.ceil(sum(large.values()) / MOST_COMPARED)
    return {key: Sample(x, turns if key in large else None) for key, x in tensors.items()}
