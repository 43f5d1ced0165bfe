"""`tilewright.tune`: the fastest precision by node that it finds within a budget of error.

The narrowest single precision that holds is the base. From there, a probe tells how much error each
product adds, and a cost model how much time it saves. That puts all steps to a narrower format in
an order, and bisection finds how many of them hold. Every answer has run as real code.
"""

import math
import statistics
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from numbers import Real
from typing import Any, TypeAlias

from tilewright.compiler import compile_source
from tilewright.errors import Error, InputError
from tilewright.frontends import Source, format_of, read
from tilewright.ir.graph import Sources
from tilewright.ir.program import Program
from tilewright.options import EVERY_NODE, FULL_PRECISION, Options, checked_precision
from tilewright.passes.context import Context
from tilewright.passes.convolution.winograd import FETCH_COST
from tilewright.progress import LOGGER, reached, working
from tilewright.records import record
from tilewright.reports.accuracy import effects, worst_error
from tilewright.reports.probe import Probe, Site
from tilewright.runtime.model import Model
from tilewright.runtime.shield import shielded
from tilewright.runtime.variants import call_of
from tilewright.targets import Target

Feed: TypeAlias = Mapping[str, Any]
Choice: TypeAlias = dict[str, int]

LEEWAY = 1.3
"""How far an input that is not among the samples may pass the budget."""

DEVIATIONS = 3
"""Its error is taken to lie so far above their mean, or to be an outlier's."""

LEAST_TAIL = 1.5

MOST_USEFUL_BITS = 14
"""A 16-bit format gives up the others so that its sums cannot overflow."""

_OPTIONS = (
    "target",
    "shapes",
    "function",
    "optimize",
    "outputs",
    "state",
    "strict",
    "operators",
    "skip_padding",
)


@record
class Trial:
    precision: Choice
    errors: list[float]
    """On each sample."""
    tail: float = LEAST_TAIL
    """An outlier's error over the median. Which input that is changes from trial to trial."""

    @property
    def error(self) -> float:
        """The least budget that it holds."""
        worst = max(self.errors)
        if math.isinf(worst):
            return worst
        mean, median = statistics.mean(self.errors), statistics.median(self.errors)
        spread = statistics.stdev(self.errors) if len(self.errors) > 1 else 0
        unseen = max(mean + DEVIATIONS * spread, self.tail * median)
        return max(worst, unseen / LEEWAY)


@record
class _Step:
    """One product going down to its next format."""

    names: Sources
    bits: int
    error: float
    saving: float


def tune(
    source: Source,
    samples: Sequence[Feed],
    error: float = 0.02,
    *,
    threads: int | None = None,
    cache: bool = True,
    mapped: bool = False,
    **options: Any,
) -> Choice:
    """A `precision` whose outputs stay within `error`, in relative L2, on each feed in `samples`.

    It takes the other options of `compile`. Its trials never enter the cache.
    """
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise Error(f"tune takes no option {unknown[0]!r}")
    return search(source, samples, error, Options.checked(**options), threads).precision


@shielded()
def search(
    source: Source, samples: Sequence[Feed], budget: float, options: Options, threads: int | None
) -> Trial:
    if not (isinstance(budget, Real) and 0 < budget < math.inf):
        raise Error(f"error must be a positive number, such as 0.02, not {budget!r:.80}")
    if not (isinstance(samples, list | tuple) and samples):
        raise Error("samples must be a list of one or more feeds, as in [{'x': array}]")
    with working("Tuning"):
        return _Search(source, samples, budget, options, threads).run()


class _Search:
    def __init__(
        self,
        source: Source,
        samples: Sequence[Feed],
        budget: float,
        options: Options,
        threads: int | None,
    ) -> None:
        self._source, self._samples, self._budget = source, samples, budget
        self._options, self._threads = options, threads
        model = compile_source(source, options, threads, cache=False)
        self._interface, self._exact = model._interface, list(self._outputs(model))
        self._trials: list[Trial] = []

    def run(self) -> Trial:
        base = next((x for x in (8, 16) if self._holds({EVERY_NODE: x})), FULL_PRECISION)
        steps = self._steps(base)

        def fails(count: int) -> bool:
            taken = {name: step.bits for step in steps[:count] for name in step.names}
            return not self._holds({EVERY_NODE: base} | taken)

        bisect_left(range(len(steps) + 1), True, 1, key=fails)
        if held := [x for x in self._trials if x.error <= self._budget]:
            return held[-1]
        best = min(self._trials, key=lambda x: x.error)
        raise Error(
            f"only full precision stays within an error of {self._budget:g}: the best of the "
            f"others is precision={best.precision}, which needs {best.error:.1e}"
        )

    def _outputs(self, model: Model) -> Iterator[dict[str, Any]]:
        for number, feed in enumerate(self._samples):
            try:
                yield model.run(feed)
            except InputError as error:
                raise InputError(f"sample {number}: {error}") from None

    def _holds(self, precision: Choice) -> bool:
        options = replace(self._options, precision=checked_precision(precision))
        model = compile_source(self._source, options, self._threads, cache=False)
        reached(f"trial {len(self._trials) + 1}")
        errors = list(map(worst_error, self._outputs(model), self._exact))
        trial = Trial(precision, errors, _tail(self._trials[0].errors if self._trials else errors))
        LOGGER.info("precision=%s needs an error of %.1e", precision, trial.error)
        self._trials.append(trial)
        return trial.error <= self._budget

    def _steps(self, base: int) -> list[_Step]:
        """Those below `base`, first the ones that add the least error for the time they save."""
        errors = self._trials[0].errors
        hardest = self._samples[errors.index(max(errors))]
        # A pattern that singles out every node leaves no product wider by default.
        context = Context.of(replace(self._options, precision=checked_precision({"**": 8})))
        probe = Probe(self._program_for(hardest), context, hardest, self._threads)
        if all(len(_ladder(x, base, context.target)) == 1 for x in probe.sites):
            return []
        steps = []
        for site, effect in effects(probe):
            probed = next(x for x in site.formats if site.formats[x] == site.formats[site.bits])
            for (_, slower), (bits, time) in pairwise(_ladder(site, base, context.target)):
                error = effect * _noise(bits) / _noise(probed)
                if error <= self._budget:
                    steps.append(_Step(site.names, bits, error, slower - time))
        return sorted(steps, key=lambda x: x.error**2 / x.saving)

    def _program_for(self, feed: Feed) -> Program:
        """Only an ONNX model can have other code for another call."""
        if format_of(self._source) != "onnx":
            return read(self._source, self._options)
        from tilewright.frontends.onnx import Reader

        call = None if self._options.state else call_of(self._interface, feed)
        return Reader(self._source, self._options).program(call)


def _tail(errors: list[float]) -> float:
    """As the first trial shows it, in which every product is narrow."""
    finite = [x for x in errors if 0 < x < math.inf]
    return max(max(finite) / statistics.median(finite), LEAST_TAIL) if finite else LEAST_TAIL


def _ladder(site: Site, base: int, target: Target) -> list[tuple[int, float]]:
    """`base` and each narrower precision that is faster than the last, with their times."""
    ladder = [(base, _time(site, base, target))]
    for bits in site.formats:
        if bits < base and (time := _time(site, bits, target)) < ladder[-1][1]:
            ladder.append((bits, time))
    return ladder


def _time(site: Site, bits: int, target: Target) -> float:
    """In multiplications of f32. Fetching the weights overlaps with the arithmetic."""
    format = site.formats.get(bits)
    speed, stored = (target.product_for(format).speed, format.coding.bits) if format else (1, bits)
    return max(site.multiplications / speed, site.weights * FETCH_COST * stored / FULL_PRECISION)


def _noise(bits: int) -> float:
    return 0.5 ** min(bits, MOST_USEFUL_BITS)
