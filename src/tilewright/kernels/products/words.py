"""Operands of a widening product, seen as matrices of words.

A word is the `ways` consecutive steps of K that one instruction multiplies. So a widening product
reads words exactly as a plain one reads elements, and with one way a word is an element. Where K
ends within a word, the rest of it is 0.
"""

from functools import reduce

import numpy as np

from tilewright.ir.dtypes import DType
from tilewright.ir.sizes import Size, ceil_div
from tilewright.kernels.blocks import Span
from tilewright.kernels.matrices import Matrix, address_of, stage, transpose_block
from tilewright.kernels.routines import Frame
from tilewright.kernels.scalars import conversions
from tilewright.vector.ir import Type, Value


def word_type(dtype: DType, ways: int) -> DType:
    return dtype if ways == 1 else _unsigned(dtype.itemsize * ways)


def _unsigned(nbytes: int) -> DType:
    return np.dtype(f"u{nbytes}")


def has_rows_of_words(source: Matrix, dtype: DType, ways: int) -> bool:
    """Whether it lies in memory with K along its rows, in whole words."""
    layout = source.in_memory
    if not layout or source.node.dtype != dtype or layout.column_stride != 1:
        return False
    return layout.row_stride % ways == 0 and source.columns % ways == 0


def interleave(
    frame: Frame,
    source: Matrix,
    depth: Span,
    columns: Span,
    to: Value,
    stride: Size,
    dtype: DType,
    ways: int,
) -> None:
    """Copies a block with K down its columns to `to`, as rows of words `stride` apart."""
    if ways == 1:
        stage(frame, source, depth, columns, to, stride, dtype)
        return
    b, elements, word = frame.b, frame.elements, word_type(dtype, ways)
    count = ceil_div(depth[1], ways)
    if (layout := source.in_memory) and has_rows_of_words(source.flipped, dtype, ways):
        start, apart = address_of(frame, layout, depth[0], columns[0]), layout.column_stride // ways
        transpose_block(frame, word, start, apart, to, stride, count, columns[1])
        return

    def field(k: Size, j: Size, way: int) -> Value:
        def read() -> list[Value]:
            value = elements.value(source.node, source.index(depth[0] + k + way, columns[0] + j))
            if source.node.dtype != dtype:
                value = conversions.cast(b, value, dtype)
            bits = b.bitcast(conversions.encode(b, value, dtype), _unsigned(dtype.itemsize))
            return [b.convert(bits, word) << 8 * dtype.itemsize * way]

        if way == 0 or source.rows % ways == 0:
            return read()[0]
        exists = b.size(k + way) < b.size(depth[1])
        return b.branch(exists, read, lambda: [b.constant(0, Type(word))])[0]

    with b.each(count) as i:

        def copy(j: Size) -> None:
            fields = [field(i * ways, j, way) for way in range(ways)]
            elements.store(reduce(Value.__or__, fields), to, i * stride + j, word)

        elements.across(columns[1], copy)
