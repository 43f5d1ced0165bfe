"""The peers' own 8-bit models, made as their manuals advise, and kept beside the f32 ones."""

import sys
from contextlib import redirect_stdout
from functools import partial
from types import SimpleNamespace

import onnx

from benchmarks.feeds import make_feed
from benchmarks.fetch_models import fetch
from tilewright.runtime import cpu

CONVNETS = {"resnet50", "mobilenet", "yolo", "unet", "convnext"}
"""ONNX Runtime quantises these statically, and the others dynamically."""

CALIBRATION_FEEDS = 16


def may_saturate():
    """Without VNNI, x86 adds pairs of products in 16 bits. ONNX Runtime then advises 7 bits."""
    return cpu.host_architecture() == "x86-64" and not any("vnni" in x for x in cpu.host_features())


def for_onnxruntime(source, is_convnet, feeds, destination):
    from onnxruntime import quantization as q

    shared = {"weight_type": q.QuantType.QInt8, "per_channel": True, "reduce_range": may_saturate()}
    if not is_convnet:  # Its dynamic convolutions are slower than its f32 ones.
        q.quantize_dynamic(source, destination, op_types_to_quantize=["MatMul", "LSTM"], **shared)
        return
    onnx.save(onnx.load(source), destination)  # Its next step loses external data.
    q.quant_pre_process(destination, destination, skip_symbolic_shape=True)
    reader = SimpleNamespace(get_next=partial(next, feeds, None))
    q.quantize_static(
        destination, destination, reader, activation_type=q.QuantType.QUInt8, **shared
    )


def for_openvino(source, is_convnet, feeds, destination):
    sys.modules["openvino_telemetry"] = None  # Neither sends anything without it.
    import nncf
    import openvino

    model = nncf.quantize(
        openvino.Core().read_model(source),
        nncf.Dataset(list(feeds)),
        subset_size=CALIBRATION_FEEDS,
        model_type=None if is_convnet else nncf.ModelType.TRANSFORMER,
    )
    openvino.save_model(model, destination, compress_to_fp16=False)


QUANTISERS = {
    "onnxruntime": (for_onnxruntime, "model.onnx"),
    "openvino": (for_openvino, "model.xml"),
}


def int8_model(peer, name, inputs, shape, folder):
    """Its path. It is calibrated on other feeds than it is measured on."""
    quantise, file = QUANTISERS[peer]
    feeds = (make_feed(name, inputs, shape, draw) for draw in range(1, 1 + CALIBRATION_FEEDS))
    make = partial(quantise, fetch(name, folder), name in CONVNETS, feeds)
    bits = "int7" if peer == "onnxruntime" and may_saturate() else "int8"
    with redirect_stdout(sys.stderr):  # Progress bars would break up the table.
        return fetch(f"{name}-{'x'.join(map(str, shape))}-{peer}-{bits}", folder, make, file)
