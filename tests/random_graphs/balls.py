"""Ball arithmetic: each element is its true value in f64, and how far from it f32 may round.

A radius of 0 asks for the exact value, as sums of small integers have. A NaN or an infinity with a
finite radius must come out as it is. An infinite radius allows anything, as after an overflow.
"""

from dataclasses import dataclass

import numpy as np

ULP = 2.0**-23
TINY = 1e-37
"""What underflow may lose."""


@dataclass(frozen=True)
class Ball:
    centre: np.ndarray
    radius: np.ndarray

    @staticmethod
    def exactly(value):
        return Ball(np.asarray(value, float), np.zeros(np.shape(value)))

    @property
    def shape(self):
        return np.shape(self.centre)

    @property
    def size(self):
        """Of the finite centres."""
        return np.where(np.isfinite(self.centre), abs(self.centre), 0)

    @property
    def is_whole(self):
        return (self.radius == 0) & (self.centre == np.rint(self.centre))

    def __getitem__(self, index):
        return moved(lambda x: x[index], self)

    def widened(self, amount):
        return Ball(self.centre, self.radius + amount)

    def unknown_where(self, condition):
        return Ball(self.centre, np.where(condition, np.inf, self.radius))

    def assert_holds(self, actual):
        assert actual.shape == self.shape
        same = (actual == self.centre) | (np.isnan(actual) & np.isnan(self.centre))
        near = (abs(actual - self.centre) <= self.radius) | np.isinf(self.radius)
        wrong = np.argwhere(~(same | near))
        if len(wrong):
            at = tuple(wrong[0].tolist())
            raise AssertionError(
                f"{len(wrong)} of {actual.size} elements differ. The first, at {at}, is "
                f"{actual[at]}, where {self.centre[at]} ± {self.radius[at]:.2g} is expected"
            )


def moved(function, *balls):
    """For a function that only copies elements."""
    centres, radii = zip(*((x.centre, x.radius) for x in balls), strict=True)
    return Ball(np.asarray(function(*centres)), np.asarray(function(*radii)))


def rounded(centre, radius, terms, ulps, is_whole=False):
    """`terms` is the sum of the sizes of what was added up, in any order."""
    error = np.where(is_whole & (terms < 2**24), 0, ulps * ULP * terms + TINY)
    overflows = ~np.isfinite(np.float32(terms + radius))
    return Ball(np.asarray(centre), np.where(overflows, np.inf, radius + error))


def add(a, b):
    is_whole = a.is_whole & b.is_whole
    return rounded(a.centre + b.centre, a.radius + b.radius, a.size + b.size, 2, is_whole)


def negated(x):
    return Ball(-x.centre, x.radius)


def product(function, a, b, count=1):
    """For a function that sums `count` products of an element of `a` and one of `b`."""

    def meets(one, other):
        """Whether any term has one of each."""
        shaped = np.broadcast_to(one, a.shape), np.broadcast_to(other, b.shape)
        return np.any(one) and np.any(other) and function(*(x * 1.0 for x in shaped)) > 0

    def may_be_zero(x):
        return (x.radius > 0) & (x.radius >= abs(x.centre))

    one, other = (np.where(np.isinf(x.radius), 0, x.radius) for x in (a, b))
    radius = function(a.size, other) + function(one, b.size + other)
    is_whole = np.logical_not(meets(~a.is_whole, True) | meets(True, ~b.is_whole))
    centre, terms = function(a.centre, b.centre), function(a.size, b.size)
    unknown = meets(np.isinf(a.radius), True) | meets(True, np.isinf(b.radius))
    unknown |= meets(~np.isfinite(a.centre), may_be_zero(b))
    unknown |= meets(may_be_zero(a), ~np.isfinite(b.centre))
    return rounded(centre, radius, terms, 2 + count**0.5, is_whole).unknown_where(unknown)


def multiply(a, b):
    return product(np.multiply, a, b)


def total(function, x, count):
    """For a function that sums `count` elements."""
    is_whole = function(~x.is_whole * 1.0) == 0
    return rounded(
        function(x.centre), function(x.radius), function(x.size), 2 + count**0.5, is_whole
    )


def monotone(function, *balls):
    centre = np.asarray(function(*(x.centre for x in balls)))
    ends = [function(*(x.centre + sign * x.radius for x in balls)) for sign in (-1, 1)]
    radius = np.maximum(*(np.where(np.isfinite(centre), abs(end - centre), 0) for end in ends))
    # What is unknown may be NaN, and that spreads.
    spread = function(*(np.where(np.isinf(x.radius), np.nan, 1.0) for x in balls))
    return Ball(centre, radius).unknown_where(np.isnan(spread))


def approximated(x, floor=0):
    """The result of a transcendental function, whose error is relative to at least `floor`."""
    return rounded(x.centre, x.radius, x.size + floor, 6)


def softmax(x, axis):
    def shifted(values, by):
        return np.exp(np.minimum(values - np.logaddexp.reduce(by, axis, keepdims=True), 0))

    scores = x.centre - x.centre.max(axis, keepdims=True)
    centre = np.exp(scores) / np.exp(scores).sum(axis, keepdims=True)
    reach = x.radius + 2 * ULP * (x.size + Ball.exactly(scores).size)
    low, high = shifted(scores - reach, scores + reach), shifted(scores + reach, scores - reach)
    radius = np.where(np.isnan(centre), 0, np.maximum(high - centre, centre - low))
    result = rounded(centre, radius, np.nan_to_num(centre), 8 + x.shape[axis] ** 0.5)
    return result.unknown_where(np.isinf(x.radius).any(axis, keepdims=True))


STEPS = {16: 2.5e-4, 8: 1.6e-2, 4: 0.2}
"""The most that narrowing to so many bits moves a value, as a share of its block's largest."""


def narrowed(x, axes, bits):
    """Any elements along `axes` may share a scale."""
    if bits == 32:
        return x
    largest = (abs(x.centre) + x.radius).max(axes, keepdims=True)
    return x.widened(np.where(np.isnan(largest), np.inf, STEPS[bits] * largest))
