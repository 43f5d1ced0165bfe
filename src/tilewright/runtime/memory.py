"""Memory for packed weights: a process's own, or a file's that processes share."""

import ctypes
import io
import mmap
import os
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.abi import ALIGNMENT

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]

HUGE_PAGE = 2 << 20


def weights_buffer(nbytes: int) -> Bytes:
    """Zeros, aligned to a page. A large buffer is aligned to, and advised as, huge pages."""
    alignment = HUGE_PAGE if nbytes >= HUGE_PAGE else mmap.PAGESIZE
    try:
        mapping = mmap.mmap(-1, nbytes + alignment, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError):
        raise Error(f"there is not enough memory for {nbytes} bytes of weights") from None
    whole = np.frombuffer(mapping, np.uint8)
    start = -whole.ctypes.data % alignment
    if sys.platform == "linux" and alignment == HUGE_PAGE:
        with suppress(OSError):  # The kernel may have been built without them.
            mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % HUGE_PAGE)
    return whole[start : start + nbytes]


def weights_buffers(sizes: Sequence[int]) -> list[Bytes]:
    """Zeros for each, aligned for generated code, and all in one buffer."""
    *starts, total = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
    block = weights_buffer(total)
    return [block[start : start + size] for start, size in zip(starts, sizes, strict=True)]


def call_libc(name: str, *words: int) -> int:
    """For its functions on pages, which take and give only addresses and integers."""
    function = _libc()[name]
    function.restype = ctypes.c_ssize_t
    return int(function(*map(ctypes.c_ssize_t, words)))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def mapped_file(file: io.BufferedReader, nbytes: int) -> Bytes:
    """Read-only, for as long as any view of it lives. Raises `OSError`."""
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(file.fileno(), nbytes, access=mmap.ACCESS_READ), np.uint8)
    # Python's own `mmap` would hold a descriptor, of which a process has few.
    address = call_libc("mmap", 0, nbytes, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    pages = _Pages(address, nbytes)
    # Not at exit, when a daemon thread may be in a run.
    weakref.finalize(pages, call_libc, "munmap", address, nbytes).atexit = False
    return np.asarray(pages)


class _Pages:
    """What NumPy takes for read-only bytes at an address."""

    def __init__(self, address: int, nbytes: int) -> None:
        layout = {"version": 3, "shape": (nbytes,), "typestr": "|u1"}
        self.__array_interface__ = {**layout, "data": (address, True)}
