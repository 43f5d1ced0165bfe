"""A fleet: the targets that one file has code for, in order of preference."""

from collections.abc import Sequence
from math import gcd, inf
from typing import TypeAlias

from tilewright.errors import Error
from tilewright.ir.dtypes import F32
from tilewright.runtime import cpu
from tilewright.targets import ProductInstruction, Target, find_target
from tilewright.targets.tiles import tiled_for

Fleet: TypeAlias = tuple[Target, ...]

MOST_LOSS = 1.06
"""How much slower a product may be reckoned, for panels that other targets read too. Only a matrix
of few columns loses more, to padding, and that one is small enough to store twice."""


def find_fleet(names: Sequence[str]) -> Fleet:
    first, *others = fleet = tuple(dict.fromkeys(map(find_target, names)))
    if odd := [x for x in others if x.triple != first.triple]:
        raise Error(
            "the targets of a list need one architecture and one system, "
            f"and {first.name} and {odd[0].name} differ"
        )
    return fleet


def runs_here(target: Target) -> bool:
    is_native = (target.architecture, target.system) == (cpu.host_architecture(), cpu.host_system())
    return is_native and target.features <= cpu.host_features()


def preferred(fleet: Fleet) -> Target:
    """The one whose code this machine would load, or else the last resort."""
    return next(filter(runs_here, fleet), fleet[-1])


def shared_width(fleet: Fleet, instruction: ProductInstruction, columns: int) -> int:
    """The width of panels of weights. Targets whose panels hold the same words agree on it."""
    layout = _layout(instruction)
    alike = (
        [x for x in (*t.instructions, t.multiply_add(F32)) if _layout(x) == layout] for t in fleet
    )
    readers = [tiled_for(found[0], columns) for found in alike if found]
    if len(readers) < 2:
        return instruction.panel_width(columns)

    def loss(width: int) -> float:
        return max(_loss(x, width, columns) for x in readers)

    best = min(range(max(x.panel_width(columns) for x in readers), 0, -1), key=loss)
    is_cheap = max(loss(best), _loss(instruction, best, columns)) <= MOST_LOSS
    return best if is_cheap else instruction.panel_width(columns)


def _layout(instruction: ProductInstruction) -> object:
    return instruction.result, instruction.right, instruction.ways


def _loss(instruction: ProductInstruction, width: int, columns: int) -> float:
    """The time with panels of this width, over that with the instruction's own."""
    own, (_, widest) = instruction.panel_width(columns), instruction.tile
    if width == own:
        return 1
    tile = width if width <= widest else gcd(width, widest)
    if not instruction.unit.computes or tile % instruction.shape.n:
        return inf
    padded = columns + -columns % width
    return instruction.cost(tile, padded) / instruction.cost(own, columns)
