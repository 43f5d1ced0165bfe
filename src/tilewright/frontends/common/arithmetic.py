"""Functions of floats that the IR has no op for."""

import math

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import BOOL, F64, I32, I64
from tilewright.ir.graph import Node


def _is_negative(b: Builder, x: Node) -> Node:
    """The sign bit of an f32 or f64, which zeros have too."""
    return b.apply(fn.LT, b.emit(ops.Bitcast(I64 if x.dtype == F64 else I32), x), 0)


def copysign(b: Builder, x: Node, sign: Node) -> Node:
    size = b.apply(fn.ABS, x)
    return b.select(_is_negative(b, sign), b.apply(fn.NEG, size), size)


def truncate(b: Builder, x: Node) -> Node:
    return b.select(b.apply(fn.LT, x, 0), b.apply(fn.CEIL, x), b.apply(fn.FLOOR, x))


def atan2(b: Builder, y: Node, x: Node) -> Node:
    rise, run = b.apply(fn.ABS, y), b.apply(fn.ABS, x)
    # 0/0 counts as 0, and inf/inf as 1.
    slope = b.select(
        b.apply(fn.EQ, rise, run), b.cast(b.cast(run, BOOL), x.dtype), b.div(rise, run)
    )
    angle = b.apply(fn.ATAN, slope)
    return copysign(b, b.select(_is_negative(b, x), b.sub(math.pi, angle), angle), y)
