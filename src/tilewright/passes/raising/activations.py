"""GELU and SiLU are `x * gate(p(x))`, for a polynomial `p` and a gate that rises from 0 to 1.

The gate is `(1 + erf) / 2` or the logistic function, which may be written with sigmoid, tanh or
exp. So `x * sigmoid(2u)` and `x/2 * (1 + tanh(u))` have one form.
"""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Composite, Gelu, Silu
from tilewright.ir.dtypes import Array
from tilewright.ir.graph import Node
from tilewright.passes.raising.algebra import Algebra, Monomial
from tilewright.passes.raising.frames import CoordinateFrame, Element
from tilewright.passes.raising.search import NearMissError, raises, widest
from tilewright.rewrite.patterns import applies, apply

PRINTED = 2.5e-5
"""The relative error of the constants as they are commonly printed: 1.4142, 0.7071 and 0.7979."""


class _Activation(NamedTuple):
    op: Composite
    gate: fn.Function
    argument: tuple[float, ...]
    """The polynomial's coefficients, from degree 0 up."""


_ACTIVATIONS = (
    _Activation(Gelu(), fn.ERF, Gelu().coefficients),
    _Activation(Gelu(approximate=True), fn.SIGMOID, Gelu(approximate=True).coefficients),
    _Activation(Silu(), fn.SIGMOID, (0, 1)),
)


def _gates(
    algebra: Algebra, monomial: Monomial, curve: Element
) -> Iterator[tuple[Monomial, float]]:
    """Each `rest` and `k` for which `monomial` is `rest * gate(k * u)`, where `curve` takes `u`."""
    node = curve.node
    if applies(node, fn.SIGMOID):
        if monomial.powers.get(curve) == 1:
            yield monomial.without(curve), 1
        return
    for factor, power in monomial.tensors.items():
        terms = sorted(algebra.terms(factor), key=lambda term: len(term.powers))
        if [term.powers for term in terms] != [{}, {curve: 1}]:
            continue
        height, sign = terms[0].coefficient, terms[1].coefficient / terms[0].coefficient
        rest = monomial.without(factor)
        if not applies(node, fn.EXP):
            if power == 1 and abs(sign) == 1:
                yield rest * (2 * height), sign * (2 if applies(node, fn.TANH) else 1)
        elif power == -1 and sign == 1:
            rises = monomial.powers.get(curve) == 1
            yield (rest.without(curve) if rises else rest) * (1 / height), 1 if rises else -1


def _polynomial(algebra: Algebra, element: Element, x: Element, depth: int = 4) -> Array | None:
    """The coefficients of `element` as a polynomial in `x`, the highest first, if it is one."""
    if element == x:
        return np.array([1.0, 0.0])
    total = np.zeros(1)
    for term in algebra.terms(element):
        value = np.array([term.coefficient])
        for factor, power in term.powers.items():
            if not (depth and isinstance(factor, Element) and power in (1, 2, 3)):
                return None
            if (inner := _polynomial(algebra, factor, x, depth - 1)) is None:
                return None
            value = reduce(np.convolve, [inner] * int(power), value)
        total = np.polyadd(total, value)
    return total


def _activation(gate: fn.Function, argument: Array, tolerance: float) -> Composite:
    alike = [a for a in _ACTIVATIONS if a.gate is gate and len(a.argument) == len(argument)]
    for activation in alike:
        op, usual = activation.op, activation.argument
        if np.allclose(argument, usual, rtol=tolerance, atol=0):
            return op
        if isinstance(op, Gelu) and np.allclose(argument, usual, rtol=PRINTED + tolerance, atol=0):
            return Gelu(op.approximate, written=tuple(argument.tolist()))
    found = " + ".join(f"{c:.6g}*x^{degree}" for degree, c in enumerate(argument) if c)
    name = f"a {alike[0].op.name}" if alike else "an activation"
    raise NearMissError(f"not {name}: its constants differ, as the gate is {gate}({found})")


@raises(apply(fn.ERF) | apply(fn.TANH) | apply(fn.SIGMOID) | apply(fn.EXP))
def activation(b: Builder, root: Node, anchor: Node, op: ops.Elementwise) -> Node | None:
    """`0.5 * x * (1 + erf(x / sqrt(2)))` → `gelu(x)`, and `x * sigmoid(x)` → `silu(x)`"""
    frame = CoordinateFrame(root)
    curve = frame.find(anchor)
    if curve is None or root is anchor:
        return None
    plain = Algebra(frame)
    factors = plain.monomial(frame.top).tensors
    sums = [plain.terms(factor) for factor in factors]
    if not any(curve in term.powers for terms in sums for term in terms):
        return None
    (u,) = frame.operands(curve)
    gate = fn.ERF if op.function is fn.ERF else fn.SIGMOID
    misses = []
    for x in frame.parts(u):
        algebra = Algebra(frame, x)
        for monomial, others in algebra.factorings():
            for rest, k in _gates(algebra, monomial, curve):
                if rest.powers.get(x) != 1 or (argument := _polynomial(algebra, u, x)) is None:
                    continue
                try:
                    found = _activation(
                        gate, np.trim_zeros(argument, "f")[::-1] * k, algebra.tolerance
                    )
                    if not math.isclose(rest.coefficient, 1, rel_tol=algebra.tolerance):
                        problem = f"its gate rises to {rest.coefficient:g}, not to 1"
                        raise NearMissError(f"not a {found.name}: {problem}")
                except NearMissError as miss:
                    misses.append(miss)
                    continue
                raised = b.emit(found, frame.tensor(b, x, widest(root, anchor, x.node)))
                return algebra.assemble(b, raised, Monomial(1.0, rest.without(x).powers), others)
    if misses:
        raise misses[0]
    if gate is fn.ERF and len(factors) > 1:
        raise NearMissError("not a gelu: it should multiply x by 1 + erf of a multiple of x")
    return None
