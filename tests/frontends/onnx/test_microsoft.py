"""ONNX Runtime's fused norms, activations and products, against ONNX Runtime."""

import numpy as np
import pytest

from benchmarks.fetch_models import fetch
from tests.frontends.onnx.compiled import assert_compiled_matches_peer, fed, lowered
from tests.frontends.onnx.support import assert_matches_peer, data, single, weights
from tilewright.frontends.onnx.files import element_type
from tilewright.ir.composites import Attention


def contrib(op, *operands, **options):
    return single(op, *operands, domain="com.microsoft", **options)


def with_sum_only(case):
    """The peer leaves the statistics unwritten."""
    model, _ = case
    model.graph.node[0].output[1:3] = ["", ""]
    del model.graph.output[1:3]
    return case


X, SKIP, GAIN, SHIFT, BIAS = data(2, 3, 8), fed(weights(2, 3, 8)), *weights(3, 8)
IDS, FLAGS = fed([[4, 0, 6], [1, 1, 5]], np.int32), fed([[1, 1, 0], [1, 0, 0]], np.int32)
TABLES = weights(7, 8), weights(9, 8)
CASES = {
    "gelu": contrib("Gelu", X),
    "bias gelu": contrib("BiasGelu", X, BIAS),
    "fast gelu": contrib("FastGelu", X, BIAS),
    "quick gelu": contrib("QuickGelu", X),
    "quick gelu as silu": contrib("QuickGelu", X, alpha=1.0),
    "simplified": single("SimplifiedLayerNormalization", X, weights(3, 8), axis=1, outputs=2),
    "skip": with_sum_only(contrib("SkipLayerNormalization", X, SKIP, GAIN, SHIFT, BIAS, outputs=4)),
    "shared skip": contrib("SkipLayerNormalization", X, weights(3, 8), GAIN, epsilon=0.1),
    "simplified skip": with_sum_only(
        contrib("SkipSimplifiedLayerNormalization", X, SKIP, GAIN, BIAS, outputs=4)
    ),
    "embedding": contrib(
        "EmbedLayerNormalization", IDS, FLAGS, *TABLES, weights(2, 8), GAIN, SHIFT, FLAGS, outputs=3
    ),
    "embedding by positions": contrib(
        "EmbedLayerNormalization", IDS, None, *TABLES, None, GAIN, SHIFT, None, IDS, outputs=2
    ),
    "product": contrib("FusedMatMul", data(2, 4, 3), data(2, 5, 4), transA=1, transB=1, alpha=0.5),
    "product with batches inside": contrib(
        "FusedMatMul", data(3, 2, 6, 4), data(5, 2, 6, 4), transBatchA=1, transBatchB=1, transB=1
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_means_what_the_peer_computes(name):
    assert_matches_peer(*CASES[name])


@pytest.mark.slow
def test_minilm_after_the_transformer_optimiser():
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(str(fetch("minilm")), "bert", 12, 384, opt_level=0).model
    assert {"Attention", "SkipLayerNormalization"} <= {node.op_type for node in model.graph.node}
    nodes, _ = lowered(model, "decompose")
    assert sum(isinstance(node.op, Attention) for node in nodes) == 6
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 37))
    mask = (np.arange(37) < [[37], [21]]).astype(np.int64)
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    declared = {x.name: element_type(x.type.tensor_type.elem_type) for x in model.graph.input}
    assert_compiled_matches_peer(model, {k: x.astype(declared[k]) for k, x in feed.items()}, 1e-4)
