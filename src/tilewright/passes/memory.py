"""Plans one workspace for the buffers of a graph, by liveness."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir.sizes import Size, estimate


@dataclass(frozen=True, eq=False)
class Buffer:
    """Live from step `first` to step `last`, both included."""

    nbytes: Size
    first: int
    last: int


def plan_slots(buffers: Sequence[Buffer]) -> list[list[Buffer]]:
    """Groups buffers whose lives do not overlap. A slot is as large as its largest buffer.

    Sizes are symbolic, so a buffer looks for a slot that has held its very size, and then for one
    that is large enough at typical sizes. The one freed last is likeliest to be in cache.
    """
    slots: list[list[Buffer]] = []
    typical = {size: estimate(size) for size in {buffer.nbytes for buffer in buffers}}
    sizes: list[set[Size]] = []
    free: list[int] = []
    ending: defaultdict[int, list[int]] = defaultdict(list)
    for buffer in sorted(buffers, key=lambda buffer: buffer.first):
        for step in sorted(step for step in ending if step < buffer.first):
            free += ending.pop(step)

        def misfit(slot: int, nbytes: Size = buffer.nbytes) -> tuple[bool, bool, int]:
            spare = max(typical[size] for size in sizes[slot]) - typical[nbytes]
            return nbytes not in sizes[slot], spare < 0, abs(spare)

        if free:
            slot = min(reversed(free), key=misfit)
            free.remove(slot)
        else:
            slot = len(slots)
            slots.append([])
            sizes.append(set())
        slots[slot].append(buffer)
        sizes[slot].add(buffer.nbytes)
        ending[buffer.last].append(slot)
    return slots
