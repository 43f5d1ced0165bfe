"""How tracing expands the operators that have no lowering, which is mostly as PyTorch does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._prims_common import is_integer_dtype, suggest_memory_format

from tilewright.frontends.torch.registry import lowering_of
from tilewright.frontends.torch.tensors import Tensor

_DECOMPOSED_TOO = (
    *("_adaptive_avg_pool2d", "adaptive_max_pool2d", "grid_sampler_2d"),
    *("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_bicubic2d"),
    *("upsample_bilinear2d", "upsample_trilinear3d", "_weight_norm_interface", "xlogy"),
    *("bucketize", "dist", "narrow_copy", "new_empty_strided", "unbind_copy"),
)
"""Operators that PyTorch can decompose, though it does not by default."""


def decompositions() -> dict[Any, Any]:
    """What tracing should expand: everything that has no lowering of its own."""
    table = torch.export.default_decompositions().materialize()
    table |= torch._decomp.get_decompositions([getattr(torch.ops.aten, x) for x in _DECOMPOSED_TOO])
    kept = {x: expand for x, expand in table.items() if not (lowering_of(x) or _is_random(x))}
    for name, mend in _MENDED.items():
        packet = getattr(torch.ops.aten, name)
        for target in table.keys() & {getattr(packet, x) for x in packet.overloads()}:
            kept[target] = partial(mend, table[target])
    return kept


def _is_random(target: Any) -> bool:
    """Its decomposition might draw other numbers than eager mode does."""
    return torch.Tag.nondeterministic_seeded in target.tags and not target._can_decompose()


def _keeping_format(expand: Callable[..., Any], x: Tensor, *args: Any) -> Tensor:
    """Eager mode keeps channels last."""
    return expand(x, *args).contiguous(memory_format=suggest_memory_format(x))


def _unless_integers(expand: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    dtype = kwargs.get("dtype")
    return NotImplemented if dtype and is_integer_dtype(dtype) else expand(*args, **kwargs)


_MENDED: dict[str, Callable[..., Any]] = {
    "linspace": _unless_integers,
    "max_unpool2d": _keeping_format,
}
"""Where PyTorch's decomposition differs from its eager operator."""
