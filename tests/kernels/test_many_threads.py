"""Kernels split their work by the number of threads, and each thread has its own scratch memory."""

import numpy as np
import pytest

import tilewright
from tests.decoders import STATE, decoder
from tests.frontends.onnx.support import data, single
from tests.kernels.test_attention import attend
from tests.kernels.test_convolution import Case
from tests.native import lowered
from tests.support import assert_close, program_of, random_array, random_inputs
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Softmax
from tilewright.ir.dtypes import F32, I64
from tilewright.ir.functions import Combiner
from tilewright.ir.interpreter import interpret
from tilewright.ir.sizes import Symbol
from tilewright.runtime.model import Model

N = Symbol("n")
THREADS = (1, 2, 3, 7, 64)


def agreed_result(models, inputs):
    (first,), *others = (model.run(inputs).values() for model in models)
    for (result,) in others:
        np.testing.assert_array_equal(result, first)
    return first


def weights(b, *shape):
    return b.constant(random_array(np.random.default_rng(0), F32, shape))


def convolve(b, channels, filters):
    case = Case((1, 1, 21, channels), filters, (1, 1))
    return b.emit(case.op(), b.input(F32, [1, N, 21, channels]), weights(b, *filters))


def scatter(b, rows, columns):
    """Many updates land on one element, where the order of their sum shows."""
    data, updates = b.input(F32, [700, 150]), b.input(F32, [N, 150])
    indices = (
        b.iota(updates.shape, axis) if shape is None else b.input(I64, shape)
        for axis, shape in enumerate((rows, columns))
    )
    return b.scatter(data, list(indices), updates, Combiner.SUM)


KERNELS = {
    "scatter of rows": lambda b: scatter(b, [N, 1], None),
    "scatter within rows": lambda b: scatter(b, None, [N, 150]),
    "scatter of elements": lambda b: scatter(b, [N, 150], [N, 150]),
    "concat": lambda b: b.concat([b.input(F32, [N, 3001]), b.input(F32, [N, 77])], 1),
    "concat of rows": lambda b: b.concat([b.input(F32, [N, 3001]) for _ in range(2)], 0),
    "matmul": lambda b: b.matmul(b.input(F32, [N, 300]), weights(b, 300, 1100)),
    "matmul of inputs": lambda b: b.matmul(b.input(F32, [5, N, 90]), b.input(F32, [5, 90, 210])),
    "attention": lambda b: attend(b, *(b.input(F32, [9, N, 32]) for _ in "qkv")),
    "convolution": lambda b: convolve(b, 5, (3, 3, 5, 70)),
    "depthwise": lambda b: convolve(b, 550, (3, 3, 1, 550)),
    "winograd": lambda b: convolve(b, 64, (3, 3, 64, 130)),
    "softmax": lambda b: b.emit(Softmax((1,)), b.input(F32, [N, 3001])),
    "transpose": lambda b: b.transpose(b.input(F32, [N, 3001]), [1, 0]),
    "scan": lambda b: b.emit(ops.Scan(Combiner.MAXIMUM, 1), b.input(F32, [N, 1001])),
    "sort": lambda b: b.emit(ops.ArgSort(1, False, 500), b.input(F32, [N, 500])),
}


@pytest.mark.parametrize("name", KERNELS)
def test_any_number_of_threads_gives_the_right_answer_and_the_bits_of_one(name):
    b = Builder()
    program = program_of(b, KERNELS[name](b))
    executable = lowered(program).executable
    models = [Model(executable, threads) for threads in THREADS]
    for n in (1, 3, 17, 149):
        inputs = random_inputs(program, n=n)
        assert_close(agreed_result(models, inputs), interpret(program, inputs)["y0"], 1e-4)


def test_a_thread_may_take_rows_of_two_blocks():
    """There are three blocks, which do not divide among most numbers of threads."""
    b = Builder()
    program = program_of(b, b.matmul(b.input(F32, [400, 300]), weights(b, 300, 16)))
    executable, inputs = lowered(program).executable, random_inputs(program)
    result = agreed_result([Model(executable, threads) for threads in range(1, 12)], inputs)
    assert_close(result, interpret(program, inputs)["y0"], 1e-4)


def test_packed_weights_round_alike_however_few_rows_a_thread_gets():
    rng = np.random.default_rng(0)
    packed, scales = rng.integers(0, 256, (96, 8, 16), np.uint8), rng.random((96, 8), np.float32)
    attributes = {"K": 256, "N": 96, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
    source, feed = single("MatMulNBits", data(17, 256), packed, scales, **attributes)
    executable = tilewright.compile(source, threads=1, cache=False)._executable
    agreed_result([Model(executable, threads) for threads in THREADS], feed)


def test_threads_share_a_long_append():
    executable = tilewright.compile(decoder("grouped"), state=STATE, cache=False)._executable
    streams = [Model(executable, threads).stream() for threads in (1, 3, 64)]
    for length in (90, 70, 1):
        agreed_result(streams, {"x": random_array(np.random.default_rng(0), F32, (47, length, 32))})


@pytest.mark.parametrize("queries", [N, 197])
def test_a_part_of_a_panel_of_queries_skips_the_keys_that_the_whole_would(queries):
    """A masked key's NaN shows only where it is not skipped."""
    b = Builder()
    causal = b.apply(fn.LE, *(b.iota([queries, queries], axis) for axis in (1, 0)))
    program = program_of(b, attend(b, *(b.input(F32, [3, queries, 8]) for _ in "qkv"), causal))
    executable, inputs = lowered(program).executable, random_inputs(program, n=197)
    models = [Model(executable, threads) for threads in (1, 5, 13, 64)]
    assert_close(agreed_result(models, inputs), interpret(program, inputs)["y0"], 1e-4)
    inputs["x2"][:, 120] = np.nan
    assert np.isnan(agreed_result(models, inputs)[:, 120:]).all()
