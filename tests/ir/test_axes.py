"""What each op says that it does to axes is what the interpreter sees it do."""

from itertools import permutations

import numpy as np
import pytest

from tests.support import program_of
from tilewright.ir import composites, ops
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import BOOL, F32, I8, I64, U8
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import TensorType
from tilewright.ir.interpreter import interpret
from tilewright.ir.quantization import Dequantize, Quantize
from tilewright.ir.scaled import BlockMatMul
from tilewright.passes.transposes.carry import RESULT, carry


def masked_scores():
    b = Builder()
    score, mask = b.input(F32, ()), b.input(BOOL, ())
    return b.finish(b.select(mask, score, -9.0))


def convolution(groups):
    return composites.Conv((1,), (1,), (1,), (1,), groups, F32)


X = (2, 3, 4)
CASES = {  # The op, its operands, and the axes of the result whose positions are apart.
    "add": (ops.Elementwise(fn.ADD), [X, X], [0, 1, 2]),
    "reduce": (ops.Reduce(Combiner.SUM, (1,)), [X], [0, 1]),
    "softmax": (composites.Softmax((1,)), [X], [0, 2]),
    "norm": (composites.RmsNorm((0, 2), 0.5), [X], [1]),
    "scan": (ops.Scan(Combiner.SUM, 1), [X], [0, 2]),
    "sort": (ops.ArgSort(2, False, 2), [X], [0, 1]),
    "concat": (ops.Concat(1), [X, (2, 5, 4)], [0, 2]),
    "rotary": (composites.Rotary(2), [X, X, X], [0, 1]),
    "pad": (ops.Pad((0, 1, 0), (0, 0, 2)), [X, ()], [0]),
    "slice": (ops.Slice((0, 1, 0), (1, 1, 1), (2, 2, 4)), [X], [0, 2]),
    "transpose": (ops.Transpose((1, 2, 0)), [X], [0, 1, 2]),
    "broadcast": (ops.Broadcast((2, 5, 3, 4), (0, 2, 3)), [(2, 1, 4)], [0, 3]),
    "gather": (ops.Gather(), [(5, 6), (X, I64), (X, I64)], [0, 1, 2]),
    "matmul": (ops.MatMul(F32), [(2, 3, 4, 5), (2, 3, 5, 6)], [0, 1, 2, 3]),
    "attention": (
        composites.Attention(masked_scores(), F32),
        [(2, 3, 4, 5), (2, 3, 6, 5), (2, 3, 6, 7), ((2, 3, 4, 6), BOOL)],
        [0, 1, 2, 3],
    ),
    "blocks": (BlockMatMul(4), [X, ((5, 2, 1), U8), (5, 2), ((5, 2), U8)], [0, 1, 2]),
    "convolution": (convolution(1), [(2, 5, 4), (3, 4, 6)], [0, 2]),
    "grouped convolution": (convolution(2), [(2, 5, 4), (3, 2, 6)], [0]),
    "quantize": (Quantize(), [X, (1, 3, 1), ((1, 1, 1), I8)], [0, 1, 2]),
    "dequantize": (Dequantize(), [(X, I8), (1, 3, 1), ((1, 3, 1), I8)], [0, 1, 2]),
}


def arrays(operands):
    rng = np.random.default_rng(0)
    typed = (x if x and isinstance(x[0], tuple) else (x, F32) for x in operands)
    return [
        np.asarray(rng.uniform(0.5, 4, shape) if dtype != BOOL else rng.random(shape) < 0.5, dtype)
        for shape, dtype in typed
    ]


def applied(op, operands):
    b = Builder()
    node = b.emit(op, *(b.input(x.dtype, x.shape) for x in operands))
    program = program_of(b, node)
    (result,) = interpret(program, dict(zip(program.inputs, operands, strict=True))).values()
    return node, result


@pytest.mark.parametrize("name", CASES)
def test_shuffling_a_parallel_axis_shuffles_the_result(name):
    op, shapes, expected = CASES[name]
    operands = arrays(shapes)
    axes = op.axis_map(*(TensorType(x.dtype, x.shape) for x in operands))
    _, whole = applied(op, operands)
    assert [axis for axis in range(whole.ndim) if axes.parallel(axis)] == expected
    for axis in expected:
        along = axes.parallel(axis)
        rolled = [np.roll(x, 1, along[i]) if i in along else x for i, x in enumerate(operands)]
        np.testing.assert_allclose(applied(op, rolled)[1], np.roll(whole, 1, axis), rtol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_every_order_that_an_op_carries_gives_the_same_result(name):
    op, shapes, _ = CASES[name]
    operands = arrays(shapes)
    node, whole = applied(op, operands)
    ranks = {RESULT: whole.ndim} | {i: x.ndim for i, x in enumerate(operands) if x.ndim}
    forms = {carry(node, i, x) for i, rank in ranks.items() for x in permutations(range(rank))}
    is_fixed = name.endswith(("convolution", "quantize", "transpose", "broadcast", "blocks"))
    assert (len(forms - {None}) <= 1) == is_fixed
    for form in forms - {None}:
        _, result = applied(form.op, [operands[i].transpose(x) for i, x in form.operands])
        np.testing.assert_allclose(result, whole.transpose(form.result), rtol=1e-5)
