"""Every scalar function and every cast, on awkward values."""

import math
from decimal import Decimal, localcontext

import numpy as np
import pytest

from tests.native import RUNNABLE, lowered
from tests.support import program_of
from tilewright.ir import dtypes, ops
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Gelu
from tilewright.ir.dtypes import BOOL, F16, F32, F64, FLOATS, extremes
from tilewright.ir.interpreter import interpret
from tilewright.ir.sizes import Symbol
from tilewright.runtime.model import Model

FUNCTIONS = [value for value in vars(fn).values() if isinstance(value, fn.Function)]
DTYPES = sorted(dtypes.ALL, key=str)
COMPUTED = [
    dtypes.BOOL,
    dtypes.I8,
    dtypes.U16,
    dtypes.I32,
    dtypes.I64,
    dtypes.U64,
    F16,
    dtypes.BF16,
    F32,
    F64,
]


def awkward(dtype):
    if dtype.itemsize == 1 and dtype in FLOATS:
        return np.arange(16 if "float4" in dtype.name else 256, dtype=np.uint8).view(dtype)
    if dtype in FLOATS:
        sizes = [
            0,
            1e-40,
            1e-7,
            0.1,
            0.5,
            1,
            1.5,
            2.5,
            3,
            17,
            88.5,
            127.9,
            300,
            464,
            65519,
            3e9,
            1e19,
            math.inf,
        ]
        with np.errstate(over="ignore"):
            return np.array([*sizes, *(-float(size) for size in sizes), math.nan]).astype(dtype)
    low, high = (0, 1) if dtype == BOOL else extremes(dtype)
    values = {low, high, *(n for n in (-70, -8, -3, -1, 0, 1, 2, 3, 7, 13, 64) if low <= n <= high)}
    return np.array(sorted(values), dtypes.working_type(dtype)).astype(dtype)


def run(program, target, *arrays):
    feed = dict(zip(program.inputs, arrays, strict=True))
    return Model(lowered(program, target).executable).run(feed), interpret(program, feed)


def assert_same(actual, expected, ulps, label):
    assert actual.dtype == expected.dtype
    if expected.dtype not in FLOATS:
        np.testing.assert_array_equal(actual, expected, label)
        return
    info = np.finfo(expected.dtype) if expected.dtype in (F16, F32, F64) else np.finfo(F32)
    epsilon = 2.0**-7 if expected.dtype == dtypes.BF16 else float(info.eps)
    actual, expected = actual.astype(F64), expected.astype(F64)
    np.testing.assert_allclose(
        actual, expected, ulps * epsilon, ulps * float(info.tiny), err_msg=label
    )


@pytest.mark.parametrize("dtype", COMPUTED, ids=str)
def test_every_function(dtype):
    b = Builder()
    x, y = (b.input(dtype, [Symbol("n")]) for _ in range(2))
    functions = [f for f in FUNCTIONS if dtype in f.domain and f is not fn.SELECT]
    program = program_of(b, *(b.apply(f, *[x, y][: f.arity]) for f in functions))
    pairs = [np.ravel(side) for side in np.meshgrid(awkward(dtype), awkward(dtype))]
    actual, expected = run(program, RUNNABLE[COMPUTED.index(dtype) % len(RUNNABLE)], *pairs)
    for function, name in zip(functions, expected, strict=True):
        assert_same(actual[name], expected[name], 4 * function.costly, function.name)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_every_cast(source):
    b = Builder()
    x = b.input(source, awkward(source).shape)
    targets = [dtype for dtype in DTYPES if dtype != source]
    program = program_of(b, *(b.cast(x, dtype) for dtype in targets))
    actual, expected = run(program, RUNNABLE[DTYPES.index(source) % len(RUNNABLE)], awkward(source))
    for dtype, name in zip(targets, expected, strict=True):
        assert_same(actual[name], expected[name], 0, f"to {dtype}")


def test_an_explicit_cast_rounds_within_a_kernel():
    b = Builder()
    x = b.input(F32, [1])
    program = program_of(b, b.sub(b.cast(b.cast(x, F16), F32), x))
    assert run(program, "host", np.float32([2049]))[0]["y0"] == -1


def test_f64_rounds_to_f16_once():
    b = Builder()
    program = program_of(b, b.cast(b.input(F64, [1]), F16))
    assert run(program, "host", np.float64([2049 + 1e-9]))[0]["y0"] == 2050


def test_bitcast():
    b = Builder()
    program = program_of(b, b.emit(ops.Bitcast(dtypes.U16), b.input(dtypes.BF16, [2])))
    assert run(program, "host", np.array([1, -2], dtypes.BF16))[0]["y0"].tolist() == [
        0x3F80,
        0xC000,
    ]


REFERENCES = {
    fn.EXP: np.exp,
    fn.EXPM1: np.expm1,
    fn.LOG: np.log,
    fn.LOG1P: np.log1p,
    fn.TANH: np.tanh,
    fn.ERF: np.vectorize(math.erf),
    fn.SIGMOID: lambda x: 1 / (1 + np.exp(-x)),
    fn.SIN: np.sin,
    fn.COS: np.cos,
    fn.ASIN: np.arcsin,
    fn.ACOS: np.arccos,
    fn.ATAN: np.arctan,
}


def sweep(stride):
    """Every `stride`th finite float."""
    x = np.arange(0, 1 << 32, stride, np.uint64).astype(np.uint32).view(F32)
    return x[np.isfinite(x)]


@pytest.mark.parametrize("stride", [20011, pytest.param(401, marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", REFERENCES, ids=str)
def test_within_four_ulp(function, stride):
    b = Builder()
    model = Model(lowered(program_of(b, b.apply(function, b.input(F32, [Symbol("n")])))).executable)
    x = sweep(stride)
    with np.errstate(all="ignore"):
        exact = REFERENCES[function](x.astype(F64))
        rounded, actual = exact.astype(F32), model(x)
        normal = np.isfinite(rounded) & (abs(rounded) >= np.finfo(F32).tiny)
        assert (abs(actual - exact) / np.spacing(abs(rounded)))[normal].max() <= 4
    np.testing.assert_allclose(actual[~normal], rounded[~normal], 0, 2 * np.finfo(F32).tiny)


@pytest.mark.parametrize(
    ("function", "formula"),
    [
        (fn.EXP, Decimal.exp),
        (fn.TANH, lambda x: 1 - 2 / ((2 * x).exp() + 1)),
        (fn.SIGMOID, lambda x: 1 / (1 + (-x).exp())),
    ],
    ids=["exp", "tanh", "sigmoid"],
)
def test_within_four_ulp_in_f64(function, formula):
    rng, b = np.random.default_rng(0), Builder()
    model = Model(lowered(program_of(b, b.apply(function, b.input(F64, [Symbol("n")])))).executable)
    x = np.hstack([rng.uniform(-1, 1, 400) * size for size in (1e-12, 0.5, 3, 22, 708)])
    x = np.append(x, [709.78, -708.39, 19.1, -19.1])
    with localcontext(prec=60):
        exact = np.array([float(formula(Decimal(value))) for value in x])
    assert (abs(model(x) - exact) / np.spacing(abs(exact))).max() <= 4


def test_remainders_are_exact():
    rng, b = np.random.default_rng(0), Builder()
    program = program_of(b, b.apply(fn.REM, *(b.input(F32, [Symbol("n")]) for _ in "xy")))
    y = F32.type(rng.standard_normal(60_000) * 2.0 ** rng.integers(-140, 80, 60_000))
    # In order of the quotient, so that the large ones send only their own vectors to the library.
    multiples = y * F32.type(np.round(2.0 ** np.linspace(-2, 32, y.size)))
    model = Model(lowered(program).executable)
    for x in (multiples, np.nextafter(multiples, 0), -1.37 * multiples):
        np.testing.assert_array_equal(model(x, y).view(np.int32), np.fmod(x, y).view(np.int32))


def test_tanh_never_exceeds_one():
    b = Builder()
    program = program_of(b, b.apply(fn.TANH, b.input(F32, [Symbol("n")])))
    result = run(program, "host", np.float32([*np.linspace(8.8, 8.99, 999), 100]))[0]["y0"]
    assert result.max() == result[-1] == 1


@pytest.mark.parametrize(("approximate", "value"), [(False, -0.0093608), (True, -0.0088876)])
def test_gelu(approximate, value):
    b = Builder()
    program = program_of(b, b.emit(Gelu(approximate), b.input(F32, [Symbol("n")])))
    x = np.float32([-2.7, math.inf, math.nan, 1e30, -1e30, *np.linspace(-9, 9, 20001)])
    actual = run(program, "host", x)[0]["y0"]
    exact = interpret(program, {"x0": x}, wide=True)["y0"]
    assert actual[0] == pytest.approx(value, abs=2e-7)
    np.testing.assert_allclose(actual, exact, 4e-7, 2e-7)
