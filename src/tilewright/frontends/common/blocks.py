"""GGUF's block types, as codings that hold their codes and their scales exactly.

Each type has a function that takes the bytes of its blocks apart: into a byte for each code, and
the fields of the coding's header. `ggml-common.h` declares the layouts.
"""

from collections.abc import Callable
from functools import singledispatch
from typing import Any, TypeAlias

import numpy as np

from tilewright.ir.dtypes import U8, U16, U32, Array
from tilewright.ir.formats.codings import Coding, Field
from tilewright.records import record

Bytes: TypeAlias = Any
"""A row for each block: NumPy's array, or the stand-in for it in `blocks_in_graph`."""

Parts: TypeAlias = tuple[Bytes, dict[str, Bytes]]

_VALUES_AT_ONCE = 1 << 19
"""So many keep NumPy's temporaries in the cache."""

_SIGN = 0x8000

_SCALE, _OFFSET = (Field("d", "f16"),), (Field("m", "f16"),)
_D, _DMIN = Field("d", "f16", shared=True), Field("dmin", "f16", shared=True)
_TWO_SCALES, _TWO_OFFSETS = (_D, Field("s", "i8")), (_DMIN, Field("n", "i8"))

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@record
class Format:
    name: str
    values: int
    nbytes: int
    """Both of one of the file's blocks."""
    coding: Coding
    split: Callable[[Bytes], Parts]

    def depth(self, raw: Array) -> int:
        return int(raw.shape[1]) // self.nbytes * self.values

    def words(self, raw: Array) -> Array:
        """Each row of bytes in the coding, padded with blocks of zeros to whole groups."""
        coding, groups = self.coding, -(-self.depth(raw) // self.coding.span)
        spare = groups * coding.span // self.values * self.nbytes - raw.shape[1]
        words = np.empty((len(raw), groups * coding.words), U32)
        step = max(_VALUES_AT_ONCE // (groups * coding.span), 1)
        for first in range(0, len(raw), step):
            part = raw[first : first + step]
            part = np.pad(part, [(0, 0), (0, spare)]) if spare else np.ascontiguousarray(part)
            codes, fields = self.split(part.reshape(-1, self.nbytes))
            shape = (len(part) * groups, -1, 1)
            fields = {name: x.reshape(shape) for name, x in fields.items()}
            joined = coding.join(codes.reshape(shape), fields)
            words[first : first + step] = joined.reshape(len(part), -1)
        return words


@singledispatch
def spread(data: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` bytes give that many values from their lowest bits, then from the next."""
    if bits == run == 1:
        return np.unpackbits(data.ravel(), bitorder="little").reshape(len(data), -1)
    whole = f"V{run}"  # NumPy moves a run far faster as one element, and shifts words faster.
    runs = np.ascontiguousarray(data.view(whole)).ravel()
    if bits == 8:
        return runs.view(U8).reshape(len(data), -1)
    lanes = runs.view(f"u{min(data.shape[1], 8)}")
    mask = np.full(lanes.itemsize, (1 << bits) - 1, U8).view(lanes.dtype)[0]
    values = np.empty((len(runs), 8 // bits), whole)
    for place in range(8 // bits):
        values[:, place] = (lanes >> place * bits & mask).view(whole)
    return values.view(U8).reshape(len(data), -1)


@singledispatch
def half(x: Bytes, start: int) -> Bytes:
    return x[:, start : start + 2].view(U16)


@singledispatch
def side_by_side(left: Bytes, right: Bytes) -> Bytes:
    return np.hstack([left, right])


@singledispatch
def looked_up(codes: Bytes, table: Array) -> Bytes:
    return table[codes]


def _five_bits(x: Bytes) -> Bytes:
    return spread(x[:, 4:], 4, 16) | spread(x[:, :4], 1, 1) * 16


def _q4_0(x: Bytes) -> Parts:
    return spread(x[:, 2:], 4, 16), {"d": half(x, 0)}


def _q4_1(x: Bytes) -> Parts:
    return spread(x[:, 4:], 4, 16), {"d": half(x, 0), "m": half(x, 2)}


def _q5_0(x: Bytes) -> Parts:
    return _five_bits(x[:, 2:]), {"d": half(x, 0)}


def _q5_1(x: Bytes) -> Parts:
    return _five_bits(x[:, 4:]), {"d": half(x, 0), "m": half(x, 2)}


def _q8_0(x: Bytes) -> Parts:
    return spread(x[:, 2:], 8, 32) ^ 0x80, {"d": half(x, 0)}


def _q2_k(x: Bytes) -> Parts:
    halves = {"d": half(x, 80), "dmin": half(x, 82) ^ _SIGN}
    return spread(x[:, 16:80], 2, 32), {**halves, "s": x[:, :16] & 15, "n": x[:, :16] >> 4}


def _q3_k(x: Bytes) -> Parts:
    codes = spread(x[:, 32:96], 2, 32) | spread(x[:, :32], 1, 32) * 4
    scales = spread(x[:, 96:104], 4, 8) | spread(x[:, 104:108], 2, 4) << 4
    return codes, {"d": half(x, 108), "s": scales - 32}


def _six_bit_header(x: Bytes) -> dict[str, Bytes]:
    """Four bytes each hold the first scales and minima, and atop them two bits of the others."""
    scales, minima, rest = (x[:, at : at + 4] for at in (4, 8, 12))
    return {
        "d": half(x, 0),
        "dmin": half(x, 2) ^ _SIGN,
        "s": side_by_side(scales & 63, rest & 15 | scales >> 6 << 4),
        "n": side_by_side(minima & 63, rest >> 4 | minima >> 6 << 4),
    }


def _q4_k(x: Bytes) -> Parts:
    return spread(x[:, 16:], 4, 32), _six_bit_header(x)


def _q5_k(x: Bytes) -> Parts:
    codes = spread(x[:, 48:], 4, 32) | spread(x[:, 16:48], 1, 32) * 16
    return codes, _six_bit_header(x)


def _q6_k(x: Bytes) -> Parts:
    codes = spread(x[:, :128], 4, 64) | spread(x[:, 128:192], 2, 32) * 16
    return codes, {"d": half(x, 208), "s": x[:, 192:208]}


def _iq4_xs(x: Bytes) -> Parts:
    scales = spread(x[:, 4:8], 4, 1) | spread(x[:, 2:4], 2, 1) << 4
    return spread(x[:, 8:], 4, 16), {"d": half(x, 0), "s": scales - 32}


def _mxfp4(x: Bytes) -> Parts:
    """The scale is 2 to the power of a byte less 128, which a bf16 holds for every byte."""
    powers = np.ldexp(np.float32(1), np.arange(-128, 128, dtype=np.int32)).view(U32) >> 16
    return spread(x[:, 1:], 4, 16), {"e": looked_up(x[:, :1], powers.astype(U16))}


_Q2_K = Coding(2, 16, 16, (_D, Field("s", "u4")), (_DMIN, Field("n", "u4")))
_MXFP4 = Coding(4, 32, 2, (Field("e", "bf16"),), table=_DOUBLED_FP4)

FORMATS = {
    2: Format("Q4_0", 32, 18, Coding(4, 32, 2, _SCALE), _q4_0),
    3: Format("Q4_1", 32, 20, Coding(4, 32, 1, _SCALE, _OFFSET), _q4_1),
    6: Format("Q5_0", 32, 22, Coding(5, 32, 2, _SCALE), _q5_0),
    7: Format("Q5_1", 32, 24, Coding(5, 32, 1, _SCALE, _OFFSET), _q5_1),
    8: Format("Q8_0", 32, 34, Coding(8, 32, 2, _SCALE), _q8_0),
    10: Format("Q2_K", 256, 84, _Q2_K, _q2_k),
    11: Format("Q3_K", 256, 110, Coding(3, 16, 16, _TWO_SCALES), _q3_k),
    12: Format("Q4_K", 256, 144, Coding(4, 32, 8, _TWO_SCALES, _TWO_OFFSETS), _q4_k),
    13: Format("Q5_K", 256, 176, Coding(5, 32, 8, _TWO_SCALES, _TWO_OFFSETS), _q5_k),
    14: Format("Q6_K", 256, 210, Coding(6, 16, 16, _TWO_SCALES), _q6_k),
    20: Format("IQ4_NL", 32, 18, Coding(4, 32, 2, _SCALE, table=_NON_LINEAR), _q4_0),
    23: Format("IQ4_XS", 256, 136, Coding(4, 32, 8, _TWO_SCALES, table=_NON_LINEAR), _iq4_xs),
    39: Format("MXFP4", 32, 17, _MXFP4, _mxfp4),
}
"""By ggml's number for the type."""
