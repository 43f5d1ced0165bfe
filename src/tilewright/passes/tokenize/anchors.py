"""The ops that a kernel is built around. Every other op is fused into one of those, or a nest."""

from tilewright.ir import kernels, ops
from tilewright.ir.boxes import PoolBoxes
from tilewright.ir.composites import Attention, Conv
from tilewright.ir.convolution import Patches, is_pool
from tilewright.ir.forest import Forest
from tilewright.ir.graph import Node, Op
from tilewright.ir.kernels import Description
from tilewright.ir.scaled import Narrow, ScaledAttention
from tilewright.ir.suppression import Suppress
from tilewright.plans.products import Product, ScaledProduct
from tilewright.plans.winograd import Winograd

WITH_EPILOGUE: dict[type[Op], type[Description]] = {
    Product: kernels.MatMulKernel,
    ScaledProduct: kernels.MatMulKernel,
    ScaledAttention: kernels.AttentionKernel,
    Attention: kernels.AttentionKernel,
    Conv: kernels.DepthwiseKernel,
    Winograd: kernels.WinogradKernel,
    PoolBoxes: kernels.BoxKernel,
}
"""Their kernels also compute the pointwise ops and views that follow."""

ALONE: dict[type[Op], type[Description]] = {
    Narrow: kernels.NarrowKernel,
    ops.Scan: kernels.ScanKernel,
    ops.ArgSort: kernels.SortKernel,
    ops.TruePositions: kernels.TruePositionsKernel,
    ops.Scatter: kernels.ScatterKernel,
    Forest: kernels.ForestKernel,
    Suppress: kernels.SuppressionKernel,
}
"""Their kernels compute nothing else, but for views and generated values among the operands."""


def kernel_with_epilogue(node: Node) -> type[Description] | None:
    return kernels.PoolKernel if is_pool(node) else WITH_EPILOGUE.get(type(node.op))


def slides_over_image(node: Node) -> bool:
    """Whether it is a convolution or a pool, whose kernel pads the image as it reads it."""
    if isinstance(node.op, ops.MatMul):
        return isinstance(node.operands[0].op, Patches)
    return isinstance(node.op, Conv | Winograd) or is_pool(node)
