"""A matrix that both a lookup and a product read is stored once."""

import numpy as np
import pytest
from onnx import numpy_helper

import tilewright as tw
from tests.frontends.onnx.support import parse, weights
from tests.support import assert_close
from tilewright.frontends.onnx import read
from tilewright.ir.interpreter import interpret
from tilewright.passes.context import Context
from tilewright.pipeline import lower
from tilewright.targets import find_target

TABLE = weights(523, 125)
IDS = np.array([[0, 522, 31], [32, -1, 100]])
HEADS = {
    "transposed": "t = Transpose(table)  scores = MatMul(rows, t)",
    "written twice": "scores = MatMul(rows, copy)",
    "flattened": "f = Flatten<axis = 2>(rows)  scores = Gemm<transB = 1>(f, table)",
}
ERRORS = {32: 0, 16: 3e-4, 8: 2e-2, 4: 2e-2}
"""As a share of the weights' L2 norm. A head keeps 8 bits."""


def tied(head="transposed", table=TABLE, copy=None, ids="[batch, length]"):
    kind = "float16" if table.dtype == np.float16 else "float"
    signature = f"(int64{ids} ids) => ({kind}[] rows, scores)"
    source = parse(f"{signature} {{ rows = Gather(table, ids) {HEADS.get(head, head)} }}")
    for name, value in ("table", table), ("copy", table.T if copy is None else copy):
        source.graph.initializer.append(numpy_helper.from_array(value, name))
    return source


def lowered(source, precision=32, target="host"):
    return lower(read(source), Context(find_target(target), precision=precision))


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("head", HEADS)
def test_it_is_stored_once_and_its_rows_are_exact(head, dtype):
    source = tied(head, table := TABLE.astype(dtype))
    assert lowered(source).weights.nbytes <= 1.05 * table.nbytes
    rows, scores = tw.compile(source)(IDS)
    np.testing.assert_array_equal(rows, table[IDS])
    expected = TABLE[IDS] @ TABLE.T
    assert_close(scores.reshape(expected.shape), expected, 1e-5 if dtype == np.float32 else 2e-3)


@pytest.mark.parametrize(("precision", "share"), [(16, 0.56), (8, 0.3), (4, 0.3)])
@pytest.mark.parametrize("target", ["x86-64-avx2", "aarch64-neon+dotprod", "aarch64-sme"])
def test_it_is_narrowed_like_any_weight(target, precision, share):
    compiled = lowered(tied(), precision, target)
    assert compiled.weights.nbytes <= share * TABLE.nbytes
    rows = interpret(compiled.program, {"ids": IDS})["rows"]
    assert 0 < error(rows, TABLE[IDS]) <= ERRORS[precision]


@pytest.mark.parametrize("precision", [16, 8, 4])
def test_generated_code_decodes_as_the_interpreter_does(precision):
    model = tw.compile(tied(), precision=precision)
    expected = interpret(lowered(tied(), precision).program, {"ids": IDS})["rows"]
    np.testing.assert_array_equal(model(IDS)[0], expected)
    assert error(expected, TABLE[IDS]) <= ERRORS[precision]
    with pytest.raises(tw.InputError, match="out of range"):
        model([[len(TABLE)]])  # The last panel has room for it.


@pytest.mark.parametrize("precision", [32, 8])
@pytest.mark.parametrize(("declared", "ids"), [("[1]", [7]), ("[1, 1]", [[522]]), ("[n]", [])])
def test_any_shape_of_indices(declared, ids, precision):
    ids = np.array(ids, np.int64)
    rows, _ = tw.compile(tied(ids=declared), precision=precision)(ids)
    np.testing.assert_allclose(rows, TABLE[ids], rtol=0, atol=0.05 * (precision == 8))


def test_a_matrix_that_differs_in_one_element_is_not_taken_for_it():
    other = TABLE.T.copy()
    other[-1, -1] += 1
    rows, _ = tw.compile(tied("written twice", copy=other), precision=8)(IDS)
    np.testing.assert_array_equal(rows, TABLE[IDS])


def test_a_table_that_must_be_kept_anyway_stays_exact():
    source = tied("""t = Transpose(table)  all = MatMul(rows, t)
        total = ReduceSum(all)  scores = Mul(table, total)""")
    rows, _ = tw.compile(source, precision=8)(IDS)
    np.testing.assert_array_equal(rows, TABLE[IDS])
