"""x86-64."""

from tilewright.ir.dtypes import I8, I16, I32, U8
from tilewright.targets.target import Position, Product, Target, keeps_rows, swaps_rows_and_columns


def absorbs_transpose(permutation: tuple[int, ...], position: Position) -> bool:
    """Products take either order of a matrix. Elementwise loops need their rows contiguous."""
    if position is Position.ELSEWHERE:
        return keeps_rows(permutation)
    return keeps_rows(permutation) or swaps_rows_and_columns(permutation)


def _dot_products(feature: str, bits: int) -> tuple[Product, ...]:
    """VNNI multiplies unsigned by signed bytes, and either may be A's."""
    intrinsic = f"llvm.x86.avx512.vpdpbusd.{bits}"
    return Product(I32, U8, I8, feature, intrinsic), Product(I32, I8, U8, feature, intrinsic)


def _pair_product(feature: str, intrinsic: str) -> Product:
    """Without VNNI bytes go through 16 bits, because `vpmaddubsw` saturates."""
    return Product(I32, I16, I16, feature, intrinsic, accumulates=False)


AVX2 = Target(
    baseline="x86-64-avx2",
    architecture="x86-64",
    features=frozenset({"avx2", "fma", "f16c"}),
    extensions=frozenset({"avxvnni"}),
    vector_bytes=32,
    product_tile=(6, 2),
    products=(*_dot_products("avxvnni", 256), _pair_product("avx2", "llvm.x86.avx2.pmadd.wd")),
    absorbs_transpose=absorbs_transpose,
)

AVX512 = Target(
    baseline="x86-64-avx512",
    architecture="x86-64",
    features=AVX2.features | {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    extensions=frozenset({"avx512vnni"}),
    vector_bytes=64,
    product_tile=(8, 3),
    products=(
        *_dot_products("avx512vnni", 512),
        _pair_product("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
    ),
    absorbs_transpose=absorbs_transpose,
)
