"""x86-64."""

from dataclasses import replace
from typing import Any

from tilewright.ir.dtypes import F32, I8, I16, I32, U8, DType
from tilewright.ir.formats import NumberFormat
from tilewright.ir.formats.codings import Coding
from tilewright.records import record
from tilewright.targets import amx
from tilewright.targets.dot_products import DotProduct, in_order
from tilewright.targets.paired import PairedSteps
from tilewright.targets.target import Position, Target, keeps_rows, swaps_rows_and_columns
from tilewright.vector import ir
from tilewright.vector.builder import Builder, Values
from tilewright.vector.instructions import ProductInstruction
from tilewright.vector.ir import Type, Value


def absorbs_transpose(permutation: tuple[int, ...], position: Position) -> bool:
    """Products take either order of a matrix. Elementwise loops need their rows contiguous."""
    if position is Position.ELSEWHERE:
        return keeps_rows(permutation)
    return keeps_rows(permutation) or swaps_rows_and_columns(permutation)


@record
class PairSums(DotProduct):
    """It gives its dot products, which a further instruction adds to the sums."""

    def emit(self, b: Builder, total: Value, left: Value, right: Value, *masks: Value) -> Value:
        term = self._term(b, in_order(left, right), total.type)
        # LLVM would regroup a chain of additions, which takes more registers than there are.
        floats = b.bitcast(b.bitcast(total, term.dtype) + term, F32)
        fence = ir.Intrinsic(f"llvm.arithmetic.fence.v{floats.type.shape[0]}f32")
        return b.bitcast(b.emit(fence, [floats], floats.type), total.dtype)

    def _term(self, b: Builder, factors: Values, sums: Type) -> Value:
        return b.emit(ir.Intrinsic(self.intrinsic), factors, sums)


@record
class BytePairSums(PairSums):
    """`vpmaddubsw` gives two 16-bit sums in each lane, and saturates. `join` adds those two."""

    join: str = ""

    def is_exact(self, left: DType, right: DType, pairs_fit: bool) -> bool:
        return pairs_fit and super().is_exact(left, right, pairs_fit)

    def _term(self, b: Builder, factors: Values, sums: Type) -> Value:
        return self._join(b, self._halves(b, factors, sums))

    def _halves(self, b: Builder, factors: Values, sums: Type) -> Value:
        return super()._term(b, factors, sums.reinterpreted(I16))

    def _join(self, b: Builder, halves: Value) -> Value:
        operands = [halves, b.constant(1, halves.type)]
        return b.emit(ir.Intrinsic(self.join), operands, halves.type.reinterpreted(I32))


@record
class HalfSums(BytePairSums):
    """The two are joined only at the end of a block, whose values are scaled so that they fit."""

    def is_exact(self, left: DType, right: DType, pairs_fit: bool) -> bool:
        return False

    def format(self, coding: Coding) -> NumberFormat:
        return replace(super().format(coding), halves=True)

    def joined(self, b: Builder, sums: Value) -> Value:
        return self._join(b, b.bitcast(sums, I16))

    def _term(self, b: Builder, factors: Values, sums: Type) -> Value:
        return self._halves(b, factors, sums)


def _vnni(feature: str, lanes: int, tile: tuple[int, int]) -> tuple[ProductInstruction, ...]:
    """It multiplies unsigned by signed bytes, and either may be A's."""

    def dot(left: DType, right: DType, mnemonic: str, **more: Any) -> DotProduct:
        intrinsic = f"llvm.x86.avx512.{mnemonic}.{32 * lanes}"
        return DotProduct.of(left, right, lanes, tile, mnemonic, feature, intrinsic, **more)

    return (
        dot(U8, I8, "vpdpbusd", block=384, speed=3.5),
        dot(I8, U8, "vpdpbusd", block=384, speed=3.5),
        dot(I16, I16, "vpdpwssd", block=384, speed=1.9),
    )


def _pair_sums(
    feature: str, lanes: int, tile: tuple[int, int], of_pairs: str, of_bytes: str, speed: float
) -> tuple[ProductInstruction, ...]:
    """`speed` is what the ports allow for 16 bits. One row of registers holds the terms."""
    sizes = lanes, (tile[0] - 1, tile[1])
    bytes = *sizes, "vpmaddubsw", feature, of_bytes
    return (
        BytePairSums.of(U8, I8, *bytes, join=of_pairs),
        PairSums.of(I16, I16, *sizes, "vpmaddwd", feature, of_pairs, block=384, speed=speed),
        HalfSums.of(I8, U8, *bytes, join=of_pairs, block=32, speed=1.6 * speed),
    )


_YMM_TILE, _ZMM_TILE = (6, 2), (8, 3)
_ZMM_VNNI = _vnni("avx512vnni", 16, _ZMM_TILE)

AVX2 = Target(
    baseline="x86-64-avx2",
    architecture="x86-64",
    features=frozenset({"avx2", "fma", "f16c"}),
    extensions=frozenset({"avxvnni"}),
    vector_bytes=32,
    product_tile=_YMM_TILE,
    byte_lookup="llvm.x86.avx2.pshuf.b",
    products=(
        *_vnni("avxvnni", 8, _YMM_TILE),
        *_pair_sums(
            "avx2", 8, _YMM_TILE, "llvm.x86.avx2.pmadd.wd", "llvm.x86.avx2.pmadd.ub.sw", 1.5
        ),
    ),
    absorbs_transpose=absorbs_transpose,
)

AVX512 = Target(
    baseline="x86-64-avx512",
    architecture="x86-64",
    features=AVX2.features | {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    extensions=frozenset({"avx512vnni", "amx", "paired"}),
    vector_bytes=64,
    product_tile=_ZMM_TILE,
    byte_lookup="llvm.x86.avx512.pshuf.b.512",
    fence="v",
    products=(
        *amx.beside(_ZMM_VNNI),
        *(PairedSteps.of(x) for x in _ZMM_VNNI if x.left == I16),
        *_ZMM_VNNI,
        *_pair_sums(
            "avx512bw",
            16,
            _ZMM_TILE,
            "llvm.x86.avx512.pmaddw.d.512",
            "llvm.x86.avx512.pmaddubs.w.512",
            1,
        ),
    ),
    absorbs_transpose=absorbs_transpose,
)
