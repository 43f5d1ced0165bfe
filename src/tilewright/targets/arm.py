"""64-bit Arm."""

from tilewright.targets.target import Position, Target, keeps_rows, swaps_rows_and_columns


def neon_absorbs_transpose(permutation: tuple[int, ...], position: Position) -> bool:
    """By-lane FMAs load A along its rows, so a swapped A would be read an element at a time."""
    if position in (Position.OPERAND_A, Position.ELSEWHERE):
        return keeps_rows(permutation)
    return keeps_rows(permutation) or swaps_rows_and_columns(permutation)


NEON = Target(
    baseline="aarch64-neon",
    architecture="aarch64",
    features=frozenset({"neon"}),
    extensions=frozenset({"dotprod"}),
    vector_bytes=16,
    product_tile=(5, 4),
    multiplies_by_lane=True,
    absorbs_transpose=neon_absorbs_transpose,
)
