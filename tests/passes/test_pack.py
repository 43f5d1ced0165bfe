"""Which weights are packed, and which products are better off without panels."""

import numpy as np
import pytest

from tests.native import assert_runs_right, kinds_of, lowered
from tests.support import assert_close, program_of, random_array
from tilewright.frontends.common.experts import by_expert
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F16, F32, I64
from tilewright.ir.sizes import Symbol
from tilewright.plans.products import Product
from tilewright.runtime.model import Model


@pytest.mark.parametrize(
    ("dtype", "precision", "error"), [(F32, 32, 1e-5), (F16, 32, 1e-5), (F32, 8, 5e-2)]
)
def test_a_stack_of_experts_is_packed_once(dtype, precision, error):
    rng, b = np.random.default_rng(0), Builder()
    stack, rows = random_array(rng, dtype, (4, 70, 96)), random_array(rng, F32, (9, 70))
    x, owners = b.input(F32, rows.shape), b.input(I64, [9])
    w = b.constant(stack)

    def apply(b, expert, start, count):
        matrix = b.cast(b.index(b.capture(w), 0, expert), F32)
        return b.matmul(b.slice(b.capture(x), 0, start, count), matrix)

    results, slots = by_expert(b, owners, 4, 96, apply)
    compiled = lowered(program_of(b, b.take(results, slots, 0)), precision=precision)
    (plan,) = (x.op.plan for x in compiled.program.graph.all_nodes() if isinstance(x.op, Product))
    assert plan.packed and bool(plan.format) == (precision == 8)
    assert compiled.weights.nbytes < 1.5 * stack.nbytes
    chosen = np.array([0, 1, 1, 1, 1, 1, 1, 3, 3])
    expected = np.einsum("ik,ikj->ij", rows, stack[chosen].astype(float))
    assert_close(Model(compiled.executable)(rows, chosen), expected, error)


@pytest.mark.parametrize(
    ("left", "right", "is_turned", "dtype", "kind"),
    [
        ((1, 1, 75), (37, 75), True, F32, "reduce"),
        ((Symbol("n"), 75), (75, 1), False, F16, "reduce"),
        ((1, 75), (75, 37), False, F32, "matmul"),
        ((2, 75), (37, 75), True, F32, "matmul"),
    ],
)
def test_a_vector_takes_dot_products_with_the_rows_of_an_input(left, right, is_turned, dtype, kind):
    b = Builder()
    x, w = b.input(dtype, left), b.input(dtype, right)
    program = program_of(b, b.matmul(x, b.transpose(w, (1, 0)) if is_turned else w, F32))
    assert kinds_of(assert_runs_right(program, [{"n": 37}, {"n": 0}]))[-1] == kind
