"""What a `precision` costs: the error of each output, and the products that cause it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.ir.dtypes import F64, Array
from tilewright.ir.program import Program
from tilewright.options import FULL_PRECISION
from tilewright.passes.context import Context
from tilewright.pipeline import lower
from tilewright.progress import reached
from tilewright.reports.probe import Probe, Site
from tilewright.runtime.model import Model

MOST_MULTIPLICATIONS = 10**12
"""In all the runs of a probe, which then take under a minute on two cores."""

FEWEST_RUNS = 16


def l2_error(actual: Array, expected: Array) -> float:
    """The norm of the difference, as a share of the norm of what is expected."""
    if actual.shape != expected.shape:
        return np.inf
    actual, expected = actual.astype(F64).ravel(), expected.astype(F64).ravel()
    differs = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
    size = np.linalg.norm(expected[np.isfinite(expected)]) or 1
    return float(np.linalg.norm(actual[differs] - expected[differs]) / size)


def worst_error(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> float:
    """That of the output that is farthest off. A stray NaN is infinitely far."""
    errors = [l2_error(_numbers(actual[name]), _numbers(x)) for name, x in expected.items()]
    return max((math.inf if math.isnan(x) else x for x in errors), default=0)


def _numbers(output: Any) -> Array:
    """Those in a tensor, a sequence or a map. Strings hold none."""
    if isinstance(output, list | dict):
        parts = output.values() if isinstance(output, dict) else output
        return np.concatenate([np.zeros(0), *(_numbers(x).ravel() for x in parts)])
    array = np.asarray(output)
    return np.zeros(0) if array.dtype.kind in "OU" else array


def output_errors(
    program: Program, context: Context, feed: Mapping[str, Array]
) -> dict[str, float]:
    """Of each output of generated code, against the same at full precision."""
    narrow, full = (
        Model(lower(program.copy(), replace(context, precision=bits)).executable).run(feed)
        for bits in (context.precision, FULL_PRECISION)
    )
    return {name: l2_error(narrow[name], full[name]) for name in full}


def effects(probe: Probe) -> list[tuple[Site, float]]:
    """For each product, the error of the outputs when it alone is narrow.

    Where a run for each would take too long, neighbours are tried together and share the blame.
    Independent errors add up as squares.
    """
    sites, exact, found = probe.sites, probe.run(range(0)), []
    runs = max(MOST_MULTIPLICATIONS // (sum(x.multiplications for x in sites) or 1), FEWEST_RUNS)
    together = math.ceil(len(sites) / runs) or 1
    for first in range(0, len(sites), together):
        reached(f"product {first + 1} of {len(sites)}")
        group = range(len(sites))[first : first + together]
        error = worst_error(probe.run(group), exact) / math.sqrt(len(group))
        found += [(sites[i], error) for i in group]
    return found
