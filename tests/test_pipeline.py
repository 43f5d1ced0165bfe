"""Random models under random options, from `tw.compile` to their results.

Each seed is one model. A failure is shrunk, and printed as ONNX text with its options.
"""

import random
from contextlib import nullcontext

import hypothesis
import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis.database import InMemoryExampleDatabase

import tilewright as tw
from tests.kernels.scaled import scaled_results
from tests.native import beside_guard_page, lowered
from tests.random_graphs.balls import Ball
from tests.random_graphs.cases import cases
from tests.random_graphs.padded import WORDS, encoders
from tests.random_graphs.reference import Reference
from tests.support import assert_close
from tilewright.frontends import read
from tilewright.ir.interpreter import interpret

QUICK, SOAK = 60, 160
QUICK_ENCODERS, SOAK_ENCODERS = 5, 12

CALLS = [
    ("normal", 1, [16, 1, 7]),
    ("normal", 19, [5, 2]),
    ("normal", 32, [1, 1]),
    ("integers", 3, [18, 4]),
    ("huge", 2, [17, 3]),
    ("not finite", 2, [19, 1]),
]
"""The kind of values, `n`, and `m` for each call of a stream. Other models take the first."""


def beyond_rounding(result, reference, noise):
    """Where terms cancel, no f32 result is any nearer to the truth than their rounding.

    `noise` is what the interpreter itself loses in f32. It may be lucky, so an ulp of the inputs,
    which are about 1, is the least.
    """
    allowed = 2 * max(np.abs(noise).max(initial=0), np.finfo(np.float32).eps)
    return np.where(abs(result - reference) <= allowed, reference, result)


class Peers:
    """The interpreter and ONNX Runtime. A ball grows with each product, and their errors do not."""

    def __init__(self, case):
        self.case, proto = case, onnx.ModelProto()
        proto.CopyFrom(case.proto)
        del proto.graph.output[:]
        proto.graph.output.extend(map(case.sketch.declare, case.wanted))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.program = read(proto)
        self.session = onnxruntime.InferenceSession(proto.SerializeToString(), options)

    def assert_agree(self, actual, expected, inputs):
        ours = self.case.parts(interpret(self.program, inputs))
        theirs = dict(zip(self.case.wanted, self.session.run(None, inputs), strict=True))
        for name, other in self.case.parts(theirs).items():
            noise = ours[name] - expected[name].centre
            for reference in ours[name], other:
                assert_close(beyond_rounding(actual[name], reference, noise), reference, 1e-4)


def is_moderate(values):
    """A softmax of large scores magnifies their rounding beyond any tolerance. Masks aside."""
    return all(x.size[x.centre > -1e3].max(initial=0) < 100 for x in values.values())


def check_calls(case, models, kind, n, lengths, peers):
    reference = Reference(case.proto.graph, case.precision, case.state)
    state = {name: Ball.exactly(x) for name, x in case.first_state(n).items()}
    model, serial = (x.stream() if case.state else x for x in models)
    for m in lengths if case.state else lengths[:1]:
        feed = case.feed(kind, n, m, state)
        actual = model.run({name: beside_guard_page(x, n > 2) for name, x in feed.items()})
        values = reference.run(state | {name: Ball.exactly(x) for name, x in feed.items()})
        expected = case.parts(values)
        assert list(actual) == list(expected)
        for name, again in serial.run(feed).items():
            expected[name].assert_holds(actual[name])
            np.testing.assert_array_equal(actual[name], again)
        if peers and kind == "normal" and is_moderate(values):
            pasts = {name: np.asarray(x.centre, np.float32) for name, x in state.items()}
            peers.assert_agree(actual, expected, feed | pasts)
        state = {input: values[output] for output, input in case.state.items()}
        for name, x in model.state().items() if state else ():
            state[name].assert_holds(x)


def check_scaled_kernels(case):
    state = case.first_state(3)
    compiled = lowered(read(case.proto), case.target, case.optimize, case.precision)
    for actual, expected in scaled_results(compiled, case.feed("normal", 3, 11, state) | state):
        assert_close(actual, expected, 1e-5, terms=abs(expected).max(initial=0))


def check(case, path):
    model = tw.compile(case.proto, threads=3, cache=False, **case.options)
    model.save(path)
    models = model, tw.load(path, threads=1)
    peers = Peers(case) if case.precision == 32 and not case.sketch.is_whole else None
    for kind, n, lengths in CALLS:
        try:
            with np.errstate(all="ignore"):
                check_calls(case, models, kind, n, lengths, peers)
        except Exception as error:
            error.add_note(f"on {kind} values, with n={n} and m in {lengths}")
            raise
    if case.precision < 32:
        check_scaled_kernels(case)


def check_ragged(case, path):
    """The plain run is that of the interpreter, on the graph as it was read."""
    options = {"target": case.target, "skip_padding": case.skip_padding}
    model = tw.compile(case.proto, threads=3, cache=False, **options)
    model.save(path)
    serial, plain, rng = tw.load(path, threads=1), read(case.proto), np.random.default_rng(0)
    for n, m in (5, 19), (1, 7), (6, 70), (2, 1), (3, 150):
        feed = case.feed(rng, n, m)
        actual = model.run({name: beside_guard_page(x, n > 2) for name, x in feed.items()})
        for name, expected in interpret(plain, feed).items():
            if case.readers[name] == "hidden" and case.skips:
                expected = np.where(feed[case.mask][..., None], expected, 0)
            assert_close(actual[name], expected, 1e-3 if case.fill == -1e4 else 1e-4)
        np.testing.assert_equal(serial.run(feed), actual)
    # A word that does not exist is an error only if its token is computed.
    feed[case.mask][:], feed[case.mask][:, 1], feed[case.ids][:, 1] = 1, 0, WORDS
    with nullcontext() if case.skips else pytest.raises(tw.InputError, match="out of range"):
        model.run(feed)


def check_seeds(seeds, folder, shrinks=True, cases=cases, check=check):
    """Hypothesis only shrinks: its own draws repeat themselves, and vary with what is imported."""

    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        database=InMemoryExampleDatabase(),
        phases=["reuse", "shrink"],
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases)
    def test(case):
        check(case, folder / "model.tw")

    for seed in seeds:
        try:
            is_model = test.hypothesis.fuzz_one_input(random.Random(seed).randbytes(4096))
        except Exception as error:
            error.add_note(f"seed {seed}")
            if shrinks:
                test()
            raise
        assert is_model


@pytest.fixture
def shrinks(request, monkeypatch):
    """Each attempt is a compile, so only a run's first failure is shrunk, and for a minute."""
    monkeypatch.setattr("hypothesis.internal.conjecture.engine.MAX_SHRINKING_SECONDS", 60)
    return not request.session.testsfailed


@pytest.mark.parametrize("seed", range(QUICK))
def test_random_model(seed, tmp_path, shrinks):
    check_seeds([seed], tmp_path, shrinks)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(QUICK, SOAK, 50))
def test_many_more_random_models(first, tmp_path, shrinks):
    check_seeds(range(first, first + 50), tmp_path, shrinks)


@pytest.mark.parametrize("seed", range(QUICK_ENCODERS))
def test_random_padded_batches(seed, tmp_path, shrinks):
    check_seeds([seed], tmp_path, shrinks, encoders, check_ragged)


@pytest.mark.slow
def test_more_random_padded_batches(tmp_path, shrinks):
    check_seeds(range(QUICK_ENCODERS, SOAK_ENCODERS), tmp_path, shrinks, encoders, check_ragged)
