"""Runs the code for VNNI on any x86-64 CPU, with its instructions in plain arithmetic."""

from dataclasses import replace

from tilewright.ir.dtypes import I32, SIGNED, U32
from tilewright.records import record
from tilewright.targets import find_target
from tilewright.targets.dot_products import DotProduct


def field(b, vector, way):
    bits = 8 * vector.dtype.itemsize
    word = b.bitcast(vector, I32 if vector.dtype in SIGNED else U32)
    return b.bitcast(word << 32 - bits * (way + 1) >> 32 - bits, I32)


@record
class Modelled(DotProduct):
    def emit(self, b, total, left, right):
        for way in range(self.ways):
            total += field(b, left, way) * field(b, right, way)
        return total


def vnni_target():
    """AVX-VNNI's formats and tiles. Only the two instructions themselves are not what runs."""
    target = find_target("x86-64-avx2")
    products = (Modelled(**vars(x)) if x.feature == "avxvnni" else x for x in target.products)
    return replace(target, products=tuple(replace(x, feature="avx2") for x in products))
