"""A real model, from the model hub."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import tilewright as tw
from benchmarks.fetch_models import fetch
from tests.native import RUNNABLE
from tests.support import assert_close

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("target", "optimize"), [*((name, True) for name in RUNNABLE), ("host", False)]
)
def test_one_compile_matches_onnx_runtime_at_any_size(target, optimize):
    model = tw.compile(fetch("minilm"), target=target, optimize=optimize)
    peer = onnxruntime.InferenceSession(fetch("minilm"))
    for batch, length in [(1, 1), (1, 7), (3, 33), (2, 130)]:
        ids = np.random.default_rng(0).integers(0, 30522, (batch, length))
        mask = np.arange(length) <= np.linspace(length // 2, length, batch)[:, None]
        feed = {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": ids % 2,
        }
        assert_close(model.run(feed)["last_hidden_state"], peer.run(None, feed)[0], 1e-4)


def test_everything_is_raised_and_fused():
    report = tw.explain(fetch("minilm"), target="x86-64-avx2")
    assert report.raised == {"attention": 6, "layer_norm": 13, "gelu": 6}
    assert len(report.kernels) <= 50
    assert "transpose" not in {kernel.kind for kernel in report.kernels}


def test_the_semantic_search_example():
    example = Path(__file__).parents[1] / "examples" / "semantic_search.py"
    ranking = subprocess.check_output([sys.executable, example, "Will it be wet?"], text=True)
    assert "Heavy rain" in ranking.splitlines()[0]
