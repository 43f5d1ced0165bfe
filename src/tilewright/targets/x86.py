"""x86-64."""

from tilewright.targets.target import Position, Target, keeps_rows, swaps_rows_and_columns


def absorbs_transpose(permutation: tuple[int, ...], position: Position) -> bool:
    """Products take either order of a matrix. Elementwise loops need their rows contiguous."""
    if position is Position.ELSEWHERE:
        return keeps_rows(permutation)
    return keeps_rows(permutation) or swaps_rows_and_columns(permutation)


AVX2 = Target(
    baseline="x86-64-avx2",
    architecture="x86-64",
    features=frozenset({"avx2", "fma", "f16c"}),
    extensions=frozenset({"avxvnni"}),
    vector_bytes=32,
    product_tile=(6, 2),
    absorbs_transpose=absorbs_transpose,
)

AVX512 = Target(
    baseline="x86-64-avx512",
    architecture="x86-64",
    features=AVX2.features | {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    extensions=frozenset({"avx512vnni"}),
    vector_bytes=64,
    product_tile=(8, 3),
    absorbs_transpose=absorbs_transpose,
)
