"""What we print: its form, that it reads back the same, and that MLIR agrees with it."""

import re

import ml_dtypes
import numpy as np
import pytest

from tests.frontends.mlir.support import (
    CASES,
    assert_all_close,
    inputs_for,
    interpreted,
    mlir_opt,
    named_inputs,
    needs_mlir,
    read_text,
    run_with_mlir,
)
from tests.native import lowered
from tests.support import program_of, random_array
from tilewright import InputError, UnsupportedError
from tilewright.frontends.mlir.writer import format_mlir
from tilewright.ir import composites, dtypes, ops
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import BF16, BOOL, F16, F32, F64, I8, I32, I64, U8
from tilewright.ir.functions import Combiner
from tilewright.ir.printer import format_graph
from tilewright.ir.sizes import Symbol, minimum
from tilewright.plans.kernels import LoopKernel
from tilewright.records import record

N, M = Symbol("n"), Symbol("m")
FUNCTIONS = [x for x in vars(fn).values() if isinstance(x, fn.Function)]


def functions_of(dtype):
    def build(b):
        x, y, condition = b.input(dtype, [N, 40]), b.input(dtype, [N, 40]), b.input(BOOL, [N, 40])
        if dtype in dtypes.INTEGERS:  # Zeros, -1 and short shifts are what the guards are for.
            y = b.select(condition, b.apply(fn.REM, y, 10), y)
        operands = {1: [x], 2: [x, y], 3: [condition, x, y]}
        return [b.apply(f, *operands[f.arity]) for f in FUNCTIONS if dtype in f.domain]

    return build


def casts(b):
    types = [BOOL, I8, U8, I64, F16, F32, F64]
    sources = [b.input(dtype, [9]) for dtype in types]
    sources += [b.apply(fn.SQRT, sources[-2]), b.mul(sources[-2], 300)]
    return [b.cast(x, dtype) for x in sources for dtype in types] + [
        b.emit(ops.Bitcast(I32), sources[5])
    ]


def views(b):
    x, y = b.input(F32, [N, 1, 6]), b.input(F32, [M])
    return [
        b.transpose(x, [2, 0, 1]),
        b.reshape(x, [3, 2 * N]),
        b.reshape(x, [N, 2, 3]),
        b.reshape(b.slice(y, 0, 1, 1), []),
        b.reshape(y, [5]),
        b.broadcast(x, [2, N, 3, 6]),
        b.add(b.index(x, 2, 0), b.unsqueeze(y, [1])),
        b.slice(x, 0, 1, N // 2, 2),
        b.flip(x, 0),
        b.emit(ops.Windows(0, (N - 2,), (2,), (1,), (2,)), x),
        b.concat([x, b.full([2, 1, 6], 1.5, F32), x], 0),
        b.pad(x, [M, 0, 1], [0, 2, 0], -np.inf),
        b.slice(y, 0, 0, 0),
        b.iota([minimum(N, 3), M % 3], 0),
        b.sizes([N * M - 1, (N - 7) // M]),
    ]


def reductions(b):
    x, mask, small = b.input(F32, [N, 3, 4]), b.input(BOOL, [N, 2]), b.input(U8, [N, 3])
    return [
        *(b.reduce(combiner, y, [0]) for combiner in Combiner for y in (x, small)),
        b.reduce(Combiner.MINIMUM, mask, [1]),
        b.sum(x, [0, 1, 2]),
        *(b.emit(ops.Scan(combiner, 0), x) for combiner in Combiner),
        *(
            b.emit(ops.ArgSort(0, descending), y)
            for descending in (False, True)
            for y in (b.apply(fn.FLOOR, b.apply(fn.SQRT, x)), mask, small)
        ),
    ]


def products(b):
    x, w = b.input(F32, [2, N, 3, 4]), b.input(F32, [4, M])
    q, r = b.input(U8, [3, 40]), b.input(I8, [40, 2])
    image, kernel = b.input(F32, [2, N, 7, 4]), b.input(F32, [2, 3, 4, 6])
    return [
        b.matmul(x, w),
        b.matmul(b.add(q, 128), r, I32),
        b.emit(composites.Conv((2, 1), (1, 2), (1, 0), (0, 2), 1, F32), image, kernel),
        b.emit(
            composites.Conv((1, 1), (1, 1), (0, 0), (0, 0), 2, F32), image, b.slice(kernel, 2, 0, 2)
        ),
    ]


def indexing(b):
    x, updates = b.input(F32, [N, 3]), b.input(F32, [9, 3])
    rows = b.apply(fn.REM, b.input(I64, [9]), 5)
    indices = [b.unsqueeze(rows, [1]), b.iota([9, 3], 1)]
    (count,) = b.read_sizes(b.apply(fn.ABS, b.index(rows, 0, 0)), signed=False)
    return [
        b.take(x, rows, 0),
        *(b.scatter(x, indices, updates, combiner) for combiner in (None, *Combiner)),
        b.slice(updates, 0, 1, count + 1),
    ]


def raised(b):
    x, mask = b.input(F32, [2, N, 4]), b.input(F32, [2, N, N])
    score = Builder()
    score = score.finish(score.add(score.mul(score.input(F32, []), 0.5), score.input(F32, [])))
    unary = [
        *(composites.Gelu(), composites.Gelu(True), composites.Silu(), composites.Softmax((1,))),
        *(composites.Softmax((0, 2)), composites.LogSoftmax((2,))),
        *(composites.LayerNorm((2,), 1e-5), composites.RmsNorm((1, 2), 1e-5)),
    ]
    return [
        *(b.emit(op, x) for op in unary),
        b.emit(composites.Rotary(2, True), x, b.apply(fn.COS, x), b.apply(fn.SIN, x)),
        b.emit(composites.Attention(score, F32, True), x, x, x, mask),
    ]


def kernel(b):
    inner = Builder()
    x = inner.input(F32, [N])
    body = inner.finish(inner.mul(x, x), inner.sum(x, [0]))
    return b.results(ops.Kernel(LoopKernel(), "other", body), b.input(F32, [N]))


def constants(b):
    rng = np.random.default_rng(0)
    special = [0.1, -0.0, 1e-45, 1e20, np.inf, -np.inf, np.nan]
    arrays = [
        random_array(rng, dtype, [size])
        for dtype in sorted(dtypes.ALL, key=str)
        for size in (3, 70)
    ]
    arrays += [np.array(special, dtype) for dtype in (F32, F64, BF16)]
    return [b.constant(x) for x in [*arrays, np.uint64([2**64 - 1, 1]), np.int64(-(2**63))]]


def narrow_types(b):
    types = [F16, BF16, np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.uint4)]
    inputs = [b.input(dtype, [3, 3]) for dtype in types]
    return [
        y for x in inputs for y in (b.sum(x, [0]), b.matmul(x, x), *(b.cast(x, t) for t in types))
    ]


RUNNABLE = {
    **{dtype.name: functions_of(dtype) for dtype in (F32, I8, U8, BOOL)},
    **{f.__name__: f for f in (casts, views, reductions, products, indexing, raised, kernel)},
}
GRAPHS = RUNNABLE | {"constants": constants, "narrow_types": narrow_types}


def built(build):
    b = Builder()
    return program_of(b, *build(b))


def assert_reads_back(program, text):
    inputs = inputs_for(program)
    actual = interpreted(read_text(text), named_inputs(inputs.values()))
    assert_all_close(actual, interpreted(program, inputs))


@pytest.mark.parametrize("name", GRAPHS)
def test_reads_back_the_same(name):
    program = built(GRAPHS[name])
    before = format_graph(program.graph)
    assert_reads_back(program, format_mlir(program))
    assert format_graph(program.graph) == before


@pytest.mark.slow
@needs_mlir
@pytest.mark.parametrize("name", [*GRAPHS, *CASES])
def test_mlir_verifies_it(name):
    program = built(GRAPHS[name]) if name in GRAPHS else read_text(CASES[name])
    assert_reads_back(program, mlir_opt(format_mlir(program)))


@pytest.mark.slow
@needs_mlir
@pytest.mark.parametrize("name", RUNNABLE)
def test_mlir_computes_the_same(name):
    program = built(RUNNABLE[name])
    inputs = inputs_for(program)
    expected = interpreted(program, inputs)
    # MLIR cannot compile the casts at the interface, so it is given signless tensors.
    text = re.sub(r"ui(?=\d+>)", "i", format_mlir(program)).replace("tensor.bitcast", "tensor.cast")
    assert_all_close(run_with_mlir(text, "main", inputs, expected), expected)


def test_a_layer_is_printed_with_named_ops():
    b = Builder()
    x, w, bias = b.input(F32, [2, 3]), b.input(F32, [3, 4]), b.input(F32, [4])
    text = format_mlir(program_of(b, b.maximum(b.add(b.matmul(x, w), bias), 0)))
    assert [line.split()[2] for line in text.splitlines() if "linalg." in line] == [
        f"linalg.{name}" for name in ("fill", "matmul", "broadcast", "add", "max")
    ]
    assert "arith.constant dense<0.0> : tensor<2x4xf32>" in text


def test_checks_and_shared_sizes_are_asserted():
    b = Builder(sources=('say "é"',))
    x, y = b.input(F32, [N]), b.input(F32, [N])
    b.require_at_most(N, 4, "too long")
    program = read_text(format_mlir(program_of(b, x, y)))
    for sizes, problem in [((2, 3), "axis 0 of input 'x1' must be n"), ((5, 5), '"é".*too long')]:
        with pytest.raises(InputError, match=problem):
            interpreted(program, named_inputs(np.zeros(size, F32) for size in sizes))


def test_a_narrow_product_is_refused_by_name():
    b = Builder(sources=("dense",))
    y = b.matmul(b.input(F32, [9, 64]), b.constant(np.eye(64), F32))
    with pytest.raises(UnsupportedError, match=r"cannot express .*narrow \(node 'dense'\)"):
        format_mlir(lowered(program_of(b, y), precision=8).program)


def test_control_flow_is_refused_by_name():
    @record
    class Forever(ops.MultiResult):
        results = (ops.structure.NOTHING,)

        def infer(self, *operands):
            return ops.structure.NOTHING

    b = Builder(sources=("spin",))
    with pytest.raises(UnsupportedError, match=r"cannot express forever \(node 'spin'\)$"):
        format_mlir(program_of(b, *b.results(Forever(), b.input(F32, [2]))))
