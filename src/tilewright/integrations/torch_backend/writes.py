"""Notices that a storage may have been written, without reading it.

One that is marked copy-on-write loses the mark as PyTorch hands out a pointer for writing. Here
nothing else shares it, so it is neither copied nor moved. Only storages that PyTorch allocated
itself can be marked. For a file that is mapped privately, Linux tells which pages were written.
"""

import os
import sys
from contextlib import suppress
from mmap import PAGESIZE
from weakref import WeakKeyDictionary

import numpy as np
import torch

from tilewright.frontends.torch.tensors import Tensor
from tilewright.ir.dtypes import Array

MOST_PAGES = 16
"""Written pages show no second write, so up to so many of a tensor's are compared with copies."""

_IS_WRITTEN = bytes(flags >> 5 in (0b100, 0b010) for flags in range(256))
"""By the top byte of an entry of `pagemap`: in memory or swapped out, and no longer the file's."""

_marks: WeakKeyDictionary[object, object] = WeakKeyDictionary()
"""What tells each storage's latest mark from earlier ones, as several graphs may watch it."""


def mark(tensor: Tensor) -> object:
    """Something for `is_untouched`, or None if the storage cannot be watched."""
    storage = tensor.untyped_storage()
    if not torch._C._is_cow_tensor(tensor):
        _marks.pop(storage, None)
        # Without `const_data_ptr`, our own look at the address would remove every mark.
        with suppress(RuntimeError):
            if hasattr(tensor, "const_data_ptr"):
                torch._lazy_clone(tensor.detach())
    return _marks.setdefault(storage, object()) if torch._C._is_cow_tensor(tensor) else None


def is_untouched(tensor: Tensor, since: object) -> bool:
    return torch._C._is_cow_tensor(tensor) and _marks.get(tensor.untyped_storage()) is since


def page_faults() -> object:
    """It differs after any first write to a page."""
    if sys.platform != "linux":
        return None
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return os.getpid(), usage.ru_minflt + usage.ru_majflt


class Pages:
    """Those of a vector of bytes, as they are now."""

    def __init__(self, memory: Array) -> None:
        self._first, skip = divmod(memory.ctypes.data, PAGESIZE)
        self._count = -(-(skip + len(memory)) // PAGESIZE)
        self._faults, self._written = page_faults(), self._read()
        written = np.flatnonzero(np.frombuffer(self._written, np.uint8))
        starts = written * PAGESIZE - skip if len(written) <= MOST_PAGES else ()
        parts = (memory[max(start, 0) : start + PAGESIZE] for start in starts)
        self._copies = [(part, part.tobytes()) for part in parts]

    def _read(self) -> bytes:
        """Whether each is written. Nothing if the system does not say."""
        try:
            with open("/proc/self/pagemap", "rb", buffering=0) as file:
                file.seek(8 * self._first)
                return file.read(8 * self._count)[7::8].translate(_IS_WRITTEN)
        except OSError:
            return b""

    def are_untouched(self, faults: object) -> bool:
        """As far as can be told. `faults` is what `page_faults` gives."""
        if faults != self._faults and 0 in self._written:
            if self._read() != self._written:
                return False
            self._faults = faults
        return all(part.tobytes() == copy for part, copy in self._copies)
