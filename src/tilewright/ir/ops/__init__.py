"""The primitive ops. Operands never broadcast implicitly, and axes are never negative."""

from tilewright.ir.ops.contractions import ArgSort, MatMul, Reduce, Scan, TruePositions
from tilewright.ir.ops.control import If, Loop
from tilewright.ir.ops.leaves import Constant, Input, Iota, Sizes
from tilewright.ir.ops.movement import AlongAxis, Concat, Gather, Pad, Scatter
from tilewright.ir.ops.pointwise import Bitcast, Cast, Elementwise, Pointwise
from tilewright.ir.ops.structure import Append, BindSize, Kernel, MultiResult, Result, Seed
from tilewright.ir.ops.views import Broadcast, Reshape, Slice, Transpose, View, Windows

__all__ = [
    "AlongAxis",
    "Append",
    "ArgSort",
    "BindSize",
    "Bitcast",
    "Broadcast",
    "Cast",
    "Concat",
    "Constant",
    "Elementwise",
    "Gather",
    "If",
    "Input",
    "Iota",
    "Kernel",
    "Loop",
    "MatMul",
    "MultiResult",
    "Pad",
    "Pointwise",
    "Reduce",
    "Reshape",
    "Result",
    "Scan",
    "Scatter",
    "Seed",
    "Sizes",
    "Slice",
    "Transpose",
    "TruePositions",
    "View",
    "Windows",
]
