"""Kernels, each written once against the vector IR for every target."""

from collections.abc import Callable

from tilewright.ir.builder import Builder
from tilewright.ir.composites import Attention, Conv
from tilewright.ir.convolution import Winograd, is_pool
from tilewright.ir.ops import Kernel
from tilewright.kernels.attention import emit_attention
from tilewright.kernels.depthwise import emit_depthwise, emit_pool
from tilewright.kernels.loops import emit_loops
from tilewright.kernels.matmul import emit_matmul
from tilewright.kernels.pointwise import has_own_code
from tilewright.kernels.sequential import emit_sequential
from tilewright.kernels.task import Launch, Task
from tilewright.kernels.transpose import emit_transpose
from tilewright.kernels.winograd import emit_winograd
from tilewright.passes.decompose import decompose_where
from tilewright.targets import Target
from tilewright.vector.ir import Module


def emit_conv(task: Task) -> Launch:
    for node in task.body.nodes():
        match node.op:
            case Conv():
                return emit_depthwise(task, node)
            case Winograd():
                return emit_winograd(task, node)
    return emit_matmul(task)


def emit_reduce(task: Task) -> Launch:
    pool = next(filter(is_pool, task.body.nodes()), None)
    return emit_pool(task, pool) if pool else emit_loops(task)


EMITTERS: dict[str, Callable[[Task], Launch]] = {
    "matmul": emit_matmul,
    "attention": emit_attention,
    "conv": emit_conv,
    "reduce": emit_reduce,
    "elementwise": emit_loops,
    "copy": emit_loops,
    "transpose": emit_transpose,
    "other": emit_sequential,
}


def emit_kernel(module: Module, name: str, kernel: Kernel, target: Target) -> Launch:
    """Adds the kernel's task function to `module`, and says how to launch it."""
    b = Builder()
    operands = [b.input(x.dtype, x.shape) for x in kernel.body.inputs]
    body = b.finish(*b.inline(kernel.body, operands))
    whole = Attention | Conv | Winograd
    decompose_where(body, lambda node: not (has_own_code(node) or isinstance(node.op, whole)))
    return EMITTERS[kernel.kind](Task(module, name, body, target))
