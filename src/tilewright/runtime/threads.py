"""How many threads a model runs on."""

import numpy as np

from tilewright.errors import Error
from tilewright.runtime import native

MAX_THREADS = 1024
"""What the pool has room for."""


def thread_count(threads: int | None) -> int:
    """The caller's choice, checked. `None` means every fast core that this process may use."""
    if threads is None:
        return min(usable_cpus(), MAX_THREADS)
    is_whole = isinstance(threads, int | np.integer) and not isinstance(threads, bool)
    if is_whole and 1 <= threads <= MAX_THREADS:
        return int(threads)
    raise Error(f"threads must be None or a whole number from 1 to {MAX_THREADS}, not {threads!r}")


def usable_cpus() -> int:
    """Physical cores, within the affinity mask and any quota. A C export counts them alike."""
    return max(int(native.functions().count_cpus()), 1)
