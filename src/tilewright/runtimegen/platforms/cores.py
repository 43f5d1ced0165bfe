"""Counting cores. Hyper-threads share one core's FMAs, and a slow core holds up every barrier."""

import ctypes

from tilewright.runtimegen.language import Code, Flag, Int, Ref, routine

MOST_CPUS = 8192


class CpuSet(ctypes.Structure):
    _fields_ = (("words", ctypes.c_int64 * (MOST_CPUS // 64)),)


class Tally(ctypes.Structure):
    """It starts as zeros."""

    _fields_ = (
        ("seen", CpuSet),
        ("rank", ctypes.c_int64),  # The highest so far.
        ("cores", ctypes.c_int64),  # How many have that rank.
    )


@routine
def includes(b: Code, cpus: Ref[CpuSet], number: Int) -> Flag:
    return b.differ(cpus.words[number >> 6 & MOST_CPUS // 64 - 1] >> (number & 63) & 1, 0)


@routine
def include(b: Code, cpus: Ref[CpuSet], number: Int) -> None:
    cpus.words[number >> 6 & MOST_CPUS // 64 - 1] |= b.constant(1) << (number & 63)


@routine
def count_cpu(b: Code, tally: Ref[Tally], core: Int, rank: Int) -> None:
    """A CPU that the process may use. Faster kinds of core have higher ranks."""
    b.return_if((rank < tally.rank) | includes(b, tally.seen, core))
    include(b, tally.seen, core)
    tally.cores = b.select(rank > tally.rank, 0, tally.cores) + 1
    tally.rank = rank
