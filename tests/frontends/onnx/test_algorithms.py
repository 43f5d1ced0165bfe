"""Operators whose time or memory depends on the way that they are decomposed."""

from itertools import product

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.compiled import assert_compiled_matches_peer, fed, integers, lowered
from tests.frontends.onnx.support import (
    assert_compiles_right,
    assert_matches_peer,
    data,
    parse,
    run,
    single,
)
from tests.native import beside_guard_page
from tests.support import assert_close
from tilewright.frontends.onnx import read
from tilewright.ir.ops import Result


def largest_tensor(model):
    return max(node.type.count for node in read(model).graph.nodes())


def test_einsum_makes_no_tensor_larger_than_it_must():
    def case(n):
        return single("Einsum", *[data(n, n)] * 5, equation="id,jd,kd,ij,jk->k")

    assert largest_tensor(case(500)[0]) == 500 * 500
    assert_matches_peer(*case(7))


@pytest.mark.parametrize("count", [3, 8, 33, 120])
def test_einsum_of_many_operands(count):
    rng = np.random.default_rng(count)
    sizes = dict(zip("abcdef", [2, 3, 2, 4, 1, 3], strict=True))
    terms = ["".join(rng.choice(list(sizes), rng.integers(1, 4))) for _ in range(count)]
    values = [rng.uniform(0.8, 1.2, [sizes[label] for label in term]) for term in terms]
    expected = np.ones(list(sizes.values()))
    grid = dict(zip(sizes, np.indices(expected.shape), strict=True))
    for term, value in zip(terms, values, strict=True):
        expected = expected * value[tuple(grid[label] for label in term)]
    unused = [size for label, size in sizes.items() if label not in "".join(terms)]
    expected = np.einsum(f"abcdef->{terms[1][0]}", expected) / np.prod(unused)
    equation = f"{','.join(terms)}->{terms[1][0]}"
    assert_close(run(*single("Einsum", *map(fed, values), equation=equation))[0], expected, 1e-12)


@pytest.mark.parametrize("is_sorted", [0, 1])
def test_unique_slices(is_sorted):
    x = fed(integers(np.uint8, 2, 60, 2) % 3, np.float32)
    assert_compiles_right(*single("Unique", x, axis=1, sorted=is_sorted, outputs=4))


def test_unique_slices_are_not_compared_in_pairs():
    model, _ = single("Unique", data(1000, 3), axis=0)
    nodes = read(model).graph.nodes()
    assert max(x.type.count for x in nodes if isinstance(x.type.count, int)) == 3000


def test_non_zero_stores_only_a_mask_beside_its_result():
    nodes, _ = lowered(single("NonZero", data(50, 100))[0], "tokenize")
    stored = [x.type.nbytes for x in nodes if isinstance(x.op, Result)]
    assert max(n for n in stored if isinstance(n, int)) == 50 * 100


POOLS = [
    ("MaxPool", 18, {"outputs": 2}),
    ("MaxPool", 18, {}),
    ("LpPool", 18, {}),
    ("AveragePool", 19, {}),
    ("AveragePool", 19, {"count_include_pad": 1}),
    ("AveragePool", 11, {}),
    ("AveragePool", 11, {"count_include_pad": 1}),
]


@pytest.mark.parametrize(("op", "opset", "options"), POOLS, ids=str)
@pytest.mark.parametrize("sizes", ["static", "dynamic"])
def test_a_window_that_is_too_wide_by_under_a_stride_counts(op, opset, options, sizes):
    dilates = opset > 11 and "count_include_pad" not in options
    for spare, stride, pad, dilation in product((1, 2, 3), (2, 3), (0, 1), range(1, 2 + dilates)):
        x = data(1, 2, max(3 * dilation + 1 - spare - pad, 1))
        window = {"kernel_shape": [4], "strides": [stride], "pads": [pad, 0]}
        window |= {"dilations": [dilation]} if dilates else {}
        assert_matches_peer(*single(op, x, opset=opset, sizes=sizes, **window, **options))


def test_one_compile_pools_images_that_are_wider_and_narrower_than_the_window():
    window = {"kernel_shape": [4, 2], "dilations": [2, 1], "strides": [3, 2]}
    model, feed = single("MaxPool", data(1, 2, 6, 1), sizes="dynamic", **window)
    assert_compiles_right(model, feed, {"x0": data(2, 3, 11, 5).value})


def test_one_compile_takes_determinants_of_any_size():
    singular = np.float32([[[1, 2, 3], [2, 4, 6], [0, 0, 0]]])
    model, feed = single("Det", data(2, 40, 40), sizes="dynamic")
    assert_compiles_right(model, feed, {"x0": singular}, tolerance=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("optimize", [True, False])
def test_determinants_and_inverses_are_numpys(dtype, optimize):
    operand = fed(np.zeros((1, 9, 9), dtype))
    determinants, inverses = (
        tw.compile(single(name, operand, sizes="dynamic", domain=domain)[0], optimize=optimize)
        for name, domain in [("Det", ""), ("Inverse", "com.microsoft")]
    )
    rng, tolerance = np.random.default_rng(0), 1e3 * np.finfo(dtype).eps
    for size in (1, 5, 16, 37):
        # Its diagonal is elsewhere, so most steps swap two rows.
        x = rng.standard_normal((3, size, size)) / size + np.eye(size)[rng.permutation(size)] * 2
        feed = {"x0": x.astype(dtype)}
        assert_close(determinants.run(feed)["y0"], np.linalg.det(x).astype(dtype), tolerance)
        assert_close(inverses.run(feed)["y0"], np.linalg.inv(x).astype(dtype), tolerance)
    x[0, :, 2], x[1, 7, 20] = 0, np.nan
    actual = determinants.run({"x0": x[:2].astype(dtype)})["y0"]
    np.testing.assert_array_equal(actual, [0, np.nan])
    assert determinants.run({"x0": np.zeros((2, 0, 0), dtype)})["y0"].tolist() == [1, 1]


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_an_image_with_its_colours_last_is_padded(mode):
    model = parse(
        f"""(float[2, h, w, 3] x) => (float[2, ?, ?, 3] y)
        <int64[8] amounts = {{0, 1, 4, 0, 0, 2, 3, 0}}>
        {{ y = Pad <mode = "{mode}"> (x, amounts) }}""",
        opset=19,
    )
    compiled = tw.compile(model, threads=2)
    for width in (5, 21, 400):
        x = data(2, 4, width, 3).value
        expected = np.pad(x, [(0, 0), (1, 2), (4, 3), (0, 0)], mode)
        np.testing.assert_array_equal(compiled.run({"x": beside_guard_page(x)})["y"], expected)


def transform_model(shape, **attributes):
    settings = ", ".join(f"{name} = {value}" for name, value in {"axis": 1, **attributes}.items())
    return parse(f"(float[{shape}] x) => (float[?, ?, 2] y) {{ y = DFT<{settings}>(x) }}", opset=17)


@pytest.mark.parametrize(
    ("shape", "lengths", "attributes"),
    [
        ("2, 2048, 1", [2048], {"onesided": 1}),
        ("2, 1110, 2", [1110], {"inverse": 1}),
        ("2, 1031, 2", [1031], {}),
        ("2, n, 2", [1, 2, 7, 640, 10007], {}),
        ("2, n, 1", [12, 1000], {"inverse": 1}),
    ],
)
def test_long_transforms(shape, lengths, attributes):
    model = tw.compile(transform_model(shape, **attributes), cache=False)
    for length in lengths:
        x = np.random.default_rng(length).standard_normal((2, length, int(shape[-1])), np.float32)
        signal = x.astype(float) @ np.array([1, 1j])[: x.shape[-1]]
        function = "rfft" if "onesided" in attributes else "ifft" if attributes else "fft"
        expected = getattr(np.fft, function)(signal.real if function == "rfft" else signal)
        assert_close(model(x), np.stack([expected.real, expected.imag], -1).astype(np.float32))


@pytest.mark.parametrize("length", [1 << 16, 65537])
def test_a_transform_makes_no_square_matrix(length):
    assert largest_tensor(transform_model(f"1, {length}, 2")) < 32 * length


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize("name", ["Conv", "MaxPool"])
def test_an_input_that_is_padded_before_a_window(name, channels):
    """The pad lies before the transpose to channels last, so the window's kernel cannot own it."""
    call = "Conv<strides = [2, 2]>(z, w)" if name == "Conv" else "MaxPool<kernel_shape = [3, 3]>(z)"
    model = parse(f"""
    (float[n, {channels}, 224, 224] x, float[8, {channels}, 3, 3] w) => (float[] y) {{
        pads = Constant<value_ints = [0, 0, 0, 0, 0, 0, 1, 1]>()
        z = Pad(x, pads)
        y = {call}
    }}""")
    feed = {"x": data(2, channels, 224, 224).value, "w": data(8, channels, 3, 3).value}
    assert_compiled_matches_peer(model, feed)
