"""The attention and rotary operators of both domains, against ONNX Runtime."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.compiled import (
    assert_compiled_matches_peer,
    fed,
    integers,
    lowered,
    run_compiled,
)
from tests.frontends.onnx.support import Fed, assert_matches_peer, data, floats, single, weights
from tilewright.ir.composites import Attention, Rotary

MS = {"domain": "com.microsoft"}
I32 = np.int32
KEPT = np.array([[1, 1, 1, 0, 1], [1, 0, 1, 1, 0]], I32)


def other(*shape):
    """Differs from `data` of the same shape."""
    return Fed(weights(*shape))


def angles(*shape):
    return [function(weights(*shape)) for function in (np.cos, np.sin)]


def standard(*rest, **options):
    return single(
        "Attention", data(2, 6, 3, 8), data(2, 2, 5, 8), data(2, 2, 5, 4), *rest, **options
    )


def fused(*rest, **options):
    operands = data(2, 5, 12), weights(12, 24) / 3, weights(24)
    return single("Attention", *operands, *rest, num_heads=2, **MS, **options)


def multi_head(*rest, **options):
    operands = data(2, 3, 8), data(2, 5, 8), data(2, 5, 12)
    return single("MultiHeadAttention", *operands, *rest, num_heads=2, **MS, **options)


def grouped(length, held, lengths, *rest, packed=False, **options):
    """`lengths` counts each item's past and new tokens, and `held` is the size of the cache."""
    batch = len(lengths)
    new = [data(batch, length, 64), data(batch, length, 32), other(batch, length, 32)]
    new = [data(batch, length, 128), None, None] if packed else new
    past = [data(batch, 2, held, 16), other(batch, 2, held, 16)]
    counts = [fed(np.array(lengths) - 1, I32), fed(max(lengths), I32)]
    options |= {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **MS}
    return single("GroupQueryAttention", *new, *past, *counts, *rest, **options)


def rotary(x, positions, pairs, **options):
    return single("RotaryEmbedding", x, fed(positions), *angles(9, pairs), **MS, **options)


POSITIONS = [[0, 1, 2], [8, 4, 5]]
CASES = {
    "grouped heads": standard(opset=23),
    "causal and capped": standard(opset=23, is_causal=1, softcap=1.5, scale=1 / 3),
    "a row with every key masked": standard(fed(np.tri(3, 5, -1, bool)), opset=23),
    "a past": standard(data(3, 9), data(2, 2, 4, 8), data(2, 2, 4, 4), opset=23, outputs=3),
    "probabilities": standard(
        None, data(2, 2, 4, 8), data(2, 2, 4, 4), opset=23, outputs=4, qk_matmul_output_mode=3
    ),
    "named sizes": standard(opset=23, sizes="dynamic"),
    "rotary": single(
        "RotaryEmbedding", data(2, 3, 16), *angles(9, 2), fed(POSITIONS),
        opset=23, num_heads=2, rotary_embedding_dim=4, interleaved=1,
    ),
    "fused": fused(),
    "fused, ends": fused(fed([5, 2], I32), scale=0.2),
    "fused, ends and starts": fused(fed([5, 4, 1, 2], I32)),
    "fused, flags": fused(fed(KEPT), None, data(1, 2, 5, 5), mask_filter_value=-2.0),
    "fused, flags for each query": fused(fed(np.stack([np.tri(5), 1 - np.eye(5)]), I32)),
    "fused, past": fused(None, data(2, 2, 2, 3, 4), outputs=2, unidirectional=1),
    "fused, wider values": fused(qkv_hidden_sizes=[6, 6, 12]),
    "quantised": single(
        "QAttention", fed(integers(np.uint8, 2, 5, 12)), integers(np.int8, 12, 24) // 2,
        weights(24), floats(0.01), abs(weights(24)) / 100, fed(KEPT), np.uint8(120),
        np.zeros(24, np.int8), num_heads=2, **MS,
    ),
    "multi-head": multi_head(weights(28), fed(KEPT), data(2, 1, 3, 5)),
    "multi-head, past": single(
        "MultiHeadAttention", data(2, 3, 8), other(2, 3, 8), fed(-weights(2, 3, 8)), None, None,
        None, data(2, 2, 4, 4), other(2, 2, 4, 4), num_heads=2, unidirectional=1, outputs=3, **MS,
    ),
    "multi-head, keys in heads": single(
        "MultiHeadAttention", data(2, 3, 8), data(2, 2, 5, 4), other(2, 2, 5, 4), num_heads=2, **MS
    ),
    "grouped, prompt": grouped(4, 0, [4, 4], softcap=2.0),
    "grouped, step": grouped(1, 5, [6, 6], packed=True),
    "grouped, ragged step": grouped(1, 5, [6, 3], *angles(9, 8), do_rotary=1),
    "grouped, roomy cache": grouped(1, 8, [4, 6]),
    "grouped, second prompt": grouped(3, 4, [7], *angles(9, 8), do_rotary=1, rotary_interleaved=1),
    "grouped, window": grouped(6, 0, [6], local_window_size=2),
    "grouped, bias": grouped(1, 5, [6, 6], None, None, None, data(2, 1, 1, 6)),
    "rotary by positions": rotary(data(2, 3, 16), POSITIONS, 4),
    "rotary from an offset": rotary(data(2, 2, 3, 8), [4], 4, interleaved=1),
    "partly rotary": rotary(data(2, 3, 16), POSITIONS, 2, num_heads=2, rotary_embedding_dim=4),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_means_what_the_peer_computes(name):
    assert_matches_peer(*CASES[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_generated_code_matches_the_peer(name):
    assert_compiled_matches_peer(*CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_maps_to_one_raised_op(name):
    model = CASES[name][0]
    kind = Rotary if model.graph.node[0].op_type == "RotaryEmbedding" else Attention
    nodes, _ = lowered(model, "decompose")
    assert sum(isinstance(node.op, kind) for node in nodes) == 1


def test_packed_operands_are_the_separate_ones():
    packed = weights(2, 3, 2, 3, 4)
    q, k, v = (fed(packed[..., i, :].reshape(2, 3, 8)) for i in range(3))
    expected, *others = (
        run_compiled(*single("MultiHeadAttention", *operands, num_heads=2, **MS))[0]
        for operands in ([q, k, v], [fed(packed)], [q, fed(packed[..., 1:, :])])
    )
    for actual in others:
        np.testing.assert_array_equal(actual, expected)


def test_lengths_beyond_the_cache_are_an_error():
    with pytest.raises(tw.InputError):
        run_compiled(*grouped(1, 2, [6, 6]))


def test_an_option_without_a_decomposition_is_named():
    with pytest.raises(tw.UnsupportedError, match=r"the_node.*smooth_softmax"):
        tw.compile(grouped(1, 5, [6], smooth_softmax=1)[0])


def test_heads_must_divide():
    model, _ = single("Attention", data(1, 3, 2, 4), data(1, 2, 2, 4), other(1, 2, 2, 4), opset=23)
    with pytest.raises(tw.Error, match=r"the_node.*heads"):
        tw.compile(model)
