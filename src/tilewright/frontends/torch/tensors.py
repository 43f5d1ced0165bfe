"""PyTorch's tensors as NumPy arrays, and the order in which they lie in memory. Nothing copies."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.errors import UnsupportedError
from tilewright.ir.dtypes import ALL, Array, DType

Tensor: TypeAlias = Any
"""A real tensor, or one of the stand-ins with symbolic sizes that tracing leaves in a graph."""

_TORCH_TYPES = {
    dtype: getattr(torch, dtype.name)
    for dtype in ALL
    if hasattr(torch, dtype.name) and not dtype.name.endswith(("int2", "int4"))
}
_NUMPY_TYPES = {theirs: ours for ours, theirs in _TORCH_TYPES.items()}


def element_type(dtype: Any) -> DType:
    if dtype not in _NUMPY_TYPES:
        raise UnsupportedError(f"{dtype} tensors are not supported")
    return _NUMPY_TYPES[dtype]


def require_dense(tensor: Tensor) -> None:
    if tensor.device.type != "cpu" or tensor.layout != torch.strided:
        raise UnsupportedError(
            f"a tensor is {tensor.layout} on {tensor.device}, not dense on the CPU"
        )


address_of = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)
"""For reading. Unlike `data_ptr`, it leaves a storage marked as copy-on-write."""


class _Loan:
    """Lends NumPy a tensor's memory. `Tensor.numpy` would forbid resizing it ever after."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage, width = tensor.untyped_storage(), tensor.element_size()
        self.__array_interface__ = {
            "data": (address_of(tensor), False),
            "shape": tuple(tensor.shape),
            "strides": None
            if tensor.is_contiguous()
            else tuple(n * width for n in tensor.stride()),
            "typestr": f"<u{width}",
            "version": 3,
        }


def as_array(tensor: Tensor) -> Array:
    """It must not be read once the tensor has been resized."""
    dtype = element_type(tensor.dtype)
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    return np.asarray(_Loan(tensor.resolve_neg())).view(dtype)


def as_tensor(array: Array) -> Tensor:
    """The floats of `ml_dtypes` cross as integers."""
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_TORCH_TYPES[array.dtype])


def _is_same(x: Any, y: Any) -> bool:
    """Whatever the symbols are. SymPy is slow to say so, and is spared the plain cases."""
    if isinstance(x, torch.SymInt):
        if isinstance(y, torch.SymInt) and x.node.expr == y.node.expr:
            return True
        if x.node.expr.is_Symbol and isinstance(y, int):
            return False
    return bool(statically_known_true(x == y))


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The permutation that makes `tensor` contiguous. None if it has gaps or repeats."""
    # In strides PyTorch counts an empty axis as 1, which shows where a size depends on data.
    return _order(tensor, lambda size: size) or _order(tensor, partial(torch.sym_max, 1))


def _order(tensor: Tensor, extent: Callable[[Any], Any]) -> tuple[int, ...] | None:
    long = [axis for axis, size in enumerate(tensor.shape) if not _is_same(size, 1)]
    inner_first: list[int] = []
    stride = 1
    for _ in long:
        unplaced = (axis for axis in reversed(long) if axis not in inner_first)
        axis = next((a for a in unplaced if _is_same(tensor.stride(a), stride)), -1)
        if axis < 0:
            return None
        inner_first.append(axis)
        stride = stride * extent(tensor.shape[axis])
    return tuple(inner_first.pop() if axis in long else axis for axis in range(tensor.ndim))


def is_whole(tensor: Tensor) -> bool:
    """Whether it starts with its storage, and has no gaps."""
    return statically_known_true(tensor.storage_offset() == 0) and memory_order(tensor) is not None


def output_order(tensor: Tensor) -> tuple[int, ...]:
    return memory_order(tensor) or tuple(range(tensor.ndim))


def inverse(order: tuple[int, ...]) -> list[int]:
    return [int(axis) for axis in np.argsort(order)]


def span(tensor: Tensor) -> int:
    """How many elements of its storage lie from its first to its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 if tensor.numel() else 0


def spanned(tensor: Tensor) -> Tensor:
    return tensor.as_strided([span(tensor)], [1])


def whole_storage(tensor: Tensor) -> Tensor:
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
