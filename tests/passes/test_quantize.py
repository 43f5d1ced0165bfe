"""Quantise and dequantise around ops: the form that the pass gives, and its meaning in NumPy."""

from itertools import product

import numpy as np
import pytest

from tests.frontends.onnx.compiled import assert_same_but_for_ties, integers
from tests.support import assert_close, program_of
from tilewright.compiler import compile_program
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Conv
from tilewright.ir.dtypes import F32, I8, I16, I32, U8
from tilewright.ir.functions import Combiner
from tilewright.ir.interpreter import interpret
from tilewright.ir.layouts import Pack
from tilewright.ir.quantization import Dequantize, Quantize
from tilewright.ir.quantized_products import MOST_DEPTH
from tilewright.ir.scaled import BlockMatMul
from tilewright.ir.sizes import Symbol
from tilewright.ir.verifier import verify
from tilewright.passes.context import Context
from tilewright.pipeline import run_passes
from tilewright.rewrite.patterns import applies
from tilewright.targets import find_target


def parameter(b, value, dtype, x):
    value = np.asarray(value, dtype)
    return b.constant(value.reshape((1,) * (x.rank - value.ndim) + value.shape))


def real(b, x, scale=0.0213, zero=7):
    return b.emit(Dequantize(), x, parameter(b, scale, F32, x), parameter(b, zero, x.dtype, x))


def stored(b, x, scale=0.731, zero=9, dtype=U8):
    return b.emit(Quantize(), x, parameter(b, scale, F32, x), parameter(b, zero, dtype, x))


def ramp(count):
    return np.linspace(0.003, 0.011, count)


class Lowered:
    """A graph after the pass, with what it gave before. Every named size is 2."""

    def __init__(self, b, y, target="host"):
        self.program = program_of(b, y)
        self.feed = {
            name: integers(x.dtype, *(n if isinstance(n, int) else 2 for n in x.shape))
            for name, x in self.program.inputs.items()
        }
        self.expected = interpret(self.program, self.feed)["y0"]
        context = Context(find_target(target))
        run_passes(self.program, context, ["quantize"])
        verify(self.program.graph, [n for x in self.program.inputs.values() for n in x.shape])
        self.nodes, self.remarks = self.program.graph.nodes(), context.remarks
        self.actual = interpret(self.program, self.feed)["y0"]

    def of(self, kind):
        return [node for node in self.nodes if isinstance(node.op, kind)]

    def compiled(self):
        return compile_program(self.program, threads=2).run(self.feed)["y0"]


@pytest.mark.parametrize("left", [U8, I8])
@pytest.mark.parametrize(("right", "zero"), [(I8, 0), (I8, 5), (U8, 0), (U8, 128)])
def test_a_layer_multiplies_bytes_and_divides_nothing(left, right, zero):
    b = Builder()
    x = real(b, b.input(left, (Symbol("n"), 9, 40)))
    w = real(b, b.constant(integers(right, 11, 40)), ramp(11)[:, None], zero)
    bias = real(b, b.constant(np.arange(11, dtype=I32) * 999), 1e-3, 0)
    y = b.maximum(b.add(b.matmul(x, b.transpose(w, (1, 0))), bias), -20)
    case = Lowered(b, stored(b, y, zero=40))
    assert [node.dtype for node in case.of(ops.MatMul)] == [I32]
    needs_row_sums = zero != (128 if right == U8 else 0)
    assert len(case.of(ops.Reduce)) == needs_row_sums
    assert not any(applies(node, fn.DIV) for node in case.nodes)
    assert_same_but_for_ties(case.actual, case.expected)


@pytest.mark.parametrize(("zero", "weight_zero", "groups"), [(0, 0, 1), (-128, 0, 2), (3, 5, 2)])
def test_a_convolution_is_padded_with_the_zero_point(zero, weight_zero, groups):
    b = Builder()
    x = b.transpose(real(b, b.input(I8, (2, 4, 6, 5)), zero=zero), (0, 2, 3, 1))
    w = b.constant(integers(I8, 3, 2, 4 // groups, 6))
    op = Conv((2, 1), (1, 2), (1, 0), (2, 1), groups, F32)
    case = Lowered(b, b.emit(op, x, real(b, w, ramp(6), np.arange(6) * weight_zero)))
    assert {node.dtype for node in case.of(Conv)} == {I32}
    assert_close(case.actual, case.expected)
    assert_close(case.compiled(), case.expected)


@pytest.mark.parametrize(("left", "right"), list(product([U8, I8], repeat=2)))
@pytest.mark.parametrize(
    ("target", "signs"),
    [("x86-64-avx512+avx512vnni", [U8, I8]), ("aarch64-neon+dotprod", [I8, I8])],
)
def test_bytes_take_the_signs_of_the_dot_product(left, right, target, signs):
    b = Builder()
    x = stored(b, b.cast(b.input(I8, (9, 40)), F32), dtype=left)
    case = Lowered(b, b.matmul(real(b, x), real(b, b.constant(integers(right, 40, 11)))), target)
    (matmul,) = case.of(ops.MatMul)
    assert [operand.dtype for operand in matmul.operands] == signs
    assert_close(case.actual, case.expected)


def test_two_activations_multiply_through_their_views():
    b = Builder()
    q, k = (real(b, b.input(U8, (n, 24)), zero=n) for n in (5, 7))
    q, k = (b.reshape(x, (x.shape[0], 3, 8)) for x in (q, k))
    case = Lowered(b, b.matmul(b.transpose(q, (1, 0, 2)), b.transpose(k, (1, 2, 0))))
    assert [node.dtype for node in case.of(ops.MatMul)] == [I32]
    assert_close(case.compiled(), case.expected)


@pytest.mark.parametrize(
    ("dtype", "depth", "scale", "reason"),
    [
        (U8, 4, ramp(4)[:, None], "varies within a sum"),
        (I16, 4, 0.1, "not bytes"),
        (U8, MOST_DEPTH + 1, 0.1, "overflow"),
    ],
)
def test_a_product_that_must_stay_a_float_says_why(dtype, depth, scale, reason):
    b = Builder()
    w = real(b, b.constant(integers(U8, depth, 4)), scale)
    case = Lowered(b, b.matmul(real(b, b.input(dtype, (4, depth))), w))
    assert [node.dtype for node in case.of(ops.MatMul | BlockMatMul)] == [F32]
    (remark,) = case.remarks
    assert remark.status == "missed"
    assert reason in remark.message
    assert_close(case.actual, case.expected)


@pytest.mark.parametrize("shared", [(), (2,)])
def test_weights_alone_stay_narrow_and_lie_in_panels(shared):
    b = Builder()
    w = real(b, b.constant(integers(I8, 300, 203)), ramp(203), np.arange(203) % 5)
    case = Lowered(b, b.matmul(b.cast(b.input(I8, (*shared, 3, 300)), F32), w))
    assert_close(case.compiled(), case.expected)
    (packed,) = (node for node in case.program.graph.nodes() if isinstance(node.op, Pack))
    assert packed.type.count * packed.dtype.itemsize < 2 * 300 * 203


def test_weights_that_the_graph_quantises_become_constants():
    b = Builder()
    w = stored(b, b.constant(integers(I8, 300, 90) / 9, F32), 0.2, 0, I8)
    case = Lowered(b, b.matmul(real(b, b.input(U8, (3, 300))), real(b, w, 0.2, 0)))
    (matmul,) = case.of(ops.MatMul)
    assert isinstance(matmul.operands[1].op, ops.Constant)
    assert_close(case.actual, case.expected)


@pytest.mark.parametrize(("scale", "zero"), [(0.0213, 7), (0.03, 7), (0.0213, 8)])
def test_pooling_stays_in_bytes_only_if_the_parameters_agree(scale, zero):
    b = Builder()
    padded = b.pad(real(b, b.input(U8, (40, 30))), (1, 0), (1, 0), -np.inf)
    pooled = b.reduce(
        Combiner.MAXIMUM, b.emit(ops.Windows(0, (20,), (3,), (2,), (1,)), padded), [1]
    )
    case = Lowered(b, stored(b, pooled, scale, zero))
    assert any(node.dtype == F32 for node in case.nodes) == ((scale, zero) != (0.0213, 7))
    assert_same_but_for_ties(case.actual, case.expected)


@pytest.mark.parametrize("dtype", [U8, I8], ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_a_costly_function_of_bytes_is_one_table(dtype, gated):
    b = Builder()
    x = real(b, b.input(dtype, (Symbol("n"), 500)), 0.05)
    y = stored(b, b.apply(fn.SIGMOID, x), 1 / 120, 3, dtype)
    if gated:
        y = stored(b, b.mul(x, real(b, y, 1 / 120, 3)), 0.06, 9, dtype)
    case = Lowered(b, y, "x86-64-avx2")
    assert len(case.of(ops.Gather)) == 1
    assert not case.of(ops.Elementwise)
    np.testing.assert_array_equal(case.compiled(), case.expected)


@pytest.mark.parametrize("kind", ["two inputs", "scales by channel", "cheap"])
def test_what_is_no_table(kind):
    b = Builder()
    x = real(b, b.input(U8, (9, 40)), ramp(40) if kind == "scales by channel" else 0.02)
    if kind == "two inputs":
        x = b.sub(x, real(b, b.input(U8, (9, 40))))
    case = Lowered(
        b, stored(b, b.apply(fn.ABS if kind == "cheap" else fn.TANH, x), 0.01), "x86-64-avx2"
    )
    assert not case.of(ops.Gather)
    assert_same_but_for_ties(case.actual, case.expected)
