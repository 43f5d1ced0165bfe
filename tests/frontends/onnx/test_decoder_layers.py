"""Experts, states, gates and the other layers of recent decoders, against ONNX Runtime."""

import numpy as np
import pytest

from tests.frontends.onnx.compiled import fed, integers
from tests.frontends.onnx.support import (
    assert_compiles_right,
    assert_matches_peer,
    data,
    floats,
    run,
    run_peer,
    single,
    weights,
)
from tests.support import assert_close

I32 = np.int32


def contrib(op, *operands, **options):
    return single(op, *operands, domain="com.microsoft", **options)


def experts(tokens=9, rows=8, **options):
    layers = weights(5, rows, 6) / 2, weights(5, rows), weights(5, 6, 8), weights(5, 6)
    return contrib("MoE", data(tokens, 6), data(tokens, 5), *layers, k=2, **options)


def quantized_experts(bits, block=0, zeros=False, given=None, **options):
    layers, offsets = [], []
    for rows, depth in (128, 32), (32, 64):
        shape = (4, rows, depth // block) if block else (4, rows)
        scales = (abs(weights(*shape)) + 0.2) / 2**bits / 2
        layers += [integers(np.uint8, 4, rows, depth * bits // 8), scales, weights(4, rows)]
        offsets.append(
            integers(np.uint8, *shape[:-1], -(-shape[-1] * bits // 8)) if zeros else None
        )
    options = {**SWIGLU, "k": 2, "expert_weight_bits": bits, **options}
    options |= {"block_size": block} if block else {}
    rest = [None, None, None, *offsets, None, given]
    return contrib("QMoE", data(2, 3, 32), data(6, 4), *layers, *rest, **options)


def in_old_shapes(case, per_byte=1):
    """The same bytes, declared as `[experts, inputs, outputs]`."""
    for x in case[0].graph.initializer:
        if len(x.dims) == 3 and (per_byte == 1 or x.data_type == x.UINT8):
            x.dims[1:] = x.dims[2] * per_byte, x.dims[1] // per_byte
    return case


def square_experts():
    layers = weights(5, 12, 6) / 2, None, weights(5, 6, 6)
    return contrib("MoE", data(9, 6), data(9, 5), *layers, k=2, **SWIGLU)


def linear_attention(readers, key_heads, heads, decay_size, **options):
    q, k, v = data(2, 3, readers * 4), fed(weights(2, 3, key_heads * 4) / 2), data(2, 3, heads * 5)
    gates = fed(-abs(weights(2, 3, heads * decay_size))), fed(abs(weights(2, 3, heads)) / 3)
    options |= {"q_num_heads": readers, "kv_num_heads": heads, "outputs": 2}
    return contrib("LinearAttention", q, k, v, data(2, heads, 4, 5), *gates, **options)


def delta_net(*tokens, offsets=None, packed=False, decay=(), **options):
    qkv = [data(*tokens, 2, 3), fed(weights(*tokens, 2, 3) / 2), data(*tokens, 4, 5)]
    qkv = [data(*tokens, 32), None, None] if packed else qkv
    gates = fed(-abs(weights(*tokens, 4, *decay))), fed(abs(weights(*tokens, 4)) / 3)
    rates = [weights(4), weights(4, *decay)] if "gate_activation" in options else []
    state = data(2, 4, 5, 3)
    return contrib("GatedDeltaNet", *qkv, offsets, *gates, state, *rates, outputs=2, **options)


SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
OFFSETS = fed([0, 5, 6], I32)
STREAMS, FLAT = data(2, 3, 4, 5), data(2, 3, 20)
HASHING = {"max_ngram_size": 3, "n_head_per_ngram": 2, "pad_id": 7}
FACTORS = np.int64([0x7123456789ABCDEF, -77, 12345]), np.int64([11, 13, 17, 19])
IDS = np.int64([[3, 9, 4, 5, 6, 2], [9, 1, 8, 8, 9, 4]])
SEGMENTS = I32([[0, 0, 0, 1, 1, 1], [2, 3, 3, 3, 3, 3]])
CASES = {
    "experts": experts(),
    "experts, normalised": experts(normalize_routing_weights=1, activation_type="gelu"),
    "experts, one token": experts(1, activation_type="silu"),
    "experts, gated": experts(
        40, 16, **SWIGLU, activation_alpha=1.7, activation_beta=1.0, swiglu_limit=0.8
    ),
    "experts, 4 bits": quantized_experts(4, normalize_routing_weights=1),
    "experts, not normalised": quantized_experts(4),
    "experts, 8 bits": quantized_experts(8, normalize_routing_weights=1),
    "experts, 2 bits": quantized_experts(2, 16, normalize_routing_weights=1),
    "experts, blocks": quantized_experts(4, 32, zeros=True, normalize_routing_weights=1),
    "experts, zero points": quantized_experts(4, zeros=True, normalize_routing_weights=1),
    "experts, given weights": quantized_experts(4, given=fed(abs(weights(6, 4)))),
    "experts, old shapes": in_old_shapes(experts()),
    "experts, old shapes, gated": in_old_shapes(experts(40, 16, **SWIGLU)),
    "experts, old shapes, square": in_old_shapes(square_experts()),
    "experts, old shapes, 8 bits": in_old_shapes(quantized_experts(8)),
    "router": contrib("MoEGroupRouter", data(6, 16), weights(16), top_k=3, n_group=4, topk_group=2),
    "convolution": contrib("CausalConvWithState", data(2, 4, 5), weights(4, 1, 3), outputs=2),
    "convolution, a step": contrib(
        "CausalConvWithState", data(2, 1, 2, 2), weights(4, 1, 3), weights(4), data(2, 4, 2, 2),
        channels_last=1, dilation=2, activation="silu", outputs=2,
    ),
    "convolution, ragged": contrib(
        "VarlenCausalConvWithState", data(6, 4), weights(4, 1, 3), OFFSETS, weights(4),
        data(2, 4, 2), outputs=2,
    ),
    "linear attention": linear_attention(4, 2, 2, 1),
    "linear attention, shared queries": linear_attention(2, 2, 4, 4, scale=0.3),
    "linear attention, no delta": linear_attention(2, 2, 2, 4, update_rule="gated"),
    "linear attention, no decay": linear_attention(2, 2, 2, 1, update_rule="delta"),
    "delta net": delta_net(2, 3, gate_activation="softplus", beta_activation="sigmoid"),
    "delta net, packed": delta_net(6, packed=True, qk_l2_norm=1),
    "delta net, ragged": delta_net(6, offsets=OFFSETS, decay=[3], gate_activation="kda"),
    "decay": contrib("LinearAttentionGate", FLAT, weights(20), weights(20), FLAT, outputs=2),
    "hashes": contrib("NGramHashMapping", fed(IDS), *FACTORS, outputs=2, **HASHING),
    "hashes, in parts": contrib(
        "NGramHashMapping", fed(IDS), *FACTORS, IDS[:, 2:4], np.int64([0, 11, 24, 41]), np.int64(9),
        fed(SEGMENTS), reset_on_eos=1, outputs=2, **HASHING,
    ),
    "hashes, ragged": contrib(
        "VarlenNGramHashMapping", fed(IDS[0]), *FACTORS, OFFSETS, IDS[:, 2:4], None, None,
        fed(SEGMENTS[0]), I32([[5, 0], [1, 1]]), outputs=3, **HASHING,
    ),
    "gated sum": contrib("GatedAdd", FLAT, weights(2, 3, 20), data(2, 3, 1)),
    "scaled SiLU": contrib("ScaledSiLU", FLAT, floats(0.7), alpha=3.0),
    "gated norm": contrib("GatedRMSNorm", FLAT, weights(5), fed(weights(2, 3, 20))),
    "norm of streams": contrib("BranchwiseRMSNorm", STREAMS, weights(20)),
    "norm of flat streams": contrib("BranchwiseRMSNorm", FLAT, weights(5), num_branches=4),
    "pre-mix": contrib("HyperConnectionPreMix", STREAMS, data(2, 3, 4), reduction_scale=0.5),
    "flat pre-mix": contrib("HyperConnectionPreMix", FLAT, weights(2, 3, 20), num_branches=4),
    "post-mix": contrib(
        "HyperConnectionPostMix", STREAMS, data(2, 3, 5), data(2, 3, 4, 1), data(2, 3, 4, 4)
    ),
    "engram": contrib(
        "EngramGate", STREAMS, weights(2, 3, 4, 5), data(2, 3, 5), *weights(3, 4, 5), outputs=2
    ),
    "quantised LSTM": contrib(
        "DynamicQuantizeLSTM", data(3, 2, 5), integers(np.int8, 2, 5, 16) // 2,
        integers(np.int8, 2, 4, 16) // 2, weights(2, 32), None, None, None, None,
        abs(weights(2, 16)) / 90, np.zeros((2, 16), np.int8), floats([0.01, 0.02]), np.int8([0, 0]),
        hidden_size=4, direction="bidirectional", outputs=3,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_means_what_the_peer_computes(name):
    assert_matches_peer(*CASES[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["experts, blocks", "delta net, ragged", "convolution, a step", "quantised LSTM"]
)
def test_generated_code_matches_the_peer(name):
    assert_compiles_right(*CASES[name])


def test_one_compile_of_experts_serves_any_load():
    model, feed = experts()
    for declared in model.graph.input:
        declared.type.tensor_type.shape.dim[0].dim_param = "tokens"
    crowded = experts(50)[1]
    crowded["x1"] = crowded["x1"] + floats([0, 0, 9, 0, 0])
    assert_compiles_right(model, feed, experts(1)[1], crowded)


def test_the_sparse_mixer_weighs_a_choice_against_its_close_rivals():
    """The peer has no such routing on a CPU. Each expert here gives its own unit vector."""
    logits = floats([[2, 1.99, 0, -1], [-1, 3, 1, 0.99]])
    layers = np.zeros((4, 1, 4), np.float32), None, np.zeros((4, 4, 1), np.float32)
    options = {"k": 2, "use_sparse_mixer": 1}
    case = contrib("MoE", data(2, 4), fed(logits), *layers, np.eye(4, dtype=np.float32), **options)
    shared = 1 / (1 + np.exp(-0.01))
    assert_close(run(*case)[0], floats([[shared, 1, 0, 0], [0, 1, shared, 0]]))


@pytest.mark.parametrize("block", [0, 16])
def test_experts_of_4_bits_in_old_shapes(block):
    """The peer misreads them when it packs constants, and else reads them as the new shapes."""
    model, feed = in_old_shapes(quantized_experts(4, block), 2)
    assert_close(*run(model, feed), *run_peer(*quantized_experts(4, block)))


def test_sparse_attention_is_attention_under_its_mask():
    """The peer needs its cache bound in place, so it runs the dense form."""
    dense = np.array([[[1, 0, 0], [0, 1, 0], [1, 0, 1]], [[1, 0, 0], [1, 1, 0], [1, 1, 1]]])
    starts, columns = (
        I32([[0, 1, 2, 4], [0, 1, 3, 6]]),
        I32([[0, 1, 0, 2, -1, -1], [0, 0, 1, 0, 1, 2]]),
    )
    new = [data(1, 30, 64), data(1, 30, 32), fed(weights(1, 30, 32))]
    past = [data(1, 2, 10, 16), fed(weights(1, 2, 10, 16))]
    mask = np.tile(dense, (2, 1, 1)).repeat(16, 1).repeat(16, 2)[None, :, 10:40, :40]
    options = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    lengths, bias = [I32([39]), I32(40)], floats(np.where(mask, 0, -1e9))
    peer = contrib("GroupQueryAttention", *new, *past, *lengths, None, None, None, bias, **options)
    rest = [starts, columns, I32(40), I32([40])]
    case = contrib("SparseAttention", *new, *past, *rest, sparse_block_size=16, **options)
    for actual, expected in zip(run(*case), run_peer(*peer), strict=True):
        assert_close(actual, expected)
