"""Puts weights in the memory of the sockets that read them (NUMA).

Linux gives a page to the node of the thread that first touches it. With few rows, each thread reads
the same consecutive share of a matrix's panels in every step. So the pool copies each matrix by
such shares, and the copy takes the original's place.
"""

import mmap
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from tilewright.runtime import native
from tilewright.runtime.memory import Bytes, call_libc

NODES = Path("/sys/devices/system/node")

SMALLEST = 128 << 10
"""In bytes. One thread would copy anything smaller."""

_TO_A_FIXED_ADDRESS = 3
"""`MREMAP_MAYMOVE | MREMAP_FIXED`"""


def place(constants: Iterable[Bytes], threads: int) -> None:
    """The bytes stay the same throughout, so others may read them. A mapped file's do not move."""
    if threads > 1 and _spans_nodes():
        for constant in constants:
            if constant.size >= SMALLEST and constant.flags.writeable:
                _touch_anew(constant, threads)


def _spans_nodes() -> bool:
    """Whether this process may run on several."""
    if sys.platform != "linux" or len(nodes := list(NODES.glob("node[0-9]*"))) < 2:
        return False
    cpus = os.sched_getaffinity(0)
    return sum(any((node / f"cpu{n}").exists() for n in cpus) for node in nodes) > 1


def _touch_anew(constant: Bytes, threads: int) -> None:
    """Its whole pages, which become small ones. A huge one would hold many threads' shares."""
    address = constant.ctypes.data
    start, end = address + -address % mmap.PAGESIZE, address + constant.size
    size = end - end % mmap.PAGESIZE - start
    kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    if (copy := call_libc("mmap", 0, size, *kind, -1, 0)) == -1:
        return
    call_libc("madvise", copy, size, mmap.MADV_NOHUGEPAGE)
    native.functions().copy_by_shares(copy, start, size, threads)
    if call_libc("mremap", copy, size, size, _TO_A_FIXED_ADDRESS, start) == -1:
        call_libc("munmap", copy, size)
