"""Chooses each token from the logits."""

import math
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import Error, InputError

Logits: TypeAlias = np.ndarray[Any, np.dtype[np.float32]]

TEMPERATURE = 0.7
TOP_P = 0.9


class Sampler:
    """As in Transformers: first the temperature, then `top_k`, and then `top_p` of what is left."""

    def __init__(
        self,
        max_tokens: int | None,
        temperature: float,
        top_p: float,
        top_k: int | None,
        seed: int | None,
    ) -> None:
        for name, value in {"max_tokens": max_tokens, "top_k": top_k, "seed": seed}.items():
            is_count = value is None or (isinstance(value, Integral) and value >= 0)
            _require(is_count, name, value, "a whole number that is not negative")
        is_finite = isinstance(temperature, Real) and 0 <= temperature < math.inf
        _require(is_finite, "temperature", temperature, "a number that is not negative")
        _require(isinstance(top_p, Real) and 0 < top_p <= 1, "top_p", top_p, "over 0, and up to 1")
        self.max_tokens, self._temperature = max_tokens, temperature
        self._top_p, self._top_k = top_p, top_k
        self._random = np.random.default_rng(seed)

    def choose(self, logits: Logits) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise Error("the model's logits are not finite, so its weights may be damaged")
        if self._temperature == 0:
            return best
        tokens = np.arange(len(logits))
        if self._top_k and self._top_k < len(logits):
            tokens = np.argpartition(logits, -self._top_k)[-self._top_k :]
            logits = logits[tokens]
        coldest = float(np.finfo(np.float32).tiny)
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - logits.max()) / max(self._temperature, coldest))
        if self._top_p < 1:
            kept = _nucleus(weights, self._top_p)
            tokens, weights = tokens[kept], weights[kept]
        sums = weights.cumsum(dtype=np.float64)
        return int(tokens[sums.searchsorted(self._random.random() * sums[-1], side="right")])


def _nucleus(weights: Logits, share: float) -> np.ndarray[Any, Any]:
    """The places of the fewest weights that make up that share of all."""
    total = float(weights.sum())
    # The rest add up to less than what is left out, so they need no sorting.
    likely = np.flatnonzero(weights >= min((1 - share) * total / len(weights), 1))
    ranked = likely[np.argsort(-weights[likely], kind="stable")]
    return ranked[: weights[ranked].cumsum(dtype=np.float64).searchsorted(share * total) + 1]


def _require(holds: bool, name: str, value: object, wanted: str) -> None:
    if not holds:
        raise InputError(f"{name} must be {wanted}, not {value!r:.80}")
