"""Refuses an old PyTorch, before any module here imports what that lacks."""

import torch

from tilewright.errors import UnsupportedError

if [int(part) for part in torch.__version__.split(".")[:2]] < [2, 10]:
    raise UnsupportedError(
        f"Tilewright needs PyTorch 2.10 or later, and this is {torch.__version__}: "
        "upgrade it with `pip install -U torch`"
    )
