"""Notices that PyTorch has handed out a pointer through which a storage can be written.

A storage that is marked copy-on-write loses the mark at that moment. Here nothing else shares it,
so it is neither copied nor moved. Only storages that PyTorch allocated itself can be marked.
"""

from contextlib import suppress
from weakref import WeakKeyDictionary

import torch

from tilewright.frontends.torch.tensors import Tensor

_marks: WeakKeyDictionary[object, object] = WeakKeyDictionary()
"""What tells each storage's latest mark from earlier ones, as several graphs may watch it."""


def mark(tensor: Tensor) -> object:
    """Something for `is_untouched`, or None if the storage cannot be watched."""
    storage = tensor.untyped_storage()
    if not torch._C._is_cow_tensor(tensor):
        _marks.pop(storage, None)
        # Without `const_data_ptr`, our own look at the address would remove every mark.
        with suppress(RuntimeError):
            if hasattr(tensor, "const_data_ptr"):
                torch._lazy_clone(tensor.detach())
    return _marks.setdefault(storage, object()) if torch._C._is_cow_tensor(tensor) else None


def is_untouched(tensor: Tensor, since: object) -> bool:
    return torch._C._is_cow_tensor(tensor) and _marks.get(tensor.untyped_storage()) is since
