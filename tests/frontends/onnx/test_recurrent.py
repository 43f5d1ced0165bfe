"""LSTM, GRU and RNN, against ONNX Runtime."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.support import (
    Fed,
    assert_compiles_right,
    assert_matches_peer,
    data,
    run,
    run_peer,
    single,
    weights,
)
from tests.support import assert_close
from tilewright.frontends.onnx import read
from tilewright.ir import ops

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, WIDTH, HIDDEN = 5, 4, 3, 6


def layer(op, direction="forward", given=8, lengths=(5, 2, 0, 1), dtype=np.float32, **attributes):
    """With the first `given` operands."""
    count, rows = 1 + (direction == "bidirectional"), GATES[op] * HIDDEN

    def part(*shape):
        return (weights(*shape) / 2).astype(dtype)

    operands = [
        data(STEPS, BATCH, WIDTH, dtype=dtype),
        part(count, rows, WIDTH),
        part(count, rows, HIDDEN),
        part(count, 2 * rows),
        lengths and Fed(np.array(lengths, np.int32)),
        Fed(part(count, BATCH, HIDDEN)),
        Fed(-part(count, BATCH, HIDDEN)),
        part(count, 3 * HIDDEN),
    ][: min(given, 8 if op == "LSTM" else 6)]
    attributes |= {"direction": direction, "hidden_size": HIDDEN, "outputs": 2 + (op == "LSTM")}
    return single(op, *operands, sizes="dynamic", **attributes)


@pytest.mark.parametrize("op", GATES)
def test_a_layer_with_every_operand_runs_as_generated_code(op):
    model, feed = layer(op, "bidirectional")
    longer = feed | {"x0": weights(9, BATCH, WIDTH)}
    assert_compiles_right(model, feed, longer)


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.parametrize(("given", "lengths"), [(3, None), (5, (1, 5, 3, 3)), (8, None)])
def test_optional_operands(op, direction, given, lengths):
    assert_matches_peer(*layer(op, direction, given, lengths))


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"linear_before_reset": 1, "given": 3}),
        ("LSTM", {"input_forget": 1}),
        *((op, {"clip": 0.4}) for op in GATES),
        ("RNN", {"activations": ["Relu", "Softsign"], "direction": "bidirectional"}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Tanh", "ScaledTanh"],
                "activation_alpha": [0.3, 1.5],
                "activation_beta": [0.4, 0.7],
            },
        ),
        (
            "GRU",
            {
                "activations": ["LeakyRelu", "Affine"],
                "activation_alpha": [0.2, 0.5],
                "activation_beta": [0.1],
            },
        ),
    ],
)
def test_attributes(op, attributes):
    assert_matches_peer(*layer(op, **attributes))


@pytest.mark.parametrize("op", GATES)
def test_the_batch_may_come_first(op):
    """ONNX Runtime lacks this layout, so its operands and results are transposed."""
    expected = run_peer(*layer(op, "bidirectional"))
    model, feed = layer(op, "bidirectional", layout=1)
    for declared in model.graph.input[2:]:
        first, second, _ = declared.type.tensor_type.shape.dim
        first.dim_value, second.dim_value = second.dim_value, first.dim_value
    history, *states = run(model, {k: x.swapaxes(0, x.ndim // 2) for k, x in feed.items()})
    assert_close(history, expected[0].transpose(2, 0, 1, 3))
    for state, wanted in zip(states, expected[1:], strict=True):
        assert_close(state, wanted.swapaxes(0, 1))


def test_half_precision_keeps_its_type():
    results = run(*layer("LSTM", dtype=np.float16))
    for actual, expected in zip(results, run_peer(*layer("LSTM")), strict=True):
        assert actual.dtype == np.float16
        assert_close(actual, expected, 3e-3)


def test_the_inputs_of_all_steps_are_projected_outside_the_loop():
    graph = read(layer("LSTM")[0]).graph
    (loop,) = (x.op for x in graph.nodes() if isinstance(x.op, ops.Loop))
    for region, rank in ((graph, 3), (loop.body, 2)):
        assert [x.rank for x in region.nodes() if isinstance(x.op, ops.MatMul)] == [rank]


def test_lengths_are_checked():
    model, feed = layer("RNN")
    compiled = tw.compile(model)
    for length, message in ((6, "length 6, of only 5 steps"), (-1, "negative length -1")):
        with pytest.raises(tw.InputError, match=message):
            compiled.run(feed | {"x4": [1, length, 1, 1]})
