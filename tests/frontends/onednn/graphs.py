"""Writes graphs as oneDNN dumps them."""

import json

import numpy as np

from tilewright.frontends.onednn.document import DTYPES, UNKNOWN

_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_TYPES = {bool: "bool", int: "s64", float: "f32", str: "string"}


def _attribute(value):
    if isinstance(value, list):
        return {"type": _TYPES[type(value[0]) if value else int] + "[]", "value": value}
    return {"type": _TYPES[type(value)], "value": int(value) if isinstance(value, bool) else value}


class Dump:
    """Tensors and ops are numbered as they are made. A result's rank is unknown unless given."""

    def __init__(self):
        self.ops, self.feed, self.tensors = [], {}, 0

    def tensor(self, dtype="f32", shape=(UNKNOWN,)):
        self.tensors += 1
        layout = {"stride": [UNKNOWN], "layout_type": "strided", "property_type": "undef"}
        return {"id": self.tensors - 1, "dtype": dtype, "shape": list(shape), **layout}

    def input(self, array):
        self.feed[str(self.tensors)] = array = np.asarray(array)
        return self.tensor(_NAMES[array.dtype], array.shape)

    def op(self, kind, *inputs, to=("f32",), **attributes):
        """Gives the first result. `to` holds a dtype or a tensor for each."""
        outputs = [self.tensor(x) if isinstance(x, str) else x for x in to]
        number = len(self.ops)
        self.ops.append(
            {
                "id": number,
                "name": f"{kind.lower()}_{number}",
                "kind": kind,
                "attrs": {name: _attribute(value) for name, value in attributes.items()},
                "inputs": [dict(x) for x in inputs],
                "outputs": [dict(x) for x in outputs],
            }
        )
        return outputs[0] if outputs else None

    def text(self, **fields):
        header = {"version": "3.9.0", "engine_kind": "cpu", "fpmath_mode": "strict"}
        return json.dumps({**header, **fields, "graph": self.ops}, indent=2)

    def save(self, folder, **fields):
        path = folder / "graph.json"
        path.write_text(self.text(**fields))
        return path


def normal(*shape, dtype=np.float32):
    return (np.random.default_rng(shape).standard_normal(shape) + 0.3).astype(dtype)


def causal_attention(dtype="f32", statistics=False):
    """Grouped queries, a scale and a mask that arrive as inputs, and f32 scores."""
    g, narrow = Dump(), DTYPES[dtype]
    q, k, v = (
        g.input(normal(1, 2, *shape, dtype=narrow)) for shape in ((3, 5, 8), (1, 5, 8), (1, 5, 4))
    )
    scores = g.op("Divide", g.op("MatMul", q, k, transpose_b=True), g.input(narrow.type(2)))
    rows, columns = (g.op("GenIndex", scores, axis=axis, to=["s32"]) for axis in (-2, -1))
    seen = g.op("GreaterEqual", rows, columns, to=["boolean"])
    masked = g.op("Select", seen, scores, g.input(np.float32([-np.inf])))
    results = [dtype, "f32"][: 1 + statistics]
    g.op("MatMul", g.op("SoftMax", masked, axis=-1, mode="inf_as_zero", to=results), v, to=[dtype])
    return g


def quantized_image_network():
    g = Dump()
    x = g.op("Dequantize", g.input(np.ones((1, 2, 6, 6), np.uint8)), scales=[0.5], zps=[3])
    w = g.input(np.ones((4, 2, 3, 3), np.int8))
    w = g.op("Dequantize", w, scales=[0.5, 1, 2, 4], qtype="per_channel", axis=0)
    common = {"strides": [1, 1], "pads_begin": [1, 1], "pads_end": [0, 0], "data_format": "NCX"}
    x = g.op("Convolution", x, w, dilations=[1, 1], weights_format="OIX", groups=1, **common)
    x = g.op("GroupNorm", x, groups=2, use_affine=False, data_format="NCX")
    x = g.op("AvgPool", x, kernel=[2, 2], exclude_pad=True, rounding_type="ceil", **common)
    x = g.op("ConvTranspose", x, g.input(normal(2, 2, 3, 4)), output_padding=[0, 0], **common)
    x = g.op("Interpolate", x, mode="linear", scales=[1.5, 2], data_format="NCX")
    x = g.op("StaticReshape", x, shape=[0, 3, -1], special_zero=True)
    x = g.op("Concat", x, g.op("ReduceMax", x, axes=[2], keep_dims=True), axis=-1)
    g.op("Quantize", g.op("StaticTranspose", x, order=[2, 0, 1]), scales=[0.1], to=["s8"])
    return g
