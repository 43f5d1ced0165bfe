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
from tests.frontends.onnx.support import (
    Fed,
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


def grouped(length, held, lengths, *rest, packed=False, added=None, past=None, **options):
    """`lengths` counts each item's past and new tokens, and `held` is the size of the cache."""
    batch, added = len(lengths), length if added is None else added
    new = [data(batch, length, 64), data(batch, added, 32), other(batch, added, 32)]
    new = [data(batch, length, 128), None, None] if packed else new
    past = past or [data(batch, 2, held, 16), other(batch, 2, held, 16)]
    counts = [fed(np.array(lengths) - 1, I32), fed(max(lengths), I32)]
    options = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **MS} | options
    return single("GroupQueryAttention", *new, *past, *counts, *rest, **options)


def placed(length, held, lengths, positions):
    """The output alone would not show the positions of a prompt, but the rotated keys do."""
    return grouped(length, held, lengths, *angles(9, 8), fed(positions), do_rotary=1)


def with_narrow_cache(dtype, bits, scale):
    past = fed(integers(dtype, 2, 2, 5, 2 * bits))
    kind = "PER_TENSOR" if scale.size == 1 else "PER_CHANNEL"
    return grouped(
        1, 5, [6, 6], *[None] * 5, scale, scale * 2, past=[past, fed(past.value[::-1].copy())],
        k_quant_type=kind, v_quant_type=kind, kv_cache_bit_width=bits,
    )  # fmt: skip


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
    "grouped, first positions": placed(3, 0, [3, 3], [[2, 99, 5], [4, 4, -7]]),
    "grouped, first position": placed(1, 5, [1, 1], [[2], [5]]),
    "grouped, later positions": placed(3, 2, [5], [[2, 0, 5]]),
    "grouped, positions of a step": placed(1, 4, [5, 3], [[2], [5]]),
    "grouped, window": grouped(6, 0, [6], local_window_size=2),
    "grouped, bias": grouped(1, 5, [6, 6], None, None, None, data(2, 1, 1, 6)),
    "grouped, another's cache": grouped(3, 5, [5], added=0),
    "grouped, another's prompt": grouped(4, 4, [4, 4], *angles(9, 8), added=0, do_rotary=1),
    "grouped, another's step": grouped(1, 6, [6, 4], *angles(9, 8), added=0, do_rotary=1),
    "grouped, another's window": grouped(2, 7, [7], added=0, local_window_size=3),
    "grouped, smooth": grouped(4, 0, [4, 4], smooth_softmax=1),
    "grouped, sinks": grouped(3, 4, [7], *[None] * 3, data(1, 4, 3, 7), weights(4), softcap=2.0),
    "grouped, local sinks": grouped(1, 5, [6, 3], *[None] * 4, weights(4), local_window_size=2),
    "grouped, scores": grouped(3, 4, [7], qk_output=1, outputs=4),
    "grouped, probabilities": grouped(3, 4, [7], qk_output=2, outputs=4, smooth_softmax=1),
    "grouped, 8-bit cache": with_narrow_cache(np.int8, 8, floats([0.02])),
    "grouped, 4-bit cache": with_narrow_cache(np.uint8, 4, abs(weights(1, 2, 1, 16)) / 9 + 0.1),
    "grouped, sliding cache": grouped(1, 3, [9, 4], sliding_window_cache=1, local_window_size=3),
    "grouped, sliding prompt": grouped(
        5, 4, [12], *angles(12, 8), None, data(1, 4, 5, 12),
        do_rotary=1, sliding_window_cache=1, local_window_size=3,
    ),
    "multi-head, offsets": multi_head(None, fed([5, 3, 0, 3, 6, 0, 5, 10], I32)),
    "multimodal": single(
        "MRotaryEmbedding", data(2, 3, 24), fed(integers(np.uint8, 3, 2, 3) % 9, np.int64),
        *angles(9, 6), mrope_section=[3, 2, 1], scale=0.5, num_heads=2, **MS,
    ),
    "multimodal, interleaved": single(
        "MRotaryEmbedding", data(2, 2, 3, 16), fed(integers(np.uint8, 3, 2, 3) % 9, np.int64),
        *angles(9, 7), mrope_section=[4, 2, 1], mrope_layout=1, interleaved=1, num_heads=2,
        rotary_embedding_dim=14, **MS,
    ),
    "packed rotary": rotary(data(1, 12, 16), [[0, 1, 2, 3] * 3], 4, is_packed_batching=1),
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
    kind = Rotary if model.graph.node[0].op_type.endswith("RotaryEmbedding") else Attention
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


def test_whether_keys_are_added_may_differ_between_calls():
    model, usual = grouped(2, 5, [7], *angles(9, 8), do_rotary=1)
    for declared in model.graph.input[1:3]:
        declared.type.tensor_type.shape.dim[1].dim_param = "added"
    assert_compiles_right(model, usual, grouped(2, 5, [5], added=0)[1])


def test_a_padded_chunk_gives_its_valid_rows():
    counts, lengths = [3, 1], [6, 5]
    case = grouped(3, 8, lengths, *angles(9, 8), *[None] * 7, fed(counts, I32), do_rotary=1)
    (y, *caches), (peer, *peer_caches) = run(*case), run_peer(*case)
    for item, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        assert_close(y[item, :count], peer[item, :count])
        for actual, expected in zip(caches, peer_caches, strict=True):
            assert_close(actual[item, :, :length], expected[item, :, :length])


def test_a_mask_of_another_length_is_an_error():
    with pytest.raises(tw.Error, match="the mask's length"):
        run(*multi_head(None, fed([5, 3, 0], I32)))


def test_a_mask_of_rank_4_is_cut_to_size():
    square, past = np.tri(9, dtype=I32) * (np.arange(9) != 2), data(2, 2, 2, 3, 4)
    square = np.stack([square, square.T]).astype(I32)
    expected = run_peer(*fused(fed(square[:, 3:8, :8]), past, outputs=2))[0]
    assert_close(run(*fused(fed(square[:, None]), past, outputs=2))[0], expected)


def test_a_shared_buffer_is_filled_from_the_past_length():
    buffer = weights(2, 2, 2, 10, 4)
    y, present = run_peer(*fused(None, fed(buffer[..., :3, :]), outputs=2, unidirectional=1))
    options = {"outputs": 2, "unidirectional": 1, "past_present_share_buffer": 1}
    actual, filled = run(*fused(None, fed(buffer), None, fed([3], I32), **options))
    assert_close(actual, y)
    assert_close(filled, np.concatenate([present, buffer[..., 8:, :]], 3))


def test_a_fused_rotation_is_the_separate_one():
    x = data(2, 5, 12).value @ (weights(12, 24) / 3) + weights(24)
    turns = np.outer(np.arange(5), [1, 0.01]).astype(np.float32)
    q, k = (
        run_peer(*single("RotaryEmbedding", fed(y), [0], np.cos(turns), np.sin(turns), **MS))[0]
        for y in (x[..., :8], x[..., 8:16])
    )
    separate = single("MultiHeadAttention", fed(q), fed(k), fed(x[..., 16:]), num_heads=2, **MS)
    assert_close(run(*fused(do_rotary=1))[0], run_peer(*separate)[0])


@pytest.mark.parametrize("op", ["MultiHeadAttention", "DecoderMaskedMultiHeadAttention"])
def test_beams_read_the_rows_that_they_came_from(op):
    """The peer reads a shared buffer only if it is bound in place, so it gets the chosen rows."""
    new = [data(4, 1, 8), other(4, 1, 8), fed(-weights(4, 1, 8))]
    buffers, origins = weights(2, 4, 2, 6, 4), integers(np.uint8, 2, 2, 6).astype(I32) % 2
    rows = (origins + np.reshape([0, 2], (2, 1, 1))).reshape(1, 4, 1, 6, 1)
    chosen = np.take_along_axis(buffers, rows, 1)[..., :3, :]
    options = {"num_heads": 2, "outputs": 3, **MS}
    plain = single("MultiHeadAttention", *new, *[None] * 3, *map(fed, chosen), **options)
    shared = [*map(fed, buffers), fed([3], I32)]
    if op == "MultiHeadAttention":
        case = single(op, *new, *[None] * 3, *shared, fed(origins), **options)
    else:
        case = single(op, *new, None, None, *shared, fed([2], I32), fed(origins), **options)
    (y, *present), (expected, *appended) = run(*case), run_peer(*plain)
    assert_close(y, expected)
    buffers[..., 3, :] = np.stack(appended)[..., 3, :]
    assert_close(np.stack(present), buffers)


def test_heads_must_divide():
    model, _ = single("Attention", data(1, 3, 2, 4), data(1, 2, 2, 4), other(1, 2, 2, 4), opset=23)
    with pytest.raises(tw.Error, match=r"the_node.*heads"):
        tw.compile(model)
