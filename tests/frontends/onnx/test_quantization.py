"""The quantised operators of both domains, against NumPy in i64 and against ONNX Runtime."""

from itertools import product

import ml_dtypes
import numpy as np
import onnx
import pytest

import tilewright as tw
from benchmarks.fetch_models import fetch
from tests.frontends.onnx.compiled import (
    assert_compiled_matches_peer,
    assert_same_but_for_ties,
    fed,
    integers,
    lowered,
    run_compiled,
)
from tests.frontends.onnx.support import (
    assert_matches_peer,
    data,
    floats,
    run,
    run_peer,
    single,
    weights,
)
from tests.support import assert_close
from tilewright.ir.ops import Constant, MatMul

U8, I8 = np.uint8, np.int8
MS = {"domain": "com.microsoft"}


def scales(*shape):
    return (abs(weights(*shape)) + 0.5) / 97


def stored(*shape, scale=0.0213, zero=117):
    """An input with its scale and its zero point."""
    return fed(integers(U8, *shape)), floats(scale), U8(zero)


def filters(*shape, count):
    """Seven bits, as the peer's products saturate on some machines."""
    return integers(I8, *shape) // 2, scales(count), np.zeros(count, I8)


def n_bits(depth, columns, bits, zero=None, block=32):
    blocks = -(-depth // block)
    packed = integers(U8, columns, blocks, block * bits // 8)
    operands = data(2, 3, depth), packed, scales(columns, blocks), zero, None, weights(columns)
    return single("MatMulNBits", *operands, K=depth, N=columns, bits=bits, block_size=block, **MS)


def empty_bits(*rest, **options):
    """As a LoRA branch is until it gets an adapter."""
    operands = data(2, 3, 32), np.zeros((0, 1, 16), U8), floats([]), None, None, *rest
    return single("MatMulNBits", *operands, K=32, N=4, bits=4, block_size=32, **MS, **options)


def gathered_floats(indices, *shape, **options):
    table = weights(5, 3, 32).astype(ml_dtypes.float8_e4m3fn)
    return single(
        "GatherBlockQuantized", table, fed(indices), scales(*shape), opset=21, **MS, **options
    )


def softmax(*operands):
    model, feed = single("QLinearSoftmax", *operands, **MS)
    model.graph.node[0].attribute.add(name="opset", i=13, type="INT")
    return model, feed


OUTPUT = floats(0.0531), U8(130)
EXACT = {
    "ties": single("QuantizeLinear", fed(floats([1, 3, 5, -1, -3, 999])), floats(2), I8(1)),
    "by axis": single("QuantizeLinear", data(3, 3, 3), scales(3), integers(U8, 3), axis=-1),
    "in ragged blocks": single(
        "QuantizeLinear", data(3, 7), scales(3, 3), integers(np.int16, 3, 3), block_size=3, opset=21
    ),
    "from blocks": single(
        "DequantizeLinear", fed(integers(I8, 5, 3)), scales(3, 3), integers(I8, 3, 3),
        axis=0, block_size=2, opset=21,
    ),
    "dynamic": single("DynamicQuantizeLinear", data(2, 9, 300), outputs=3, sizes="dynamic"),
    "dynamic, all negative": single("DynamicQuantizeLinear", fed(-scales(9)), outputs=3),
    "dynamic, all zero": single("DynamicQuantizeLinear", fed(floats([0, 0])), outputs=3),
    "convolution": single(
        "ConvInteger", fed(integers(U8, 2, 4, 6, 5)), integers(U8, 6, 2, 3, 2), U8(9), U8(200),
        group=2, pads=[1, 0, 2, 1], strides=[2, 1],
    ),
    "dynamic product": single(
        "DynamicQuantizeMatMul", data(2, 3, 20), *filters(20, 7, count=7), weights(7), **MS
    ),
    "product to float": single(
        "MatMulIntegerToFloat", fed(integers(U8, 3, 20)), integers(U8, 20, 7), floats(0.1),
        scales(7), U8(3), integers(U8, 7), weights(7), **MS,
    ),
    "gemm to float": single(
        "QGemm", *stored(20, 3), *filters(7, 20, count=7), np.arange(7, dtype=np.int32) * 99,
        transA=1, transB=1, alpha=0.5, **MS,
    ),
    "embedding": single(
        "QEmbedLayerNormalization", fed([[4, 0, 6]], np.int32), fed([[1, 0, 1]], np.int32),
        *(integers(U8, n, 8) for n in (7, 9, 2)), *integers(U8, 2, 8), fed([[1, 1, 0]], np.int32),
        *scales(5), *integers(U8, 5), outputs=2, **MS,
    ),
    "4 bits": n_bits(80, 9, 4),
    "4 bits with zero points": n_bits(96, 9, 4, integers(U8, 9, 2)),
    "4 bits with real zero points": n_bits(64, 9, 4, weights(9, 2)),
    "8 bits": n_bits(64, 9, 8, integers(U8, 9, 2)),
    "2 bits": n_bits(64, 9, 2),
    "no weights": empty_bits(),
    "no weights but a bias": empty_bits(weights(4)),
    "gathered, one block": gathered_floats([4, 0], 5, 3, 1, block_size=0, quantize_axis=2),
    "gathered, one block across": gathered_floats([4, 0], 5, 1, 32, block_size=0),
    "gathered, one scale": gathered_floats([[4], [-1]], 1, 1, 1, block_size=0, quantize_axis=-1),
    "gathered, shared scales": gathered_floats([2, 1], 1, 3, 2, block_size=16, quantize_axis=2),
    "gathered, out of range": gathered_floats(
        [[3, -3], [-4, 2]], 5, 1, 2, block_size=16, quantize_axis=2, gather_axis=1
    ),
    "gathered bytes, out of range": single(
        "GatherBlockQuantized", integers(U8, 5, 16), fed([5, -5, -6, 1 << 40, 4]), scales(5, 2),
        block_size=16, **MS,
    ),
    "gathered blocks": single(
        "GatherBlockQuantized", integers(U8, 5, 24), fed([[4, 0, -2]]), scales(5, 3),
        integers(U8, 5, 2), block_size=16, **MS,
    ),
}  # fmt: skip
ROUNDED = {
    "matmul": single("QLinearMatMul", *stored(2, 9, 20), *filters(20, 17, count=17), *OUTPUT),
    "conv": single(
        "QLinearConv", *stored(1, 3, 8, 7), *filters(5, 3, 3, 3, count=5), *OUTPUT,
        np.arange(5, dtype=np.int32) * 999, pads=[1, 1, 1, 1],
    ),
    "gemm": single("QGemm", *stored(9, 20), *filters(20, 17, count=17), None, *OUTPUT, **MS),
    "add": single("QLinearAdd", *stored(9, 30), *stored(30, zero=3), *OUTPUT, **MS),
    "mul": single("QLinearMul", *stored(9, 30), *stored(9, 1, zero=3), *OUTPUT, **MS),
    "sigmoid": single("QLinearSigmoid", *stored(9, 30), *OUTPUT, **MS),
    "leaky": single("QLinearLeakyRelu", *stored(9, 30), *OUTPUT, alpha=0.3, **MS),
    "pool": single(
        "QLinearAveragePool", *stored(2, 7, 7, 5), *OUTPUT, kernel_shape=[3, 3], channels_last=1,
        **MS,
    ),
    "global pool": single("QLinearGlobalAveragePool", *stored(3, 50, 2, 3), *OUTPUT, **MS),
    "softmax": softmax(*stored(50, 4), floats(1 / 256), U8(0)),
    "concat": single("QLinearConcat", *OUTPUT, *stored(9, 9), *stored(9, 5, zero=7), axis=1, **MS),
    "where": single(
        "QLinearWhere", fed(weights(9, 30) > 0), *stored(9, 30), *stored(9, 30, zero=3), *OUTPUT,
        **MS,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", EXACT)
def test_means_what_the_peer_computes(name):
    assert_matches_peer(*EXACT[name])


def test_whether_weights_are_empty_may_differ_between_calls():
    model, empty = empty_bits(sizes="fed")
    for declared in model.graph.input[1:]:
        declared.type.tensor_type.shape.dim[0].dim_param = declared.name
    compiled = tw.compile(model)
    for feed in empty, {**empty, "x1": integers(U8, 4, 1, 16), "x2": scales(4)}:
        assert_close(compiled.run(feed)["y0"], run_peer(model, feed)[0])


@pytest.mark.parametrize("name", ROUNDED)
def test_rounds_as_the_peer_does(name):
    assert_same_but_for_ties(*run(*ROUNDED[name]), *run_peer(*ROUNDED[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*EXACT, *ROUNDED])
def test_generated_code_matches_the_peer(name):
    if name in EXACT:
        assert_compiled_matches_peer(*EXACT[name])
    else:
        assert_same_but_for_ties(*run_compiled(*ROUNDED[name]), *run_peer(*ROUNDED[name]))


@pytest.mark.parametrize(("left", "right"), list(product([U8, I8], repeat=2)))
def test_zero_points_of_rows_and_columns_are_exact(left, right):
    x, w = integers(left, 2, 5, 70), integers(right, 70, 5)
    rows, columns = integers(left, 5), integers(right, 5)[::-1]
    (actual,) = run_compiled(*single("MatMulInteger", fed(x), w, fed(rows), columns))
    expected = (x.astype(int) - rows[:, None]) @ (w.astype(int) - columns)
    np.testing.assert_array_equal(actual, expected.astype(np.int32), strict=True)


def test_a_product_of_vectors_does_not_saturate():
    case = single("MatMulInteger", fed([210, 198, 234], U8), np.array([-81, -80, 127], I8))
    np.testing.assert_array_equal(*run_compiled(*case), np.int32(-3132), strict=True)


def test_packed_weights_stay_packed():
    model, feed = n_bits(1024, 200, 4, integers(U8, 200, 16))
    nodes, _ = lowered(model, "tokenize")
    size = sum(node.type.nbytes for node in nodes if isinstance(node.op, Constant))
    assert size < 1024 * 200 * 0.8
    assert sum(node.op.name == "kernel" for node in nodes) == 1
    assert_compiled_matches_peer(model, feed)


@pytest.mark.parametrize(
    ("case", "problem"),
    [
        (single("QuantizeLinear", data(2, 3), scales(2)), "size is 2, where 3"),
        (single("DequantizeLinear", fed(integers(U8, 4)), floats(1), I8(0)), "zero point"),
        (n_bits(64, 9, 3), "3 bits"),
    ],
)
def test_a_malformed_node_is_named(case, problem):
    with pytest.raises(tw.Error, match=f"the_node.*{problem}"):
        tw.compile(case[0])


class Calibration(list):
    def get_next(self):
        return self.pop() if self else None


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dynamic", "QDQ"])
def test_quantised_minilm_is_as_close_to_f32_as_the_peer_is(method, tmp_path):
    from onnxruntime.quantization import quantize_dynamic, quantize_static

    ids = np.random.default_rng(0).integers(1000, 20000, (2, 40))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids % 2}
    source, path = fetch("minilm"), tmp_path / "int8.onnx"
    if method == "dynamic":
        quantize_dynamic(source, path)
    else:
        quantize_static(source, path, Calibration([feed]), op_types_to_quantize=["MatMul"])
    nodes, _ = lowered(path, "decompose")
    assert sum(isinstance(node.op, MatMul) and node.dtype == np.int32 for node in nodes) >= 36

    (exact,), (peer,) = (run_peer(onnx.load(file), feed) for file in (source, path))
    (ours,) = run_compiled(path, feed)
    assert np.linalg.norm(ours - exact) <= 1.1 * np.linalg.norm(peer - exact)
