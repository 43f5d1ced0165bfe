"""What every way into the compiler is wrapped in."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.runtime import forks, interrupts

YOUNG_OBJECTS = 200_000
"""So many may be made between two collections. A compile's objects mostly live to its end, and at
Python's default of a few hundred, the collector takes a quarter of its time to find that out."""


@contextmanager
def shielded() -> Iterator[None]:
    """Forks wait for the block, and Ctrl-C ends it. As a decorator, it also covers the finalisers
    of the function's locals."""
    with interrupts.delivered(), forks.postponed(), _rare_collections():
        yield


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Where blocks overlap, the one that raised the threshold puts it back."""
    young, *older = gc.get_threshold()
    if not 0 < young < YOUNG_OBJECTS:
        yield
        return
    try:
        gc.set_threshold(YOUNG_OBJECTS, *older)
        yield
    finally:
        gc.set_threshold(young, *older)
