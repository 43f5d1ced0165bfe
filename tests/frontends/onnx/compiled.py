"""Small ONNX models as generated code, and what the passes make of them."""

import numpy as np

import tilewright as tw
from tests.frontends.onnx.support import Fed, run_peer
from tests.support import assert_close
from tilewright.frontends.onnx import read
from tilewright.ir.dtypes import extremes
from tilewright.ir.verifier import verify
from tilewright.passes.context import Context
from tilewright.pipeline import pass_names, run_passes
from tilewright.targets import find_target


def integers(dtype, *shape):
    """Over the whole range of the type."""
    low, high = extremes(np.dtype(dtype))
    return np.random.default_rng([3, *shape]).integers(low, high + 1, shape).astype(dtype)


def fed(value, dtype=None):
    return Fed(np.asarray(value, dtype))


def run_compiled(model, feed, **options):
    return list(tw.compile(model, threads=2, cache=False, **options).run(feed).values())


def assert_compiled_matches_peer(model, feed, tolerance=1e-5):
    for actual, expected in zip(run_compiled(model, feed), run_peer(model, feed), strict=True):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, tolerance)


def assert_same_but_for_ties(actual, expected):
    """Quantised values agree, but for the few that lie within rounding of a tie."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    difference = np.abs(actual.astype(int) - expected)
    assert difference.max() <= 1
    assert difference.mean() <= 0.01
    assert len(np.unique(expected)) > 4, "a saturated result would show nothing"


def lowered(source, last):
    """The nodes after the pass `last`, and the remarks."""
    program, context = read(source), Context(find_target("host"))
    names = pass_names(optimize=True)
    run_passes(program, context, names[: names.index(last) + 1])
    verify(program.graph, [size for x in program.inputs.values() for size in x.shape])
    return program.graph.nodes(), context.remarks
