"""Recurrent layers as one kernel. The oracle is the interpreter, on the loop as it was written."""

import numpy as np
import onnx.parser
import pytest

import tilewright as tw
from tests.frontends.onnx.test_recurrent import layer
from tests.native import RUNNABLE, assert_runs_right, kinds_of, lowered
from tests.support import assert_close, program_of, random_inputs
from tilewright.frontends.onnx import read
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F16, F32, F64
from tilewright.ir.interpreter import interpret
from tilewright.ir.regions import Trip, loop
from tilewright.ir.sizes import Symbol
from tilewright.passes.context import Context
from tilewright.pipeline import run_passes
from tilewright.runtime.model import Model
from tilewright.targets import BASELINES, find_target

STEPS, BATCH = Symbol("steps"), Symbol("batch")
SIZES = [{"steps": s, "batch": n} for s, n in [(0, 2), (3, 0), (1, 1), (4, 1), (3, 5), (2, 105)]]


def cell(gates, hidden, dtype=F32, stored=None, backwards=False, flaw=lambda b, x: x):
    """The product is of the second state. Without `stored`, the weights are an input."""
    b, shape = Builder(), (gates * hidden, hidden)
    x = b.input(dtype, [STEPS, BATCH, gates * hidden])
    initial = [b.input(dtype, [BATCH, hidden]) for _ in range(2)]
    if stored:
        values = np.random.default_rng(0).standard_normal(shape) / hidden
        weights = b.emit(ops.Constant(values.astype(stored)))
        weights = b.graph.add(ops.Cast(dtype), [weights]) if stored != dtype else weights
    else:
        weights = b.div(b.input(dtype, shape), hidden)

    def step(b, counter, states):
        given = b.index(b.capture(x), 0, STEPS - 1 - counter if backwards else counter)
        sums = b.add(given, b.matmul(states[1], b.transpose(b.capture(weights), (1, 0))))
        memory = states[0]
        for gate in range(gates):
            part = b.apply(fn.SIGMOID, b.slice(sums, 1, gate * hidden, hidden))
            memory = b.add(b.mul(memory, part), gate + 1)
        shown = flaw(b, b.apply(fn.TANH, b.mul(memory, 0.25)))
        return Trip([memory, shown], [shown, b.mul(shown, b.sizes(counter + 2, dtype))])

    return program_of(b, *loop(b, STEPS, initial, step))


def has_loop(compiled):
    return any(isinstance(x.op, ops.Loop) for x in compiled.program.graph.nodes())


@pytest.mark.parametrize(
    "options",
    [
        {"gates": 4, "hidden": 70, "stored": F32},
        {"gates": 1, "hidden": 150, "stored": F32, "backwards": True},
        {"gates": 3, "hidden": 256, "stored": F16},
        {"gates": 2, "hidden": 19, "dtype": F64},
        {"gates": 1, "hidden": 1},
    ],
    ids=str,
)
def test_a_cell_is_one_kernel(options):
    compiled = assert_runs_right(cell(**options), SIZES)
    assert kinds_of(compiled).count("recurrent") == 1
    assert not has_loop(compiled)


@pytest.mark.slow
@pytest.mark.parametrize("target", BASELINES)
def test_every_target(target):
    program = cell(4, 37, stored=F32)
    if target in RUNNABLE:
        assert_runs_right(program, SIZES, target)
    assert "recurrent" in kinds_of(compiled := lowered(program, target))
    assert compiled.executable.code


def test_the_op_means_what_the_loop_did():
    program = cell(3, 20, stored=F32, backwards=True)
    inputs = random_inputs(program, steps=3, batch=2)
    expected = interpret(program, inputs)
    run_passes(program, Context(find_target("host")), ["simplify", "recur"])
    assert "recurrence" in {x.op.name for x in program.graph.nodes()}
    for name, actual in interpret(program, inputs).items():
        assert_close(actual, expected[name])


@pytest.fixture(scope="module")
def wide():
    program = cell(4, 200, stored=F32)
    return program, lowered(program).executable


@pytest.mark.parametrize("batch", [1, 60])
def test_the_bits_are_the_same_on_any_number_of_threads(wide, batch):
    program, executable = wide
    inputs = random_inputs(program, steps=9, batch=batch)
    alone, *others = (Model(executable, threads).run(inputs) for threads in (1, 2, 3, 16))
    for name, expected in alone.items():
        for results in others:
            np.testing.assert_array_equal(results[name], expected)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_timeout_stops_it(wide, threads):
    program, executable = wide
    model, inputs = Model(executable, threads), random_inputs(program, steps=1, batch=1)
    expected = model.run(inputs)["y0"]
    with pytest.raises(tw.Error, match="timeout"):
        model.run(inputs | {"x0": np.zeros((20_000, 1, 800), F32)}, timeout=0.001)
    np.testing.assert_array_equal(model.run(inputs)["y0"], expected)


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        (lambda b, x: b.flip(x, 1), "depends on others"),
        (lambda b, x: b.flip(x, 0), "depends on others"),
        (lambda b, x: b.sub(x, b.mean(x, [1], keep=True)), "depends on others"),
        (lambda b, x: b.matmul(x, b.constant(np.tri(4) / 4, F32)), "several products"),
    ],
)
def test_near_misses_stay_loops(flaw, reason):
    compiled = assert_runs_right(cell(2, 4, stored=F32, flaw=flaw), [{"steps": 3, "batch": 4}])
    assert has_loop(compiled)
    assert any(reason in x.message for x in compiled.context.remarks if x.pass_name == "recur")


def test_a_loop_that_reads_no_sequence_keeps_no_history():
    b = Builder()
    weights = b.constant(np.tri(4), F32)

    def step(b, counter, states):
        return Trip([b.apply(fn.TANH, b.matmul(states[0], b.capture(weights)))])

    assert has_loop(lowered(program_of(b, *loop(b, 1 << 40, [b.input(F32, [2, 4])], step))))


@pytest.mark.parametrize(
    ("op", "attributes"), [("LSTM", {}), ("RNN", {}), ("GRU", {"linear_before_reset": 1})]
)
def test_onnx_layers_with_every_operand(op, attributes):
    compiled = lowered(read(layer(op, "bidirectional", **attributes)[0]))
    assert kinds_of(compiled).count("recurrent") == 2


def test_a_cell_that_a_scan_spells_out():
    text = """<ir_version: 10, opset_import: ["": 20]>
    layer (float[batch, 5] first, float[steps, batch, 5] x, float[5, 5] r)
        => (float[batch, 5] last, float[steps, batch, 5] y) {
        last, y = Scan <num_scan_inputs = 1, body = step (h, given) => (next, shown) {
            product = MatMul(h, r)
            sum = Add(product, given)
            next = Tanh(sum)
            shown = Identity(next)
        }> (first, x)
    }"""
    program = read(onnx.parser.parse_model(text))
    assert "recurrent" in kinds_of(assert_runs_right(program, [{"steps": 3, "batch": 2}]))
