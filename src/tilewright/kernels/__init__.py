"""Kernels, each written once against the vector IR for every target."""

from collections.abc import Callable
from typing import Any

from tilewright.ir import kernels
from tilewright.kernels.attention import emit_attention
from tilewright.kernels.boxes import emit_boxes
from tilewright.kernels.forest import emit_forest
from tilewright.kernels.launches import CallSite, Launch
from tilewright.kernels.loops import emit_loops
from tilewright.kernels.products.matmul import launch_matmul, launch_separable
from tilewright.kernels.products.narrow import emit_narrow
from tilewright.kernels.products.winograd import launch_winograd
from tilewright.kernels.sequential import emit_scan, emit_scatter, emit_true_positions
from tilewright.kernels.sorting import emit_sort
from tilewright.kernels.suppression import emit_suppression
from tilewright.kernels.task import Task
from tilewright.kernels.transpose import emit_transpose
from tilewright.kernels.windows.slide import launch_slide

ARRANGED: dict[type[kernels.Description], Callable[[CallSite, Any], Launch]] = {
    kernels.MatMulKernel: launch_matmul,
    kernels.SeparableKernel: launch_separable,
    kernels.WinogradKernel: launch_winograd,
    kernels.DepthwiseKernel: launch_slide,
    kernels.PoolKernel: launch_slide,
}
"""Kernels that are arrangements of routines, and emit no code themselves."""

EMITTERS: dict[type[kernels.Description], Callable[[Task, Any], Launch]] = {
    kernels.NarrowKernel: emit_narrow,
    kernels.AttentionKernel: emit_attention,
    kernels.BoxKernel: emit_boxes,
    kernels.LoopKernel: emit_loops,
    kernels.TransposeKernel: emit_transpose,
    kernels.ScanKernel: emit_scan,
    kernels.SortKernel: emit_sort,
    kernels.TruePositionsKernel: emit_true_positions,
    kernels.ScatterKernel: emit_scatter,
    kernels.ForestKernel: emit_forest,
    kernels.SuppressionKernel: emit_suppression,
}
"""Kernels that write a task function of their own, from a body that is decomposed."""
