"""Every kind of kernel: the ops that it is built around, its arithmetic and its emitter."""

from functools import cache

from tilewright.ir import ops
from tilewright.ir.algorithms.boxes import PoolBoxes
from tilewright.ir.algorithms.elimination import Eliminate
from tilewright.ir.algorithms.forest import Forest
from tilewright.ir.algorithms.recurrence import Recurrence
from tilewright.ir.algorithms.suppression import Suppress
from tilewright.ir.composites import Attention, Conv
from tilewright.ir.convolution import Patches, is_pool
from tilewright.ir.graph import Node, Op
from tilewright.ir.kernels import Description
from tilewright.ir.scaled import Narrow, ScaledAttention
from tilewright.ir.sizes import Size, maximum, minimum, product
from tilewright.plans.products import Product, ScaledProduct
from tilewright.plans.winograd import Winograd

FEW_QUERIES = 3


class MatMulKernel(Description):
    """One or more products of the same A, and their epilogues. A may be an image's patches."""

    kind = "matmul"
    around = (Product, ScaledProduct)
    has_epilogue = narrows = is_arranged = True
    emitter = "products.matmul:launch_matmul"

    @staticmethod
    def flops(anchor: Node, count: Size) -> Size:
        op, depth = anchor.op, anchor.operands[0].shape[-1]
        if isinstance(op, ScaledProduct):
            depth = depth // op.format.left_words * op.format.block
        return 2 * count * depth


class SeparableKernel(Description):
    """A depthwise `Conv`, and a product whose A is its result, which is never stored."""

    kind = "conv"
    has_epilogue = is_arranged = True
    emitter = "products.matmul:launch_separable"


class BandedKernel(Description):
    """A convolution, and a depthwise `Conv` or a pool of its result, which is never stored."""

    kind = "conv"
    has_epilogue = is_arranged = True
    emitter = "windows.bands:launch_bands"


class WinogradKernel(Description):
    kind = "conv"
    around = (Winograd,)
    has_epilogue = is_arranged = True
    emitter = "products.winograd:launch_winograd"

    @staticmethod
    def flops(anchor: Node, count: Size) -> Size:
        """As the direct method would count, so that rates compare."""
        return 2 * count * anchor.operands[1].shape[0]


class DepthwiseKernel(Description):
    """A `Conv` in which each output channel reads one input channel, or a few."""

    kind = "conv"
    around = (Conv,)
    has_epilogue = narrows = is_arranged = True
    emitter = "windows.slide:launch_slide"

    @staticmethod
    def flops(anchor: Node, count: Size) -> Size:
        return 2 * count * product(anchor.operands[1].shape[:-1])


class PoolKernel(Description):
    """A `Reduce` of the windows over an image."""

    kind = "reduce"
    has_epilogue = narrows = is_arranged = True
    emitter = "windows.slide:launch_slide"


class NarrowKernel(Description):
    """Turns the A of scaled products into blocks. It may compute A too, as for a norm."""

    kind = "narrow"
    around = (Narrow,)
    emitter = "products.narrow:emit_narrow"


def has_few_queries(attention: Node) -> Size:
    """1 in a call that takes dot products, and 0 in one that takes panels.

    Probabilities that are reweighed need their totals first, which only panels have.
    """
    assert isinstance(attention.op, Attention)
    if attention.op.reweigh or attention.op.packed:
        return 0
    return minimum(maximum(FEW_QUERIES + 1 - attention.shape[-2], 0), 1)


class AttentionKernel(Description):
    kind = "attention"
    around = (Attention, ScaledAttention)
    has_epilogue = True
    emitter = "attention:emit_attention"

    @staticmethod
    def flops(anchor: Node, count: Size) -> Size:
        """A ragged one may have fewer keys."""
        assert isinstance(anchor.op, Attention)
        q, (*_, keys, width) = anchor.operands[0], anchor.op.padded_shape(anchor.operands, 2)
        return 2 * product(q.shape[:-1]) * keys * (q.shape[-1] + width)


class RecurrenceKernel(Description):
    kind = "recurrent"
    around = (Recurrence,)
    emitter = "products.recurrence:emit_recurrence"

    @staticmethod
    def flops(anchor: Node, count: Size) -> Size:
        (gates, _, hidden, _), (_, rounds, batch, _) = anchor.operands[0].shape, anchor.shape
        return 2 * (rounds - 1) * batch * gates * hidden * hidden


class LoopKernel(Description):
    """A loop nest over the shape that its outputs share. It has no anchor."""

    kind = "elementwise"
    emitter = "loops:emit_loops"


class TransposeKernel(Description):
    """Its anchor is its only output."""

    kind = "transpose"
    emitter = "transpose:emit_transpose"


class BoxKernel(Description):
    kind = "reduce"
    around = (PoolBoxes,)
    has_epilogue = True
    emitter = "algorithms.boxes:emit_boxes"


class ScanKernel(Description):
    around = (ops.Scan,)
    emitter = "algorithms.sequential:emit_scan"


class TruePositionsKernel(Description):
    around = (ops.TruePositions,)
    emitter = "algorithms.sequential:emit_true_positions"


class ScatterKernel(Description):
    around = (ops.Scatter,)
    emitter = "algorithms.sequential:emit_scatter"


class SortKernel(Description):
    around = (ops.ArgSort,)
    emitter = "algorithms.sorting:emit_sort"


class EliminationKernel(Description):
    around = (Eliminate,)
    emitter = "algorithms.elimination:emit_elimination"


class ForestKernel(Description):
    kind = "forest"
    around = (Forest,)
    emitter = "algorithms.forest:emit_forest"


class SuppressionKernel(Description):
    kind = "suppress"
    around = (Suppress,)
    emitter = "algorithms.suppression:emit_suppression"


def kernel_around(node: Node) -> type[Description] | None:
    """None if the node is fused into another's kernel, or into a loop nest."""
    return PoolKernel if is_pool(node) else _by_op().get(type(node.op))


def kernel_with_epilogue(node: Node) -> type[Description] | None:
    kernel = kernel_around(node)
    return kernel if kernel and kernel.has_epilogue else None


def slides_over_image(node: Node) -> bool:
    """Whether it is a convolution or a pool, whose kernel pads the image as it reads it."""
    if isinstance(node.op, ops.MatMul):
        return isinstance(node.operands[0].op, Patches)
    return isinstance(node.op, Conv | Winograd) or is_pool(node)


@cache
def _by_op() -> dict[type[Op], type[Description]]:
    return {op: kernel for kernel in Description.__subclasses__() for op in kernel.around}
