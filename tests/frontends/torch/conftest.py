"""PyTorch is optional, so these tests are all slow, and skip without it."""

from types import SimpleNamespace

import numpy as np
import pytest

from tilewright.ir.interpreter import interpret
from tilewright.ir.verifier import verify


@pytest.fixture
def programs(monkeypatch):
    """Lists the programs that the backend compiles. PyTorch starts afresh, without gradients."""
    import torch

    from tilewright.integrations import torch_backend

    compile_program, seen = torch_backend.compile_program, []

    def record(program, **options):
        verify(program.graph)
        seen.append(program)
        return compile_program(program, **options)

    monkeypatch.setattr(torch_backend, "compile_program", record)
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield seen


@pytest.fixture
def interpreted(monkeypatch):
    """Runs programs in the interpreter, which tests the front end alone. List it first."""
    from tilewright.integrations import torch_backend

    def model_of(program, **options):
        def run(feed):
            return {name: np.array(x, order="C") for name, x in interpret(program, feed).items()}

        return SimpleNamespace(run=run)

    monkeypatch.setattr(torch_backend, "compile_program", model_of)
