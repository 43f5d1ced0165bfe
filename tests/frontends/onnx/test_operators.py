"""Each operator against ONNX Runtime, with fixed sizes, named sizes and computed operands."""

import numpy as np
import pytest

from tests.frontends.onnx.support import (
    MODES,
    Fed,
    assert_compiles_right,
    assert_matches_peer,
    data,
    floats,
    single,
    weights,
)

X, IMAGE, INTS = data(2, 3, 4), data(2, 4, 7, 6), data(2, 3, 4, dtype=np.int32)
POSITIVE = Fed(np.abs(X.value) + 1)
TIES = Fed(np.array([[2, 0, 2, 1], [0, 0, 1, 1], [2, 0, 2, 1]], np.float32))
BOXES = floats([[0, 0, 5, 6], [1.5, 2, 3, 2.5], [-3, 4, 9, 12]])
HUGE = 2**63 - 1


def case(op, *operands, **options):
    return pytest.param(op, operands, options, id=op)


UNARY = """Abs Atan Asinh Ceil Celu Cos Elu Erf Exp Floor HardSigmoid HardSwish Hardmax Identity
    IsInf IsNaN LeakyRelu LogSoftmax Mish Neg Reciprocal Relu Round Selu Shape Shrink Sigmoid Sign
    Sin Sinh Size Softmax Softplus Softsign Tanh ThresholdedRelu Transpose Flatten NonZero Trilu
    GlobalAveragePool GlobalMaxPool GlobalLpPool LpNormalization ArgMax ArgMin"""
BINARY = "Add Sub Mul Div Max Min Mean Sum Less Greater GreaterOrEqual Equal PRelu"
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

CASES = [
    *(case(op, X) for op in UNARY.split()),
    *(case(op, X, weights(3, 1)) for op in BINARY.split()),
    *(case(f"Reduce{op}", POSITIVE, [0, -1]) for op in REDUCTIONS.split()),
    *(case(f"Reduce{op}", POSITIVE, axes=[1], keepdims=0, opset=11) for op in REDUCTIONS.split()),
    *(case(op, X, axis=1, opset=11) for op in ("Softmax", "LogSoftmax", "Hardmax")),
    case("ReduceSum", X, noop_with_empty_axes=1),
    case("ReduceMean", INTS, [1]),
    case("ArgMax", TIES, axis=1, select_last_index=1, keepdims=0),
    case("CumSum", X, 1, exclusive=1, reverse=1),
    case("Mod", INTS, np.int32([7, -7, 3, -1])),
    case("Mod", X, floats(-0.3), fmod=1),
    case("Pow", POSITIVE, np.int64([1, 2, -3, 0])),
    case("Pow", Fed(np.int32([1, 4, 9])), floats(0.5)),
    case("BitShift", data(5, dtype=np.uint32), np.uint32(3), direction="LEFT"),
    case("Clip", X, min=-0.5, max=0.5, opset=7),
    case("Clip", X, None, floats(0.5)),
    case("Cast", X, to=6),
    case("Gelu", X, approximate="tanh", opset=20),
    case("Where", data(3, 1, dtype=bool), X, floats(2)),
    case("Dropout", X, opset=7),
    # Shapes
    case("Reshape", X, [0, -1, 2]),
    case("Expand", data(3, 1), [2, 1, 5]),
    case("Tile", X, [2, 1, 3]),
    case("Squeeze", data(2, 1, 3), axes=[1], opset=11),
    case("Unsqueeze", X, [-1, 0]),
    case("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
    case("SpaceToDepth", data(2, 3, 4, 6), blocksize=2),
    case("ConstantOfShape", [2, 0, 3]),
    case("Range", 10, 3, -3),
    case("Range", floats(0.5), floats(3), floats(0.75)),
    case("EyeLike", TIES, k=1),
    case("Concat", X, weights(2, 5, 4), axis=-2),
    case("Split", IMAGE, axis=2, num_outputs=3, outputs=3),
    case("Split", X, axis=2, split=[1, 3], outputs=2, opset=11),
    case("Split", X, [3, 1], axis=2, outputs=2),
    case("Slice", X, starts=[1], ends=[1000], axes=[2], opset=9),
    case("Slice", X, [-1, 1], [-HUGE, HUGE], [1, 2], [-1, 2]),
    case("Pad", X, pads=[0, 1, 2, 1, 0, 0], value=1.5, opset=7),
    case("Pad", X, [1, -2, -1, 3], floats(7), [1, -1]),
    *(
        case("Pad", IMAGE, [0, 0, 3, 1, 0, 0, 2, 4], mode=m, opset=19)
        for m in ("reflect", "edge", "wrap")
    ),
    case("CenterCropPad", X, [5, 2], axes=[1, 2]),
    case("Trilu", X, -1, upper=0),
    # Indexing and selection
    case("Gather", X, [[2, -1], [0, 1]], axis=1),
    case("Gather", X, -1, axis=2),
    case("GatherElements", TIES, [[1, -1], [0, 3]], axis=1),
    case("GatherND", X, [[[1]], [[-1]]], batch_dims=1),
    case("Scatter", TIES, [[1, 2]], weights(1, 2), opset=9),
    case("ScatterElements", TIES, [[1, 1]], weights(1, 2), axis=1, reduction="add"),
    case("ScatterND", X, [[1, 2], [0, -1]], weights(2, 4), reduction="max"),
    case("OneHot", Fed(np.array([[0, -1], [5, 2]])), 3, floats([-1, 2]), axis=1),
    case("ReverseSequence", X, [3, 2], batch_axis=0, time_axis=1),
    case("Compress", X, [True, False, True], axis=2),
    case("TopK", TIES, [3], largest=0, outputs=2),
    case("TopK", TIES, k=1, axis=0, outputs=2, opset=9),
    case("Unique", TIES, sorted=0, outputs=4),
    case("Unique", TIES, axis=1, outputs=4),
    case("Unique", TIES, axis=0, sorted=0, outputs=4),
    # Products
    case("MatMul", X, weights(4)),
    case("Gemm", TIES, weights(5, 3), weights(5), transA=1, transB=1, alpha=0.5, beta=2.0),
    case("Einsum", X, weights(2, 4, 5), weights(5, 3), equation="bij,bjk,ki->ib"),
    case("Einsum", X, weights(1, 3, 4), equation="...i,...i"),
    case("Einsum", data(3, 2, 3), weights(4), equation="iji,k->kij"),
    # Norms
    case("LayerNormalization", X, weights(3, 4), weights(3, 4), axis=1, outputs=3),
    case("RMSNormalization", X, weights(4), opset=23),
    case("InstanceNormalization", IMAGE, weights(4), weights(4)),
    case("GroupNormalization", IMAGE, weights(4), weights(4), num_groups=2, opset=21),
    case("BatchNormalization", IMAGE, *[weights(4)] * 3, floats([1, 2, 3, 4]), opset=7),
    case("MeanVarianceNormalization", IMAGE),
    case("LRN", IMAGE, size=3, alpha=0.1),
    case("SoftmaxCrossEntropyLoss", TIES, [1, 3, 0], floats([1, 2, 3, 4]), ignore_index=3),
    # Images and signals
    case("Conv", IMAGE, weights(6, 2, 3, 2), weights(6), group=2, strides=[2, 1], opset=7),
    case("Conv", X, weights(2, 3, 2), dilations=[2], pads=[1, 2]),
    case("Conv", IMAGE, weights(3, 4, 2, 3), auto_pad="SAME_LOWER", strides=[2, 2]),
    case("ConvTranspose", IMAGE, weights(4, 3, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    case("ConvTranspose", X, weights(3, 2, 4), strides=[2], output_shape=[7]),
    case("MaxPool", IMAGE, kernel_shape=[2, 3], pads=[1, 0, 1, 1], storage_order=1, outputs=2),
    case("MaxPool", IMAGE, kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_UPPER", outputs=2),
    case("LpPool", IMAGE, kernel_shape=[2, 2], p=3),
    case("MaxUnpool", data(1, 1, 2), [[[1, 2]]], kernel_shape=[2], strides=[2]),
    case("Col2Im", data(2, 8, 6), [3, 4], [2, 2]),
    case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], opset=7),
    case("Upsample", IMAGE, floats([1, 1, 2, 3]), mode="linear", opset=9),
    case("Resize", IMAGE, floats([1, 1, 0.6, 2]), opset=10),
    case("Resize", IMAGE, None, None, [3, 4], axes=[2, 3], mode="cubic", antialias=1),
    case("Resize", IMAGE, None, None, [5, 9], axes=[2, 3], keep_aspect_ratio_policy="not_larger"),
    *(
        case(
            "GridSample",
            IMAGE,
            weights(2, 3, 5, 2),
            mode=m,
            padding_mode=p,
            align_corners=a,
            opset=20,
        )
        for m in ("nearest", "linear", "cubic")
        for p, a in (("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1))
    ),
    case("AffineGrid", data(2, 2, 3), [2, 1, 4, 5], opset=20),
    case("RoiAlign", IMAGE, BOXES, [1, 0, 1], output_height=2, output_width=3),
    case("RoiAlign", IMAGE, BOXES, [1, 0, 1], sampling_ratio=2, spatial_scale=0.5, opset=10),
    case("MaxRoiPool", IMAGE, np.c_[floats([1, 0, 1]), BOXES], pooled_shape=[2, 4]),
    case("DFT", data(2, 6, 1), 8, onesided=1, axis=1),
    case("DFT", data(2, 5, 2), inverse=1, axis=1),
    case("STFT", data(2, 20, 1), 3, weights(8)),
    case("HannWindow", 9),
    case("MelWeightMatrix", 8, 64, 8000, floats(20), floats(3800)),
]


@pytest.mark.parametrize(("op", "operands", "options"), CASES)
def test_matches_onnx_runtime(op, operands, options):
    for mode in MODES:
        assert_matches_peer(*single(op, *operands, sizes=mode, **options))


def test_determinant_pivots():
    matrices = data(3, 4, 4)
    matrices.value[0, 0, 0], matrices.value[1, :, 0] = 0, 0
    assert_matches_peer(*single("Det", matrices))


def random_slice(rng):
    limits = [*range(-7, 8), HUGE, -HUGE - 1]
    start, end = (int(rng.choice(limits)) for _ in range(2))
    step = int(rng.choice([-3, -1, 1, 2, 9]))
    end = min(end, 7) if step < 0 else end  # There, ONNX Runtime departs from the standard.
    return "Slice", [data(int(rng.integers(1, 6))), [start], [end], [0], [step]], {}


def random_transposed(rng):
    window, strides, dilations = rng.integers(1, 5, (3, 2)).tolist()
    options = {"strides": strides, "dilations": dilations, "pads": rng.integers(0, 2, 4).tolist()}
    options |= {"output_padding": [int(rng.integers(s)) for s in strides], "group": 2}
    return "ConvTranspose", [data(2, 4, 3, 4), weights(4, 3, *window), weights(6)], options


def random_pool(rng):
    window, strides = rng.integers(1, 4, (2, 2)).tolist()
    options = {"kernel_shape": window, "strides": strides, "ceil_mode": int(rng.integers(2))}
    options["pads"] = [int(rng.integers(k)) for k in window * 2]
    if rng.integers(2):
        return "MaxPool", [Fed(-np.abs(IMAGE.value))], options
    return "AveragePool", [IMAGE], {**options, "count_include_pad": int(rng.integers(2))}


def random_resize(rng):
    mappings = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    options = {
        "mode": str(rng.choice(["nearest", "linear", "cubic"])),
        "nearest_mode": str(
            rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
        ),
        "coordinate_transformation_mode": str(rng.choice(mappings)),
    }
    if rng.integers(2):
        return "Resize", [IMAGE, None, floats([1, 1, *rng.choice([0.5, 1, 2, 4], 2)])], options
    return "Resize", [data(1, 2, 4, 8), None, None, [1, 2, *2 ** rng.integers(0, 5, 2)]], options


def random_pad(rng):
    pads, mode = rng.integers(-1, 3, 6).tolist(), str(rng.choice(["edge", "reflect"]))
    return "Pad", [data(5, 6, 5), pads], {"mode": mode}


def random_columns(rng):
    window, (strides, dilations) = rng.choice([1, 2, 3, 9], 2), rng.integers(1, 4, (2, 2))
    pads, image = rng.integers(0, 3, 4), (window - 1) * dilations + rng.integers(1, 8, 2)
    counts = (image + pads[:2] + pads[2:] - (window - 1) * dilations - 1) // strides + 1
    options = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.tolist()}
    return "Col2Im", [data(2, 2 * window.prod(), counts.prod()), image, window], options


def random_deformed(rng):
    groups, parts = (int(n) for n in rng.choice([1, 2, 3], 2))
    strides = rng.integers(1, 3, 2)
    counts = (np.array([5, 6]) + 2 - [2, 3]) // strides + 1
    operands = [data(2, 6, 5, 6), weights(6, 6 // groups, 2, 3), data(2, parts * 12, *counts)]
    operands += [weights(6), data(2, parts * 6, *counts)][: rng.integers(3)]
    options = {"group": groups, "offset_group": parts, "strides": strides.tolist()}
    return "DeformConv", operands, {**options, "pads": [1] * 4, "opset": 19}


@pytest.mark.parametrize("draw", [random_pad, random_columns, random_deformed])
def test_random_attributes_in_generated_code(draw):
    rng = np.random.default_rng(7)
    for mode in ("static", "dynamic"):
        op, operands, options = draw(rng)
        assert_compiles_right(*single(op, *operands, sizes=mode, **options))


DRAWS = [random_slice, random_transposed, random_pool, random_resize]


@pytest.mark.parametrize("draw", [*DRAWS, random_pad, random_columns, random_deformed])
@pytest.mark.parametrize("mode", MODES)
def test_random_attributes(draw, mode):
    rng = np.random.default_rng(MODES.index(mode))
    for _ in range(50 if draw is random_slice else 15):
        op, operands, options = draw(rng)
        assert_matches_peer(*single(op, *operands, sizes=mode, **options))
