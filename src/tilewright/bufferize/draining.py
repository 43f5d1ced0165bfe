"""Gives the memory of weights back to the system while they are being packed."""

import ctypes
import mmap
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.ir.dtypes import Array


def trim_heap() -> None:
    """GNU's C library keeps what is freed in the middle of its heap until it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


class Drain:
    """Frees a matrix part by part, since one embedding may be most of a model.

    `take` gives up its reference to the array. Only if that was the last, to it and to the memory
    that it views, does `free` do anything.
    """

    def __init__(self, take: Callable[[], Array]) -> None:
        self.array, self._mapping = take(), None
        whole: Any = self.array.base
        mapping = getattr(getattr(whole, "base", None), "obj", None)
        if isinstance(mapping, mmap.mmap) and self.array.flags.forc:
            self._origin, others = np.frombuffer(mapping, np.uint8).ctypes.data, weakref.ref(whole)
            offset = self.array.ctypes.data - self._origin
            shape, dtype, strides = self.array.shape, self.array.dtype, self.array.strides
            self.array, whole = np.ndarray(shape, dtype, mapping, offset, strides), None
            self._mapping = None if others() is not None else mapping

    def free(self, part: Array) -> None:
        """Some rows or some columns of the array, which will not be read again."""
        if self._mapping is None or sys.platform != "linux":
            return
        rows = part if self.array.flags.c_contiguous else part.T
        for run in [rows] if rows.flags.c_contiguous else rows:
            start = run.ctypes.data - self._origin
            first, end = start + -start % mmap.PAGESIZE, start + run.nbytes
            if (length := end - end % mmap.PAGESIZE - first) > 0:
                self._mapping.madvise(mmap.MADV_DONTNEED, first, length)
