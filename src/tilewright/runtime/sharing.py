"""Lets the variants and targets of a model keep one copy of the weights that they pack alike."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from tilewright.runtime.executable import Executable
from tilewright.runtime.memory import Bytes, weights_buffers

_SAMPLED = 64
_COMPARED = 1 << 20


def joined(by_target: Iterable[Executable], known: Sequence[Executable] = ()) -> Executable:
    """The first, with the rest as its alternatives. None repeats a constant of those `known`."""
    kept: list[Executable] = []
    for executable in by_target:
        kept.append(_share_constants(executable, [*known, *kept]))
    return replace(kept[0], alternatives=tuple(kept[1:]))


def _share_constants(executable: Executable, others: Sequence[Executable]) -> Executable:
    """The same code, with the constants that `others` have, and a compact copy of the rest."""
    if not others:
        return executable
    pool: defaultdict[object, dict[int, Bytes]] = defaultdict(dict)
    for other in others:
        for constant in other.constants:
            pool[_sample(constant)][constant.ctypes.data] = constant
    twins = [
        next((twin for twin in pool[_sample(x)].values() if _are_equal(x, twin)), None)
        for x in executable.constants
    ]
    pairs = list(zip(executable.constants, twins, strict=True))
    rooms = weights_buffers([x.size if twin is None else 0 for x, twin in pairs])
    constants = []
    for (constant, twin), room in zip(pairs, rooms, strict=True):
        if twin is None:
            room[:] = constant
        constants.append(room if twin is None else twin)
    return replace(executable, constants=tuple(constants))


def _sample(constant: Bytes) -> object:
    middle = constant.size // 2
    return constant.size, constant[middle : middle + _SAMPLED].tobytes()


def _are_equal(first: Bytes, second: Bytes) -> bool:
    pieces = (slice(start, start + _COMPARED) for start in range(0, first.size, _COMPARED))
    return all(np.array_equal(first[piece], second[piece]) for piece in pieces)
