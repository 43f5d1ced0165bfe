"""Helpers that tests share."""

import numpy as np

from tilewright.ir.dtypes import BOOL, FLOATS, extremes
from tilewright.ir.program import Program
from tilewright.ir.sizes import substitute


def program_of(b, *outputs):
    """The builder's graph as a program with inputs x0, x1… and outputs y0, y1…"""
    graph = b.finish(*outputs)
    inputs = {f"x{i}": node.type for i, node in enumerate(graph.inputs)}
    return Program(graph, inputs, [f"y{i}" for i in range(len(outputs))])


def random_array(rng, dtype, shape):
    """Floats are off-centre, which shows up faults that a zero mean hides."""
    dtype = np.dtype(dtype)
    if dtype in FLOATS:
        return np.asarray(rng.standard_normal(shape) + 0.3).astype(dtype)
    low, high = (0, 1) if dtype == BOOL else extremes(dtype)
    return np.asarray(rng.integers(max(low, -100), min(high, 100) + 1, shape)).astype(dtype)


def random_inputs(program, seed=0, **sizes):
    """`sizes` gives the value of each symbol by name."""
    rng = np.random.default_rng(seed)
    inputs = {}
    for name, declared in program.inputs.items():
        symbols = {s: sizes[s.name] for s in declared.shape if not isinstance(s, int)}
        shape = [substitute(size, symbols) for size in declared.shape]
        inputs[name] = random_array(rng, declared.dtype, shape)
    return inputs


def assert_close(actual, expected, tolerance=1e-5):
    """Shapes, NaNs and infinities agree, and floats are within a share of the largest value."""
    assert actual.shape == expected.shape
    if expected.dtype not in FLOATS:
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)
