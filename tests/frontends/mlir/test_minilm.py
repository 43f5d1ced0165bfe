"""MiniLM as torch-mlir exports it, against what PyTorch computed."""

import numpy as np
import pytest
from platformdirs import user_cache_path

import tilewright as tw
from tests.support import assert_close

MODEL = user_cache_path("tilewright-models") / "minilm-mlir" / "model.mlir"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not MODEL.exists(), reason="run benchmarks/export_mlir.py first"),
]


def test_it_matches_pytorch():
    sample = dict(np.load(MODEL.with_name("sample.npz")))
    expected = sample.pop("result0")
    assert_close(tw.compile(MODEL, cache=False).run(sample)["result0"], expected)


def test_its_attentions_and_norms_are_raised():
    assert tw.explain(MODEL).raised == {"attention": 6, "layer_norm": 13, "gelu": 6}
