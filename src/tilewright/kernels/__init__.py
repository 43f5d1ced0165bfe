"""Kernels, each written once against the vector IR for every target."""

from collections.abc import Callable

from tilewright.ir.builder import Builder
from tilewright.ir.composites import Attention
from tilewright.ir.ops import Kernel
from tilewright.kernels.attention import emit_attention
from tilewright.kernels.loops import emit_loops
from tilewright.kernels.matmul import emit_matmul
from tilewright.kernels.pointwise import has_own_code
from tilewright.kernels.sequential import emit_sequential
from tilewright.kernels.task import Launch, Task
from tilewright.kernels.transpose import emit_transpose
from tilewright.passes.decompose import decompose_where
from tilewright.targets import Target
from tilewright.vector.ir import Module

EMITTERS: dict[str, Callable[[Task], Launch]] = {
    "matmul": emit_matmul,
    "attention": emit_attention,
    "reduce": emit_loops,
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
    decompose_where(body, lambda node: not (has_own_code(node) or isinstance(node.op, Attention)))
    return EMITTERS[kernel.kind](Task(module, name, body, target))
