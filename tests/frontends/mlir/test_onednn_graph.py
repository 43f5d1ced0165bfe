"""The `onednn_graph` dialect against NumPy."""

import itertools

import numpy as np
import pytest

from tests.frontends.mlir.support import (
    compiled,
    function,
    inputs_for,
    interpreted,
    read_text,
    tensor,
)
from tests.support import assert_close
from tilewright import Error

pytestmark = pytest.mark.parametrize(
    "run", [interpreted, pytest.param(compiled, marks=pytest.mark.slow)]
)


def spelled(op, attributes, shapes, result):
    types, operands = [tensor(shape) for shape in shapes], ["%a", "%b", "%c"][: len(shapes)]
    line = f"%0 = onednn_graph.{op} {', '.join(operands)} {{{attributes}}}"
    line += f" : ({', '.join(types)}) -> {result}"
    return function(types, [result], line)


def check(run, op, attributes, shapes, reference):
    like = reference(*(np.ones(shape, np.float32) for shape in shapes))
    program = read_text(
        spelled(op, attributes, shapes, tensor(like.shape, f"f{8 * like.itemsize}"))
    )
    inputs = inputs_for(program)
    (actual,) = run(program, inputs)
    assert actual.dtype == like.dtype
    assert_close(actual, reference(*inputs.values()))


@pytest.mark.parametrize(("flip_a", "flip_b"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize(
    "shapes", [[(3, 3), (3, 3), (3,)], [(2, 1, 3, 3), (4, 3, 3), (2, 1, 3, 1)]]
)
def test_matmul(run, shapes, flip_a, flip_b):
    flags = f"transpose_a = {flip_a}, transpose_b = {flip_b}".lower()
    check(
        run,
        "matmul",
        flags,
        shapes,
        lambda a, b, c: (a.mT if flip_a else a) @ (b.mT if flip_b else b) + c,
    )


@pytest.mark.parametrize(
    ("op", "attributes", "shapes", "reference"),
    [
        ("matmul", "", [(4,), (4,)], lambda a, b: (a @ b)[None]),
        ("matmul", "transpose_a = true", [(4,), (2, 4, 3)], np.matmul),
        ("matmul", "transpose_b = true", [(2, 3, 4), (4,)], np.matmul),
        ("add", "", [(4, 1), (2, 4, 3)], np.add),
        ("sub", "", [(2, 1), (3,)], np.subtract),
        ("mul", "auto_broadcast = false", [(2, 3), (2, 3)], np.multiply),
        ("div", "", [(2, 3), ()], np.divide),
        ("relu", "", [(9,)], lambda x: np.maximum(x, 0)),
        ("sigmoid", "", [(9,)], lambda x: 1 / (1 + np.exp(-x))),
        ("pow", "beta = 3.0 : f32", [(9,)], lambda x: x**3),
        ("type_cast", "", [(9,)], lambda x: x.astype(np.float16)),
        ("reduce_sum", "axes = array<i64: -1, 0, 2>", [(2, 3, 4)], lambda x: x.sum((0, 2))),
        ("reduce_sum", "axes = array<i64>", [(2, 3)], lambda x: x),
        ("reduce_mean", "", [(2, 3)], lambda x: x),
        (
            "reduce_mean",
            "axes = array<i64: 1>, keep_dims = true",
            [(2, 3)],
            lambda x: x.mean(1)[:, None],
        ),
    ],
)
def test_op(run, op, attributes, shapes, reference):
    check(run, op, attributes, shapes, reference)


@pytest.mark.parametrize(
    ("op", "attributes", "shapes", "problem"),
    [
        ("add", "auto_broadcast = false", [(2, 3), (1, 3)], "a size is 1, where 2"),
        ("matmul", "", [(2, 4), (5, 3)], "inner sizes 4 and 5 differ"),
        ("matmul", "", [(2, 4), (4, 3), (1, 1, 3)], "the bias"),
        ("reduce_sum", "axes = array<i64: 2>", [(2, 3)], "axis 2 is out of range"),
        ("pow", "", [(2, 3)], "'beta' is missing"),
    ],
)
def test_misuse_names_the_op(run, op, attributes, shapes, problem):
    with pytest.raises(Error, match=f"%0 = onednn_graph.{op}: .*{problem}"):
        run(read_text(spelled(op, attributes, shapes, tensor((2, 3)))), {})
