"""Resize and Upsample: how their operands and attributes say what to do along each axis."""

from functools import reduce

from tilewright.frontends.common.interpolation import DEFAULT_SHARPNESS, narrowed
from tilewright.frontends.common.resizing import (
    MAPPINGS,
    ROUNDINGS,
    Resampling,
    Stretch,
    resize_axis,
    stretch_to,
)
from tilewright.frontends.common.shapes import natural_sizes, size_from
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.ir.builder import Builder, normal_axis
from tilewright.ir.dtypes import F32, F64
from tilewright.ir.folding import scalar_of
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import Expr, Size, estimate


def _scaled_length(b: Builder, size: Size, scale: Node) -> Size:
    value = scalar_of(scale)
    expect(value is None or value > 0, f"the scale {value} is not positive")
    if value is not None and isinstance(size, Expr):
        over, under = float(value).as_integer_ratio()
        if under <= 1024:
            return size * over // under
    return size_from(b, b.mul(b.cast(scale, F32), size))


def _by_scale(b: Builder, size: Size, scale: Node) -> Stretch:
    value = scalar_of(scale)
    factor = int(value) if value is not None and float(value).is_integer() else None
    length = _scaled_length(b, size, scale)
    return Stretch(size, length, b.cast(scale, F64), b.constant(1, F64), factor)


def _stretches(b: Builder, node: OnnxNode, sizes: list[Size]) -> list[Stretch]:
    lengths = node.optional(3)
    if lengths is None or lengths.type.count == 0:
        old = "scales" in node.attributes
        scales = b.constant(node.reals("scales"), F32) if old else node[1 if node.opset < 11 else 2]
        scales = b.conform(scales, [len(sizes)])
        return [_by_scale(b, size, b.element(scales, i)) for i, size in enumerate(sizes)]
    expect(lengths.shape == (len(sizes),), f"{len(sizes)} axes cannot take {lengths.type} as sizes")
    pairs = zip(sizes, natural_sizes(b, node.sizes(3)), strict=True)
    stretches = [stretch_to(b, size, length) for size, length in pairs]
    policy = node.choice("keep_aspect_ratio_policy", ["stretch", "not_larger", "not_smaller"])
    if policy == "stretch":
        return stretches
    choose = b.minimum if policy == "not_larger" else b.maximum
    scale, one = reduce(choose, (b.div(s.over, s.under) for s in stretches)), b.constant(1, F64)
    return [Stretch(n, size_from(b, b.add(b.mul(scale, n), 0.5)), scale, one) for n in sizes]


def _resampling(node: OnnxNode) -> Resampling:
    mode = node.choice("mode", ["nearest", "linear", "bilinear", "cubic"]).removeprefix("bi")
    if node.opset < 11:
        return Resampling(mode, "asymmetric", "by_scale")
    return Resampling(
        mode,
        node.choice("coordinate_transformation_mode", MAPPINGS),
        node.choice("nearest_mode", ROUNDINGS) if mode == "nearest" else "floor",
        node.flag("antialias"),
        node.flag("exclude_outside"),
        node.real("cubic_coeff_a", DEFAULT_SHARPNESS),
        node.real("extrapolation_value", 0),
    )


def _likely_grows(axis: int, stretch: Stretch) -> bool:
    """Where only the run can tell, an image is taken to, and a batch or its channels not."""
    over, under = scalar_of(stretch.over), scalar_of(stretch.under)
    if over is not None and under is not None:
        return over > under
    return axis > 1 and estimate(stretch.length) >= estimate(stretch.size)


@operator("Resize", "Upsample")
def resize(b: Builder, node: OnnxNode) -> Node:
    x, how = node[0], _resampling(node)
    axes = [normal_axis(axis, x.rank) for axis in node.integers("axes", range(x.rank))]
    stretches = _stretches(b, node, [x.shape[axis] for axis in axes])
    crops = how.mapping == "tf_crop_and_resize"
    roi = b.cast(b.conform(node[1], [2 * len(axes)]), F64) if crops else None
    # The last axis takes gathers, so it is resized while the others are at their shortest.
    grows = list(map(_likely_grows, axes, stretches))
    for i in sorted(range(len(axes)), key=lambda i: (grows[i], -axes[i] if grows[i] else axes[i])):
        region = [b.element(roi, j) for j in (i, len(axes) + i)] if roi else []
        x = resize_axis(b, x, axes[i], stretches[i], how, region)
    return narrowed(b, x, node[0].dtype)
