"""Detectors, segmenters, speech and recurrent models, with seeded random weights."""

from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from onnx import helper, numpy_helper
from torch import nn

CLASSES, BOXES_A_CLASS = 80, 20


def convolved(before, after, size=3, stride=1, activation=nn.SiLU):
    convolution = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), activation())


class CrossStage(nn.Module):
    """Half of the channels pass through residual blocks, and all stages are joined."""

    def __init__(self, before, after, depth=1):
        super().__init__()
        half = after // 2
        self.enter = convolved(before, after, 1)
        pairs = (nn.Sequential(convolved(half, half), convolved(half, half)) for _ in range(depth))
        self.blocks = nn.ModuleList(pairs)
        self.leave = convolved((2 + depth) * half, after, 1)

    def forward(self, x):
        stages = list(self.enter(x).chunk(2, 1))
        for block in self.blocks:
            stages.append(stages[-1] + block(stages[-1]))
        return self.leave(torch.cat(stages, 1))


class Detector(nn.Module):
    """In the style of the smallest YOLO: three scales, merged upwards and then downwards."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            convolved(3, 16, 3, 2), convolved(16, 32, 3, 2), CrossStage(32, 32)
        )
        self.stages = nn.ModuleList(
            nn.Sequential(convolved(n // 2, n, 3, 2), CrossStage(n, n, 2)) for n in (64, 128, 256)
        )
        self.pooled = convolved(1024, 256, 1)
        self.ups = nn.ModuleList(CrossStage(3 * n, n) for n in (128, 64))
        self.shrinks = nn.ModuleList(convolved(n, n, 3, 2) for n in (64, 128))
        self.downs = nn.ModuleList(CrossStage(3 * n, 2 * n) for n in (64, 128))
        self.heads = nn.ModuleList(
            nn.Sequential(convolved(n, 80), convolved(80, 80), nn.Conv2d(80, 4 + CLASSES, 1))
            for n in (64, 128, 256)
        )

    def forward(self, images):
        x, scales = self.stem(images), []
        for stage in self.stages:
            scales.append(x := stage(x))
        pools = [x]
        for _ in range(3):
            pools.append(nn.functional.max_pool2d(pools[-1], 5, 1, 2))
        scales[2] = self.pooled(torch.cat(pools, 1))
        for i, up in zip((1, 0), self.ups, strict=True):
            larger = nn.functional.interpolate(scales[i + 1], scale_factor=2)
            scales[i] = up(torch.cat([larger, scales[i]], 1))
        for i, shrink, down in zip((1, 2), self.shrinks, self.downs, strict=True):
            scales[i] = down(torch.cat([shrink(scales[i - 1]), scales[i]], 1))
        found = torch.cat([h(x).flatten(2) for h, x in zip(self.heads, scales, strict=True)], 2)
        return (found[:, :4].sigmoid() * 640).transpose(1, 2), (found[:, 4:] - 3).sigmoid()


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128, 256)):
        super().__init__()

        def twice(before, after):
            return nn.Sequential(*(convolved(n, after, 3, 1, nn.ReLU) for n in (before, after)))

        self.downs = nn.ModuleList(map(twice, (3, *widths), widths))
        self.ups = nn.ModuleList(nn.ConvTranspose2d(n, n // 2, 2, 2) for n in widths[:0:-1])
        self.merges = nn.ModuleList(twice(n, n // 2) for n in widths[:0:-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for down in self.downs:
            skips.append(down(nn.functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for up, merge in zip(self.ups, self.merges, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.tags = nn.Embedding(30522, 128), nn.Linear(512, 17)
        self.layers = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.tags(self.layers(self.words(ids))[0])


class Published(nn.Module):
    """One of Transformers' architectures, as its default configuration has it."""

    def __init__(self, name, task):
        super().__init__()
        self.model = getattr(transformers, name + task)(getattr(transformers, f"{name}Config")())

    def forward(self, x):
        return self.model(x)[0]


class Segmenter(Published):
    """Mask2Former: a class and a mask for each query."""

    def __init__(self):
        super().__init__("Mask2Former", "ForUniversalSegmentation")

    def forward(self, x):
        return self.model(x)[:2]


class Codec(Published):
    """EnCodec without its codebooks, whose choices the last bit of a float can change."""

    def __init__(self):
        super().__init__("Encodec", "Model")

    def forward(self, x):
        return self.model.decoder(self.model.encoder(x))


_IMAGE, _CLASSIFIER = (2, 3, 224, 224), "ForImageClassification"
FAMILIES = {
    "mobilenet": (lambda: Published("MobileNetV2", _CLASSIFIER), _IMAGE, {}),
    "convnext": (lambda: Published("ConvNext", _CLASSIFIER), _IMAGE, {}),
    "swin": (lambda: Published("Swin", _CLASSIFIER), _IMAGE, {}),
    "wav2vec2": (lambda: Published("Wav2Vec2", "ForCTC"), (2, 4000), {1: "samples"}),
    "yolo": (Detector, (2, 3, 128, 128), {2: "height", 3: "width"}),
    "unet": (UNet, (2, 3, 64, 64), {2: "height", 3: "width"}),
    "lstm": (Tagger, (2, 9), {1: "sequence"}),
    "mask2former": (Segmenter, (2, 3, 384, 384), {}),
    "encodec": (Codec, (2, 1, 3200), {2: "samples"}),
}
"""Each with the shape of an example, and the axes that are dynamic besides the batch."""


def with_suppression(model):
    """Appends non-maximum suppression, and its result as a third output."""
    boxes, scores = model.graph.output
    limits = {
        "most": np.int64(BOXES_A_CLASS),
        "overlap": np.float32(0.45),
        "least": np.float32(0.25),
    }
    model.graph.initializer.extend(numpy_helper.from_array(x[None], k) for k, x in limits.items())
    operands = [boxes.name, scores.name, *limits]
    node = helper.make_node("NonMaxSuppression", operands, ["kept"], center_point_box=1)
    model.graph.node.append(node)
    model.graph.output.append(
        helper.make_tensor_value_info("kept", onnx.TensorProto.INT64, ["n", 3])
    )
    return model


def export_family(name: str, destination: Path) -> None:
    torch.manual_seed(0)
    make, shape, sizes = FAMILIES[name]
    model, is_text = make(), name == "lstm"
    example = torch.ones(shape, dtype=torch.int64) if is_text else torch.randn(shape)
    norms = [x for x in model.modules() if isinstance(x, nn.BatchNorm2d)]
    if norms:  # With the statistics of real activations, values neither die out nor blow up.
        for norm in norms:
            norm.momentum = 1.0
        with torch.no_grad():
            model.train()(example)
    first = "input_ids" if is_text else "input"
    torch.onnx.export(
        model.eval(),
        (example,),
        destination,
        dynamo=False,
        input_names=[first],
        dynamic_axes={first: {0: "batch", **sizes}},
    )
    if name == "yolo":
        onnx.save(with_suppression(onnx.load(destination)), destination)
