"""What `benchmarks.operators` times. A case gives its operands for a scale `s` of 1 or 10."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import TensorProto


@dataclass
class Fed:
    """An operand that is an input of the model. Any other is an initialiser."""

    value: np.ndarray


@dataclass
class Case:
    operator: str
    note: str
    operands: Callable[[int], list]
    outputs: int
    opset: int
    domain: str
    attributes: dict

    @property
    def label(self):
        return f"{self.operator} {self.note}".strip()

    @property
    def is_random(self):
        return self.operator.startswith(("Random", "Bernoulli", "Multinomial"))


CASES: list[Case] = []


def add(operators, operands, note="", outputs=1, opset=21, domain="", **attributes):
    for name in operators.split():
        CASES.append(Case(name, note, operands, outputs, opset, domain, attributes))


microsoft = partial(add, domain="com.microsoft")
f32, u8, i8 = np.float32, np.uint8, np.int8


def weights(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, f32)


def real(*shape, seed=1):
    return Fed(weights(*shape, seed=seed))


def unit(*shape, seed=1):
    """Between 0.05 and 0.95, where every function is defined."""
    return Fed(np.random.default_rng(seed).random(shape, f32) * 0.9 + 0.05)


def whole(limit, *shape, dtype=np.int64, seed=1):
    return Fed(np.random.default_rng(seed).integers(0, limit, shape).astype(dtype))


def flags(*shape, share=0.5, seed=1):
    return Fed(np.random.default_rng(seed).random(shape) < share)


def tokens(s, seed=1):
    return real(128 * s, 768, seed=seed)


def side(length, s):
    return round(length * math.sqrt(s))


def image(s, channels=64, length=56):
    return real(1, channels, side(length, s), side(length, s))


def one(make, *constants):
    return lambda s: [make(s), *constants]


def two(make):
    return lambda s: [make(s, seed=1), make(s, seed=2)]


def units(s, seed=1):
    return unit(128 * s, 768, seed=seed)


def masks(s, seed=1):
    return flags(128 * s, 768, seed=seed)


def counts(s, seed=1, dtype=np.int32):
    return Fed(whole(30, 128 * s, 768, dtype=dtype, seed=seed).value + 1)


def octets(s, seed=1):
    return whole(256, 128 * s, 768, dtype=u8, seed=seed)


ROW = weights(768)
CHANNELS = abs(weights(64)) + 1

# Element by element

add("Abs Neg Ceil Floor Round Sign Exp Erf Sigmoid Tanh Identity Dropout IsNaN IsInf", one(tokens))
add("Sin Cos Tan Atan Sinh Cosh Asinh", one(tokens))
add("Log Sqrt Reciprocal Asin Acos Atanh", one(units))
add("Acosh", lambda s: [Fed(units(s).value + 1)])
add("Relu LeakyRelu Elu Celu Selu Gelu HardSigmoid HardSwish Mish Shrink", one(tokens))
add("Softplus Softsign ThresholdedRelu", one(tokens))
add("Swish", one(tokens), opset=24)
add("Add Sub Mul Div Pow Max Min Sum Mean", two(units))
add("Equal Less LessOrEqual Greater GreaterOrEqual", two(tokens))
add("Add PRelu", one(tokens, ROW), "with a row")
add("Pow", one(tokens, f32(3)), "cube")
add("Pow", one(units, f32(0.3)), "constant")
add("Clip", one(tokens, f32(0), f32(1)))
add("Mod", two(units), "floats", fmod=1)
add("Div Mod BitwiseAnd BitwiseOr BitwiseXor", two(counts), "i32")
add("BitwiseNot", one(counts))
add("BitShift", two(partial(counts, dtype=np.uint32)), direction="LEFT")
add("And Or Xor", two(masks))
add("Not", one(masks))
add("Where", lambda s: [masks(s), tokens(s), tokens(s, 2)])
add("Cast", one(tokens), "f32 to f16", to=TensorProto.FLOAT16)
add("Cast", one(tokens), "f32 to i64", to=TensorProto.INT64)
add("Cast", one(tokens), "f32 to i32", to=TensorProto.INT32)
add("Cast", one(partial(counts, dtype=np.int64)), "i64 to f32", to=TensorProto.FLOAT)
add("CastLike", one(octets, f32(0)))
add("BitCast", one(counts), opset=26, to=TensorProto.UINT32)
add("Tanh Exp Log Sin", lambda s: [Fed(units(s).value.astype(np.float64))], "f64")

# Reductions and norms

add("ReduceSum ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2", one(tokens, [1]))
add("ReduceSumSquare ReduceLogSum ReduceLogSumExp", one(units, [1]))
add("ReduceProd", lambda s: [Fed(units(s).value / 50 + 0.99), [1]])
add("ReduceSum ReduceMax", one(tokens, [0]), "of columns")
add("ReduceSum ReduceMax", one(tokens), "of all")
add("ReduceSum ReduceMax", lambda s: [real(32768 * s, 3), [1]], "of triples")
add("ArgMax ArgMin", one(tokens), axis=1)
add("ArgMax", lambda s: [image(s, 21, 128)], "of channels", axis=1)
add("ArgMax", lambda s: [real(1, 50000 * s)], "of one row", axis=1)
add("CumSum", one(tokens, 1))
add("CumSum", one(tokens, 0), "of columns")
add("CumProd", lambda s: [Fed(units(s).value / 50 + 0.99), 1], opset=26)
add("Softmax LogSoftmax Hardmax LpNormalization", one(tokens))
add("Softmax", lambda s: [image(s, 21, 128)], "of channels", axis=1)
add("Softmax", lambda s: [real(32768 * s, 2)], "of pairs")
add("LayerNormalization", one(tokens, ROW, ROW))
add("RMSNormalization", one(tokens, ROW), opset=23)
add("BatchNormalization", one(image, *[CHANNELS] * 4))
add("InstanceNormalization", one(image, CHANNELS, CHANNELS))
add("GroupNormalization", one(image, CHANNELS, CHANNELS), num_groups=8)
add("MeanVarianceNormalization", one(image))
add("LRN", one(image), size=5)

# Pools and resampling

add("MaxPool AveragePool LpPool", one(image), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
add("MaxPool", one(image), "with indices", outputs=2, kernel_shape=[2, 2], strides=[2, 2])
add("MaxPool", lambda s: [image(s, 1, 256)], "of one channel", kernel_shape=[9, 9], pads=[4] * 4)
add("GlobalAveragePool GlobalMaxPool GlobalLpPool", one(image))
add(
    "MaxUnpool",
    lambda s: [x := image(s, 64, 28), Fed(4 * np.arange(x.value.size).reshape(x.value.shape))],
    kernel_shape=[2, 2],
    strides=[2, 2],
)
for mode in ("nearest", "linear", "cubic"):
    for scale in (2, 1.5):
        scales = f32([1, 1, scale, scale])
        add("Resize", one(partial(image, length=40), None, scales), f"{mode} {scale}", mode=mode)
    add("GridSample", lambda s: [image(s, 32), unit(1, 56 * s, 56, 2)], mode, mode=mode)
add(
    "Resize",
    lambda s: [image(s, 64, 40), None, None, Fed(np.array([1, 64, *[2 * side(40, s)] * 2]))],
    "nearest, sizes fed",
)
photo = partial(image, channels=3, length=400)
add("Resize", one(photo, None, f32([1, 1, 0.4, 0.4])), "antialiased", mode="linear", antialias=1)
add("Upsample", one(partial(image, length=40), f32([1, 1, 2, 2])), opset=9)
add("AffineGrid", lambda s: [real(1, 2, 3), [1, 3, 128 * s, 128]])


def corners(count, extent, largest):
    start = unit(count, 2).value * (extent - largest)
    return np.hstack([start, start + unit(count, 2, seed=2).value * largest])


def regions(s):
    return [image(1, 256, 50), Fed(corners(30 * s, 50, 30)), whole(1, 30 * s)]


add("RoiAlign", regions, "adaptive", output_height=7, output_width=7)
add("RoiAlign", regions, "2 by 2", output_height=7, output_width=7, sampling_ratio=2)
add(
    "MaxRoiPool",
    lambda s: [image(1, 256, 50), Fed(np.pad(corners(30 * s, 50, 30), [(0, 0), (1, 0)]))],
    pooled_shape=[7, 7],
)

# Movement

add("Reshape", one(tokens, [-1, 12, 64]))
add("Flatten Shape Size", one(image))
add("Squeeze Unsqueeze", one(image, [0]))
add("Transpose", one(tokens))
add("Transpose", one(image), "to channels last", perm=[0, 2, 3, 1])
add("Transpose", one(photo), "of 3 channels", perm=[0, 2, 3, 1])
add("Transpose", lambda s: [real(1, 128 * s, 12, 64)], "of heads", perm=[0, 2, 1, 3])
add("Concat", two(tokens), axis=1)
add("Concat", lambda s: [real(8400 * s, 2), real(8400 * s, 2, seed=2)], "of pairs", axis=1)
add("Split", one(tokens), outputs=3, axis=1, num_outputs=3)
add("Slice", one(tokens, [100], [700], [1]))
add("Slice", one(image, [0, 0], [9999, 9999], [2, 3], [2, 2]), "by steps")
add("Expand", lambda s: [real(128 * s, 1), [1, 768]])
add("Tile", one(tokens, [2, 2]))
for mode in ("constant", "reflect", "edge"):
    add("Pad", one(image, [0, 0, 1, 1] * 2), mode, mode=mode)
    colours = one(lambda s: real(1, side(256, s), side(256, s), 3), [0, 4, 4, 0] * 2)
    add("Pad", colours, f"{mode}, 3 channels last", mode=mode)
add("DepthToSpace", one(image), blocksize=2)
add("SpaceToDepth", lambda s: [real(1, 64, 56 * s, 56)], blocksize=2)
add("Trilu", lambda s: [real(side(384, s), side(384, s))])
add("EyeLike", lambda s: [real(side(384, s), side(384, s))])
add("ConstantOfShape", lambda s: [Fed(np.array([128 * s, 768]))])
add("Range", lambda s: [0, Fed(np.array(100_000 * s)), 1])
add("OneHot", lambda s: [whole(768, 128 * s), 768, f32([0, 1])])
add("ReverseSequence", lambda s: [real(64, 8 * s, 256), whole(64, 8 * s)])
add("Col2Im", lambda s: [real(s, 32 * 9, 30 * 30), [32, 32], [3, 3]])
add("Gather", lambda s: [weights(8000, 768), whole(8000, 128 * s)], "of rows")
add("Gather", lambda s: [tokens(s), whole(768, 500)], "of columns", axis=1)
add("GatherElements", lambda s: [tokens(s), whole(768, 128 * s, 768)], axis=1)
add("GatherND", lambda s: [real(64, 64, 256), whole(64, 512 * s, 2)])


def distinct(limit, count):
    return Fed(np.random.default_rng(0).permutation(limit)[:count, None])


add("ScatterND", lambda s: [tokens(s), distinct(128 * s, 64 * s), real(64 * s, 768)], "of rows")
add(
    "ScatterND",
    lambda s: [real(100_000 * s), distinct(100_000 * s, 10_000 * s), real(10_000 * s)],
    "of elements",
)
add("ScatterElements", lambda s: [tokens(s), whole(768, 128 * s, 8), real(128 * s, 8)], axis=1)
add(
    "ScatterElements",
    lambda s: [
        real(1000, 64),
        Fed(whole(1000, 2000 * s, 1).value.repeat(64, 1)),
        real(2000 * s, 64),
    ],
    "adding",
    reduction="add",
)
add("TensorScatter", lambda s: [real(1, 8, 256 * s, 64), real(1, 8, 1, 64), whole(9, 1)], opset=24)

# Selection and signals

add("TopK", lambda s: [real(160_000 * s), [1000]], "1,000 of many", outputs=2)
add("TopK", one(tokens, [5]), "5 of each row", outputs=2)
add("TopK", one(tokens, [1]), "1 of each row", outputs=2)
add("TopK", lambda s: [real(1024 * s, 8), [2]], "2 of 8", outputs=2)
add("TopK", lambda s: [real(20_000 * s), [20_000 * s]], "all", outputs=2)
add("NonZero", one(masks), "half")
add("NonZero", lambda s: [flags(128 * s, 768, share=0.01)], "few")
add("Compress", lambda s: [tokens(s), flags(128 * s)], axis=0)
add("Unique", lambda s: [whole(5000, 20_000 * s)], outputs=4)
add("Unique", lambda s: [whole(9, 2000 * s, 4)], "rows", outputs=4, axis=0)


def detections(count, classes, power):
    """A higher `power` leaves fewer scores above the threshold."""
    scores = Fed(unit(1, classes, count, seed=3).value ** power)
    return [Fed(corners(count, 640, 200)[None]), scores, 300, f32(0.45), f32(0.25)]


add("NonMaxSuppression", lambda s: detections(8400 * s, 80, 26.8), "80 classes")
add("NonMaxSuppression", lambda s: detections(2000 * s, 1, 1), "crowded")
add("DFT", lambda s: [real(s, 8192, 1)], "of 8,192")
add("DFT", lambda s: [real(1, 1009 * s, 2)], "of any length")
add("DFT", lambda s: [real(100 * s, 257, 2)], "inverse, of 257", inverse=1)
for length in (400, 512):
    add("STFT", lambda s, n=length: [real(1, 16_000 * s, 1), 160, f32(np.hanning(n))], f"{length}")
add("MelWeightMatrix", lambda s: [80, Fed(np.array(512 * s)), 16_000, f32(0), f32(8000)])
add("Det", lambda s: [real(1000 * s, 4, 4)], "of many")
add("Det", lambda s: [Fed(real(s, 64, 64).value / 5)], "of 64 by 64")
add("RandomNormalLike RandomUniformLike Bernoulli", one(units))
add("RandomNormal RandomUniform", lambda s: [], shape=[128, 768])
add("Multinomial", lambda s: [real(s, 50_000)])

# Products

add("MatMul Gemm", one(tokens, weights(768, 768)))
add("MatMul", lambda s: [real(12 * s, 128, 64), real(12 * s, 64, 128)], "batched")
add("MatMul", lambda s: [real(1000 * s, 4, 4), real(1000 * s, 4, 4)], "of 4 by 4")
add("Einsum", lambda s: [real(s, 128, 12, 64)] * 2, equation="bqhd,bkhd->bhqk")
padded = partial(add, pads=[1] * 4)
padded("Conv", one(image, weights(64, 64, 3, 3)))
padded("Conv", one(image, weights(64, 1, 3, 3)), "depthwise", group=64)
padded("Conv", one(image, weights(1, 64, 3, 3)), "to one channel")
padded("Conv", one(partial(image, channels=128), weights(128, 4, 3, 3)), "in groups", group=32)
padded("ConvTranspose", one(partial(image, length=28), weights(64, 32, 4, 4)), strides=[2, 2])
padded("DeformConv", lambda s: [image(s, 32, 28), weights(32, 32, 3, 3), image(s, 18, 28)])
for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
    matrices = [weights(1, gates * 128, 128, seed=seed) / 16 for seed in (2, 3)]
    add(name, one(lambda s: real(50 * s, 1, 128), *matrices), hidden_size=128)
add("Attention", lambda s: [real(1, 12, side(128, s), 64, seed=i) for i in range(3)], opset=23)
add(
    "RotaryEmbedding",
    lambda s: [real(1, 12, 128 * s, 64), *[weights(2048, 32)] * 2, whole(2048, 1, 128 * s)],
    opset=23,
)

# Quantised

BYTES = (f32(0.05), u8(128))
MATRIX = [whole(128, 768, 768, dtype=i8).value - 64, f32(0.01), i8(0)]
FILTERS = [whole(128, 64, 64, 3, 3, dtype=i8).value - 64, f32(0.01), i8(0)]


def pixels(s):
    return whole(256, *image(s).value.shape, dtype=u8)


add("QuantizeLinear", one(tokens, *BYTES))
add("DequantizeLinear", one(octets, *BYTES))
add("DynamicQuantizeLinear", one(tokens), outputs=3)
add("MatMulInteger", one(octets, MATRIX[0], u8(128)))
add("QLinearMatMul", one(octets, *BYTES, *MATRIX, f32(1), u8(128)))
padded("ConvInteger", one(pixels, FILTERS[0], u8(128)))
padded("QLinearConv", one(pixels, *BYTES, *FILTERS, f32(1), u8(128)))

# ONNX Runtime's own


def sequence(s, seed=1):
    return real(1, 128 * s, 768, seed=seed)


microsoft("BiasGelu FastGelu", one(tokens, ROW))
microsoft("QuickGelu", one(tokens))
microsoft("SkipLayerNormalization", lambda s: [sequence(s), sequence(s, 2), ROW, ROW])
microsoft("SkipSimplifiedLayerNormalization", lambda s: [sequence(s), sequence(s, 2), ROW])
microsoft("MultiHeadAttention", lambda s: [real(1, side(128, s), 768)] * 3, num_heads=12)
microsoft("DynamicQuantizeMatMul", one(tokens, *MATRIX))
microsoft(
    "MatMulNBits",
    lambda s: [real(s, 768), whole(256, 768, 24, 16, dtype=u8).value, weights(768 * 24)],
    K=768,
    N=768,
    block_size=32,
)
microsoft("QLinearAdd QLinearMul", lambda s: [octets(s), *BYTES, octets(s, 2), *BYTES, *BYTES])
microsoft("QLinearSigmoid QLinearLeakyRelu", one(octets, *BYTES, *BYTES))
microsoft("QLinearSoftmax", one(octets, *BYTES, f32(1 / 256), u8(0)), axis=1)
CASES[-1].attributes["opset"] = 13
microsoft("QLinearGlobalAveragePool", one(pixels, *BYTES, *BYTES))
microsoft("CDist", lambda s: [tokens(s), real(100, 768, seed=2)])
microsoft("Inverse", lambda s: [Fed(real(1000 * s, 4, 4).value + 8 * np.eye(4, dtype=f32))])
microsoft(
    "CropAndResize",
    lambda s: [
        image(1, 64, 50),
        Fed(corners(30 * s, 1, 0.5)),
        whole(1, 30 * s, dtype=np.int32),
        np.int32([14, 14]),
    ],
)
