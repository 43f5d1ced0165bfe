"""x86-64."""

from functools import partial

from tilewright.ir.dtypes import I8, I16, I32, U8
from tilewright.targets.target import (
    Position,
    ProductInstruction,
    Target,
    keeps_rows,
    swaps_rows_and_columns,
)


def absorbs_transpose(permutation: tuple[int, ...], position: Position) -> bool:
    """Products take either order of a matrix. Elementwise loops need their rows contiguous."""
    if position is Position.ELSEWHERE:
        return keeps_rows(permutation)
    return keeps_rows(permutation) or swaps_rows_and_columns(permutation)


def _dot_products(feature: str, bits: int) -> tuple[ProductInstruction, ...]:
    """VNNI multiplies unsigned by signed bytes, and either may be A's."""
    of_bytes, of_pairs = (f"llvm.x86.avx512.{name}.{bits}" for name in ("vpdpbusd", "vpdpwssd"))
    return (
        ProductInstruction(I32, U8, I8, feature, of_bytes),
        ProductInstruction(I32, I8, U8, feature, of_bytes, block=64, speed=3.2),
        ProductInstruction(I32, I16, I16, feature, of_pairs, block=384, speed=1.9),
    )


def _pair_products(
    feature: str, of_pairs: str, of_bytes: str, speed: float
) -> tuple[ProductInstruction, ...]:
    """Each needs an addition too. `speed` is what the ports then allow for 16 bits.

    `vpmaddubsw` saturates, so it takes only the bytes that are known, or made, to fit it.
    """
    separate = partial(ProductInstruction, I32, feature=feature, accumulates=False)
    saturating = partial(separate, intrinsic=of_bytes, join_halves=of_pairs)
    return (
        saturating(U8, I8),
        separate(I16, I16, intrinsic=of_pairs, block=384, speed=speed),
        saturating(I8, U8, halves=True, block=32, speed=1.6 * speed),
    )


AVX2 = Target(
    baseline="x86-64-avx2",
    architecture="x86-64",
    features=frozenset({"avx2", "fma", "f16c"}),
    extensions=frozenset({"avxvnni"}),
    vector_bytes=32,
    product_tile=(6, 2),
    byte_lookup="llvm.x86.avx2.pshuf.b",
    products=(
        *_dot_products("avxvnni", 256),
        *_pair_products("avx2", "llvm.x86.avx2.pmadd.wd", "llvm.x86.avx2.pmadd.ub.sw", 1.5),
    ),
    absorbs_transpose=absorbs_transpose,
)

AVX512 = Target(
    baseline="x86-64-avx512",
    architecture="x86-64",
    features=AVX2.features | {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    extensions=frozenset({"avx512vnni"}),
    vector_bytes=64,
    product_tile=(8, 3),
    byte_lookup="llvm.x86.avx512.pshuf.b.512",
    products=(
        *_dot_products("avx512vnni", 512),
        *_pair_products(
            "avx512bw", "llvm.x86.avx512.pmaddw.d.512", "llvm.x86.avx512.pmaddubs.w.512", 1
        ),
    ),
    absorbs_transpose=absorbs_transpose,
)
