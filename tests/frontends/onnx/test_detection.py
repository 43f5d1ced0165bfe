"""NonMaxSuppression and pooling over boxes, against ONNX Runtime."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.support import assert_compiles_right, floats, parse
from tilewright.frontends.onnx import read


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_of_random_boxes(centred):
    model = parse(f"""
        (float[b, n, 4] boxes, float[b, c, n] scores, int64 most, float near, float least)
        => (int64[?, 3] y) {{
            y = NonMaxSuppression<center_point_box = {centred}>(boxes, scores, most, near, least)
        }}""")
    rng = np.random.default_rng(0)

    def feed(images, classes, count, most, near, least):
        boxes = rng.random((images, count, 4), np.float32)
        boxes[:, :: 7 if count < 1000 else 150] = 0
        # Few distinct scores, so that some tie.
        scores = floats(rng.integers(-5, 20, (images, classes, count)) / 20)
        limits = {"most": np.array(most), "near": floats(near), "least": floats(least)}
        return {"boxes": boxes, "scores": scores, **limits}

    cases = [
        (2, 3, 70, 5, 0.3, 0.2),
        (1, 2, 100, 2**63 - 1, 0.1, -1),
        (2, 1, 9, 9, 0.5, 2),
        (1, 2, 9, 0, 0.5, 0),
        (1, 2, 0, 4, 0.5, 0),
        # So many that the best are sorted first. Those suffice, and then they do not.
        (1, 2, 3000, 6, 0.5, 0),
        (1, 2, 3000, 30, 0, -1),
    ]
    assert_compiles_right(model, *(feed(*case) for case in cases))


def test_suppression_is_one_kernel_and_no_loop():
    model = parse("""
        (float[1, n, 4] boxes, float[1, 80, n] scores, int64 most) => (int64[?, 3] y) {
            y = NonMaxSuppression(boxes, scores, most)
        }""")
    names = [node.op.name for node in read(model).graph.nodes()]
    assert (names.count("suppress"), names.count("loop")) == (1, 0)


def image_and_boxes(rng, shape, count):
    """Boxes of many sizes, some of them inside out or beyond the image."""
    corners = rng.uniform(-6, 30, (count, 2))
    boxes = np.c_[corners, corners + rng.uniform(-2, 25, (count, 2))]
    return floats(rng.standard_normal(shape)), floats(boxes), rng.integers(0, shape[0], count)


IMAGES = [((2, 3, 20, 27), 9), ((1, 300, 5, 4), 4), ((3, 16, 1, 1), 2), ((1, 8, 6, 6), 0)]


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(("mode", "ratio"), [("avg", 0), ("avg", 3), ("max", 0), ("max", 1)])
def test_roi_align_of_random_boxes(mode, ratio, optimize):
    model = parse(f"""
        (float[n, c, h, w] x, float[r, 4] boxes, int64[r] images) => (float[r, c, 3, 2] y) {{
            pooled = RoiAlign<output_height = 3, output_width = 2, mode = "{mode}",
                sampling_ratio = {ratio}, coordinate_transformation_mode = "output_half_pixel"
            >(x, boxes, images)
            y = Neg(pooled)
        }}""")
    rng, names = np.random.default_rng(0), ["x", "boxes", "images"]
    feeds = [dict(zip(names, image_and_boxes(rng, *case), strict=True)) for case in IMAGES]
    assert_compiles_right(model, *feeds, optimize=optimize)


def test_max_roi_pool_of_random_boxes():
    model = parse("""
        (float[n, c, h, w] x, float[r, 5] boxes) => (float[r, c, 4, 2] y) {
            y = MaxRoiPool<pooled_shape = [4, 2], spatial_scale = 0.75>(x, boxes)
        }""")
    rng = np.random.default_rng(0)
    cases = (image_and_boxes(rng, *case) for case in IMAGES)
    feeds = [{"x": x, "boxes": floats(np.c_[images, boxes])} for x, boxes, images in cases]
    assert_compiles_right(model, *feeds)


ROI_ALIGN = """
    (float[2, 8, 9, 9] x, float[r, 4] boxes, int64[r] images) => (float[r, 8, 1, 1] y) {
        y = RoiAlign(x, boxes, images)
    }"""


def test_a_box_in_an_image_that_does_not_exist_is_refused():
    model, x = tw.compile(parse(ROI_ALIGN), cache=False), np.zeros((2, 8, 9, 9), np.float32)
    with pytest.raises(tw.InputError, match=r"out of range.*input 'images'"):
        model(x, floats([[0, 0, 4, 4]]), np.array([2]))


def test_pooling_a_huge_box_stops_when_asked():
    model, x = tw.compile(parse(ROI_ALIGN), cache=False), np.zeros((2, 8, 9, 9), np.float32)
    feed = {"x": x, "boxes": floats([[0, 0, 1e6, 1e6]]), "images": np.array([0])}
    with pytest.raises(tw.Error, match="timeout"):
        model.run(feed, timeout=0.2)
