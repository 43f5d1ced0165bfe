"""Writes each step of a formula in one of the ways that exporters do, chosen by a seed."""

import math
import random

from tests.support import program_of, random_inputs
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import BF16, F16, F32, F64
from tilewright.ir.sizes import Symbol, product


class Speller(Builder):
    """A builder that makes choices. `flaw` names the one mistake that it is to make, if any."""

    def __init__(self, seed, flaw=None):
        super().__init__()
        self.random, self.flaw = random.Random(seed), flaw
        self.choices, self.values = [], {}
        self.dynamic = seed % 2
        self.dtype = self.random.choice([F32, F32, F32, F64, F16, BF16])

    def emit(self, op, *operands):
        self.sources = (f"{op.name}{len(self.graph.fresh)}",)
        return super().emit(op, *operands)

    def pick(self, *options):
        self.choices.append(self.random.choice(options))
        return self.choices[-1]

    def either(self, **ways):
        return ways[self.pick(*ways)]()

    def flawed(self, flaw, wrong, right):
        return wrong if self.flaw == flaw else right

    def size(self, name, *values):
        """A size that is symbolic in half of the spellings."""
        self.values[name] = self.random.choice(values)
        return Symbol(name) if self.dynamic else self.values[name]

    def tensor(self, *shape):
        return self.input(self.dtype, shape)

    def program(self, *outputs):
        program = program_of(self, *outputs)
        return program, random_inputs(program, **self.values)

    def widened(self, x):
        wider = {F16: F32, BF16: F32, F32: F64, F64: F64}[x.dtype]
        return self.cast(x, wider) if self.pick("as is", "as is", "wider") == "wider" else x

    def times(self, *factors):
        """A product in any order and grouping. At most one factor is a number."""
        factors = list(factors)
        while len(factors) > 1:
            self.random.shuffle(factors)
            factors.append(self.mul(factors.pop(), factors.pop()))
        return factors[0]

    def plus(self, a, b):
        return self.add(*self.random.sample([a, b], 2))

    def minus(self, a, b):
        return self.either(
            sub=lambda: self.sub(a, b),
            add_neg=lambda: self.plus(a, self.apply(fn.NEG, b)),
            add_scaled=lambda: self.plus(a, self.times(b, -1)),
            neg_sub=lambda: self.apply(fn.NEG, self.sub(b, a)),
        )

    def over(self, a, b):
        return self.either(
            div=lambda: self.div(a, b),
            reciprocal=lambda: self.times(a, self.div(1, b)),
            power=lambda: self.times(a, self.apply(fn.POW, b, -1)),
        )

    def scaled(self, x, factor):
        return self.either(mul=lambda: self.times(x, factor), div=lambda: self.div(x, 1 / factor))

    def square(self, x):
        return self.either(
            mul=lambda: self.mul(x, x),
            power=lambda: self.apply(fn.POW, x, 2),
            magnitude=lambda: self.apply(fn.POW, self.apply(fn.ABS, x), 2),
        )

    def over_root(self, x, v):
        return self.either(
            sqrt=lambda: self.over(x, self.apply(fn.SQRT, v)),
            half_power=lambda: self.over(x, self.apply(fn.POW, v, 0.5)),
            negative_power=lambda: self.times(x, self.apply(fn.POW, v, -0.5)),
            root_of_reciprocal=lambda: self.times(x, self.apply(fn.SQRT, self.div(1, v))),
        )

    def statistic(self, combiner, x, axes):
        """A reduction that broadcasts against `x`."""
        kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        others = [axis for axis in range(x.rank) if axis not in axes]

        def flattened():
            rows = self.transpose(x, [*others, *axes])
            shape = [product(x.shape[axis] for axis in group) for group in (others, axes)]
            return self.reshape(self.reduce(combiner, self.reshape(rows, shape), [1]), kept)

        def axis_by_axis():
            result = x
            for axis in axes:
                result = self.reduce(combiner, result, [axis], keep=True)
            return result

        return self.either(
            kept=lambda: self.reduce(combiner, x, axes, keep=True),
            reshaped=lambda: self.reshape(self.reduce(combiner, x, axes), kept),
            expanded=lambda: self.broadcast(self.reduce(combiner, x, axes), x.shape, others),
            flattened=flattened,
            axis_by_axis=axis_by_axis,
        )

    def average(self, x, axes, missing=0):
        count = product(x.shape[axis] for axis in axes) - missing

        def divide(x):
            if isinstance(count, int):
                return self.scaled(x, 1 / count)
            return self.over(x, self.sizes(count, x.dtype))

        def axis_by_axis():
            result = x
            for axis in axes:
                result = self.mean(result, [axis], keep=True)
            return result

        ways = {
            "after": lambda: divide(self.statistic(fn.Combiner.SUM, x, axes)),
            "before": lambda: self.statistic(fn.Combiner.SUM, divide(x), axes),
        }
        if not missing:
            ways["mean"] = lambda: self.mean(x, axes, keep=True)
        if not missing and x.dtype in (F32, F64):  # A narrow mean rounds on the way.
            ways["means"] = axis_by_axis
        return self.either(**ways)

    def logistic(self, x):
        def by_exp():
            return self.div(1, self.plus(self.apply(fn.EXP, self.apply(fn.NEG, x)), 1))

        def by_rising_exp():
            power = self.apply(fn.EXP, x)
            return self.over(power, self.plus(power, 1))

        def by_tanh():
            return self.plus(self.scaled(self.apply(fn.TANH, self.scaled(x, 0.5)), 0.5), 0.5)

        sigmoid = lambda: self.apply(fn.SIGMOID, x)  # noqa: E731
        return self.either(sigmoid=sigmoid, exp=by_exp, rising=by_rising_exp, tanh=by_tanh)

    def printed(self, value):
        """A constant in full, or as it is printed in papers."""
        return self.pick(value, round(value, 10), round(value, 4))

    def rows(self):
        """An input, perhaps computed, and some axes of it."""
        shape = [self.size("a", 1, 2), self.size("b", 3), self.size("c", 4), self.size("d", 5)]
        shape = shape[self.pick(0, 0, 1, 2) :]
        x = self.tensor(*shape)
        x = self.either(
            plain=lambda: x,
            residual=lambda: self.add(x, self.tensor(*shape)),
            gated=lambda: self.mul(x, self.tensor(*shape)),
            scaled=lambda: self.mul(x, 1.5),
        )
        last = x.rank - 1
        return x, self.pick((last,), (last,), (last - 1,), (last - 1, last))


SQRT_2_OVER_PI = math.sqrt(2 / math.pi)
