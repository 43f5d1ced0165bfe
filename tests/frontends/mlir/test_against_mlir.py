"""The reader against MLIR's own compiler, which shares no code with it."""

import re

import numpy as np
import pytest

from tests.frontends.mlir.support import (
    CASES,
    assert_all_close,
    compiled,
    function,
    inputs_for,
    interpreted,
    mlir_opt,
    named_inputs,
    needs_mlir,
    op_names,
    read_text,
    run_with_mlir,
    tensor,
)
from tilewright.frontends.mlir.lowering import LOWERINGS, scalars
from tilewright.ir.dtypes import FLOATS

pytestmark = [pytest.mark.slow, needs_mlir]


def check(text, name="main", inputs=None, respellings=()):
    """The text and its respellings, interpreted, and then the text compiled."""
    program = read_text(text, function=name)
    inputs = inputs or inputs_for(program)
    actual = interpreted(program, inputs)
    expected = run_with_mlir(text, name, inputs, actual)
    assert_all_close(actual, expected)
    for other in respellings:
        assert_all_close(interpreted(read_text(other, function=name), inputs), expected)
    assert_all_close(compiled(program, inputs), expected)


def respelled(text):
    generalized = mlir_opt(text, "--linalg-generalize-named-ops", "--mlir-print-debuginfo")
    return [mlir_opt(text, "--mlir-print-op-generic"), generalized]


@pytest.mark.parametrize("name", CASES)
def test_cases(name):
    text = CASES[name]
    inputs = inputs_for(read_text(text, function=name))
    if "arg" in name or "nan" in name:  # Ties, NaNs and infinities tell these apart.
        rng = np.random.default_rng(1)
        for key, x in inputs.items():
            if x.dtype in FLOATS:
                inputs[key] = rng.choice(np.float32([0, 1, 1, 2, -np.inf, np.nan]), x.shape)
    check(text, name, inputs, respelled(text))


def applying(calls):
    """One function for several `(op with its attributes, input types, output type)`."""
    types = list(dict.fromkeys(type for _, ins, out in calls for type in [*ins, out]))
    names = {type: f"%{chr(97 + position)}" for position, type in enumerate(types)}
    lines = ["%zero_point = arith.constant 3 : i32"]
    for position, (op, ins, out) in enumerate(calls):
        points = 2 if re.search(r"_q\b|quantized", op) else 0
        values = ", ".join([*(names[type] for type in ins), *["%zero_point"] * points])
        operands = f"ins({values} : {', '.join([*ins, *['i32'] * points])})"
        lines.append(f"%{position} = {op} {operands} outs({names[out]} : {out}) -> {out}")
    return function(types, [out for *_, out in calls], "\n".join(lines))


def window_call(op):
    """Sizes are distinct, and the image is larger than the windows need."""
    sizes = {"n": 2, "c": 3, "f": 4, "g": 2, "m": 2}
    layouts = re.findall(r"_([ncdhwfgm]{2,})(?=_|$)", op)
    rank = int(re.search(r"(\d)d", op)[1]) if "conv" in op else len(layouts[0]) - 2
    spatial = "dhw"[-rank:]
    image, window = [*layouts, spatial, spatial][:2]
    output = image.replace("c", "f" if "f" in window else "cm" if "m" in window else "c")
    extents = [{"d": 6, "h": 8, "w": 12}, {"d": 1, "h": 2, "w": 3}, {"d": 2, "h": 3, "w": 2}]
    narrow, wide = ("i8", "i32") if op.endswith(("_q", "unsigned")) else ("f32", "f32")
    x, w, y = (
        tensor([(sizes | extent)[letter] for letter in layout], element)
        for layout, extent, element in zip(
            (image, window, output), extents, (narrow, narrow, wide), strict=True
        )
    )
    steps = f"dense<{[1, 2, 3][-rank:]}> : tensor<{rank}xi64>"
    attributes = f"{{strides = {steps}, dilations = dense<2> : tensor<{rank}xi64>}}"
    return f"{op} {attributes if layouts else ''}", [x, w], y


WINDOWED = [name for name in LOWERINGS if re.search("conv_|pooling_", name)]


@pytest.mark.parametrize("first", range(0, len(WINDOWED), 6))
def test_convolutions_and_pools(first):
    names = WINDOWED[first : first + 6]
    text = applying([window_call(name) for name in names])
    others = respelled(text)
    plain = sum("conv" in name and not name.endswith("_q") for name in names)
    assert [op_names(read_text(x)).count("conv") for x in [text, *others]] == [plain] * 3
    check(text, respellings=others)


def test_products():
    shapes = {
        "dot": ([4], [4], []),
        "matvec": ([3, 4], [4], [3]),
        "vecmat": ([4], [4, 3], [3]),
        "batch_matvec": ([2, 3, 4], [2, 4], [2, 3]),
        "batch_vecmat": ([2, 4], [2, 4, 3], [2, 3]),
        "batch_matmul": ([2, 3, 4], [2, 4, 3], [2, 3, 3]),
        "batch_reduce_matmul": ([2, 3, 4], [2, 4, 3], [3, 3]),
        "quantized_matmul": ([3, 4], [4, 3], [3, 3]),
        "quantized_batch_matmul": ([2, 3, 4], [2, 4, 3], [2, 3, 3]),
        "mmt4d": ([2, 3, 4, 5], [6, 3, 7, 5], [2, 6, 4, 7]),
        "batch_mmt4d": ([2, 2, 3, 4, 5], [2, 6, 3, 7, 5], [2, 2, 6, 4, 7]),
    }
    text = applying(
        [
            (f"linalg.{name}", [tensor(a, "i8"), tensor(b, "i8")], tensor(c, "i32"))
            for name, (a, b, c) in shapes.items()
        ]
    )
    check(text, respellings=respelled(text))


def test_named_elementwise_ops():
    f, i = tensor([9]), tensor([9], "i8")
    unary = "abs ceil erf exp floor log negf reciprocal round rsqrt sqrt square tanh"
    calls = [(f"linalg.{name}", [f], f) for name in unary.split()]
    calls += [
        ("linalg.copy", [i], f),
        ("linalg.copy {cast = #linalg.type_fn<cast_unsigned>}", [i], f),
    ]
    binary = ("add", "sub", "mul", "div", "max", "min")
    calls += [(f"linalg.{name}", [type] * 2, type) for name in binary for type in (f, i)]
    calls += [("linalg.select", [tensor([9], "i1"), f, f], f), ("linalg.powf", [f, f], f)]
    check(applying(calls))


def pairs(values, dtype):
    return [x.ravel().astype(dtype) for x in np.meshgrid(values, values)]


def check_each(expressions, inputs, result):
    types = [tensor(x.shape, {"f": "f32", "i": "i8", "b": "i1"}[x.dtype.kind]) for x in inputs]
    lines = [f"%{i} = {text} : {types[0]}" for i, text in enumerate(expressions)]
    results = [tensor(inputs[0].shape, result(text)) for text in expressions]
    check(function(types, results, "\n".join(lines)), inputs=named_inputs(inputs))


def calls_of(names):
    operands = ["%a", "%b", "%a"]
    return [f"{name} {', '.join(operands[: scalars.SCALAR_OPS[name].arity])}" for name in names]


def test_float_arithmetic_with_special_values():
    values = [0.0, -0.0, 0.5, -0.5, 2.5, -1.5, 0.49999997, 3, np.inf, -np.inf, np.nan]
    names = [name for name, op in scalars.SCALAR_OPS.items() if op.domain == FLOATS]
    names = [name for name in names if not re.search(r"maxf|minf|clampf|\.is", name)]
    compared = [f"arith.cmpf {name}, %a, %b" for name in scalars.PREDICATES["arith.cmpf"]]
    check_each(
        calls_of(names) + compared,
        pairs(values, np.float32),
        lambda text: "i1" if "cmpf" in text else "f32",
    )


@pytest.mark.parametrize(
    ("pattern", "values", "element"),
    [
        ("add|sub|mul|div|rem|max|min|and|or|abs", [1, -1, 2, -3, 7, 100, -127], "i8"),
        ("sh", [0, 1, 7], "i8"),
        ("add|sub|mul|max|min|and|or", [False, True], "i1"),
    ],
)
def test_integer_arithmetic(pattern, values, element):
    names = [name for name, op in scalars.SCALAR_OPS.items() if op.domain == scalars.BITS]
    a, b = pairs(values, np.int8 if element == "i8" else bool)
    compared = [f"arith.cmpi {name}, %a, %b" for name in scalars.PREDICATES["arith.cmpi"]]
    check_each(
        calls_of(name for name in names if re.search(pattern, name)) + compared,
        [a * -99 if pattern == "sh" else a, b],
        lambda text: "i1" if "cmpi" in text else element,
    )


def test_casts():
    casts = [
        *(("extsi", "i1", "i32"), ("extui", "i1", "i32"), ("extsi", "i8", "i64")),
        *(("extui", "i8", "i16"), ("trunci", "i8", "i1"), ("sitofp", "i1", "f32")),
        *(("uitofp", "i1", "f32"), ("sitofp", "i8", "f64"), ("uitofp", "i8", "f32")),
        *(("fptosi", "f32", "i8"), ("truncf", "f32", "f16"), ("bitcast", "f32", "i32")),
    ]
    names = {"i1": "%a", "i8": "%b", "f32": "%c"}
    lines = [
        f"%{i} = arith.{op} {names[old]} : {tensor([20], old)} to {tensor([20], new)}"
        for i, (op, old, new) in enumerate(casts)
    ]
    results = [tensor([20], new) for *_, new in casts]
    check(function([tensor([20], old) for old in names], results, "\n".join(lines)))
