"""Softmax is `exp(d) / sum(exp(d))`, and log-softmax is `d - log(sum(exp(d)))`.

In both, `d` is the input, with or without its maximum taken off.
"""

import math

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Exponential, LogSoftmax, Softmax
from tilewright.ir.dtypes import limits, working_type
from tilewright.ir.folding import scalar_of
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node
from tilewright.ir.indexing import coordinate
from tilewright.passes.raising.algebra import ONE, Algebra, Monomial
from tilewright.passes.raising.frames import CoordinateFrame, Element
from tilewright.passes.raising.search import NearMissError, raises, sum_of, widest
from tilewright.rewrite.patterns import ANY, applies, apply, capture, scalar

_SUM_OF_EXP = sum_of(apply(fn.EXP))
_IS_FINITE = apply(fn.LT, apply(fn.ABS, capture("peak")), scalar(math.inf))
_NAN_SKIPPED = apply(fn.SELECT, apply(fn.IS_NAN, capture("x")), scalar(-math.inf), capture("x"))
_ZERO_IF_INFINITE = apply(fn.SELECT, _IS_FINITE, capture("peak"), scalar(0))


def _applying(monomial: Monomial, function: fn.Function) -> list[Element]:
    """The factors of power 1 that are results of `function`."""
    once = (factor for factor, power in monomial.powers.items() if power == 1)
    return [x for x in once if isinstance(x, Element) and applies(x.node, function)]


def _is_maximum(element: Element) -> bool:
    node = element.node
    return isinstance(node.op, ops.Reduce) and node.op.combiner is Combiner.MAXIMUM


def _row_maximum(frame: CoordinateFrame, shift: Element, name: str) -> Element | None:
    """The max reduction that `shift` is, behind any guard or starting value that cannot matter."""
    if _ZERO_IF_INFINITE.fits(shift.node):
        shift = frame.operands(shift)[1]
    if not applies(shift.node, fn.MAX):
        return shift if _is_maximum(shift) else None
    maximum, start = sorted(frame.operands(shift), key=_is_maximum, reverse=True)
    if not _is_maximum(maximum):
        return None
    value = scalar_of(start.node)
    lowest = float(limits(shift.node.dtype).min)
    if value is None or not value <= lowest:
        shown = "a tensor" if value is None else f"{value:g}"
        raise NearMissError(f"not a {name}: the maximum starts at {shown}, not at -inf")
    return maximum


def _unshifted(
    frame: CoordinateFrame, d: Element, axes: tuple[int, ...], name: str
) -> tuple[Element, float, bool]:
    """`x` and `k` for which `d` is `k * (x - max(x))`, or else `d` and 1.

    The flag says whether any maximum is taken off that `x`, even +∞.
    """
    shifts = [term.lone for term in Algebra(frame).terms(d) if term.lone]
    maxima = {shift: found for shift in shifts if (found := _row_maximum(frame, shift, name))}
    for shift, maximum in maxima.items():
        row = frame.reduction(maximum, Combiner.MAXIMUM)
        if row is None or row.axes != axes:
            continue
        # Skipping NaN changes nothing here, as a NaN spoils its row through the sum.
        x = frame.operands(row.operand)[2] if _NAN_SKIPPED.fits(row.operand.node) else row.operand
        algebra = Algebra(frame, x)
        terms = algebra.terms(d)
        k = abs(terms[0].coefficient)
        if algebra.same_terms(terms, [Monomial.of(x) * k, Monomial.of(shift) * -k]):
            # A factor above 1 could overflow if it came before the subtraction.
            return (x, k, not _ZERO_IF_INFINITE.fits(shift.node)) if k <= 1 else (d, 1, False)
    if maxima:
        raise NearMissError(f"not a {name}: the maximum is of another tensor, or along other axes")
    return d, 1, False


def _emit(
    b: Builder, kind: type[Exponential], axes: tuple[int, ...], x: Node, k: float, by_any: bool
) -> Node:
    largest_shift = None if by_any else float(limits(working_type(x.dtype)).max)
    return b.emit(kind(axes, largest_shift), x if k == 1 else b.mul(x, k))


@raises(_SUM_OF_EXP)
def normalize_before_product(b: Builder, root: Node, anchor: Node, op: ops.Reduce) -> Node | None:
    """`(e @ v) / sum(e)` → `(e / sum(e)) @ v`, which the next rule takes for a softmax"""
    frame = CoordinateFrame(root)
    algebra, total = Algebra(frame), frame.find(anchor)
    monomial = algebra.monomial(frame.top)
    if total is None or monomial.powers.get(total) != -1:
        return None
    weighted = monomial.without(total).lone
    if weighted is None or not isinstance(weighted.node.op, ops.MatMul):
        return None
    (e, v), (summed,) = weighted.node.operands, anchor.operands
    axis, *more = op.axes
    if more or summed.shape[axis] != e.shape[-1] or b.graph.use_count(weighted.node) > 1:
        return None
    key = coordinate("@key", e.shape[-1])
    summand = frame.element(summed, (*total.at[:axis], key, *total.at[axis:]))
    if summand != frame.element(e, (*weighted.at[:-1], key)):
        return None
    wide = b.cast(e, widest(e, anchor))
    weights = b.cast(b.div(wide, b.sum(wide, [-1], keep=True)), e.dtype)
    result = frame.viewed_like(b, weighted, b.emit(weighted.node.op, weights, v))
    return algebra.assemble(b, result, monomial.scalar)


@raises(_SUM_OF_EXP)
def softmax(b: Builder, root: Node, anchor: Node, op: ops.Reduce) -> Node | None:
    """`exp(x - max(x)) / sum(exp(x - max(x)))` → `softmax(x)`"""
    frame = CoordinateFrame(root)
    algebra, total = Algebra(frame), frame.find(anchor)
    monomial = algebra.monomial(frame.top)
    numerators = _applying(monomial, fn.EXP)
    if total is None or not numerators:
        return None
    if monomial.powers.get(total) != -1:
        divisors = (
            algebra.terms(factor) for factor, power in monomial.powers.items() if power == -1
        )
        if any(term.lone == total for terms in divisors for term in terms):
            raise NearMissError("not a softmax: something is added to the sum")
        return None
    row = frame.reduction(total, Combiner.SUM)
    if row is None or row.operand not in numerators:
        raise NearMissError("not a softmax: the sum is not over the values that it divides")
    if not algebra.same(monomial.scalar, ONE):
        raise NearMissError(f"not a softmax: it adds up to {monomial.coefficient:g}, not to 1")
    x, k, by_any = _unshifted(frame, frame.operands(row.operand)[0], row.axes, "softmax")
    tensor = frame.tensor(b, x, widest(root, anchor, x.node))
    rest = Monomial(1.0, monomial.without(total, row.operand).powers)
    return algebra.assemble(b, _emit(b, Softmax, row.axes, tensor, k, by_any), rest)


@raises(_SUM_OF_EXP)
def log_softmax(b: Builder, root: Node, anchor: Node, op: ops.Reduce) -> Node | None:
    """`x - max(x) - log(sum(exp(x - max(x))))` → `log_softmax(x)`"""
    frame = CoordinateFrame(root)
    terms = Algebra(frame).terms(frame.top)
    logs = [log for term in terms if term.coefficient < 0 for log in _applying(term, fn.LOG)]
    log = next((log for log in logs if frame.operands(log)[0].node is anchor), None)
    row = log and frame.reduction(frame.operands(log)[0], Combiner.SUM)
    if log is None or row is None or not applies(row.operand.node, fn.EXP):
        return None
    (d,) = frame.operands(row.operand)
    x, k, by_any = _unshifted(frame, d, row.axes, "log-softmax")
    algebra = Algebra(frame, x)
    wanted = [*algebra.terms(d), Monomial.of(log) * -1]
    if not algebra.same_terms(algebra.terms(frame.top), wanted):
        raise NearMissError(
            "not a log-softmax: the sum is not over the values that it is taken from"
        )
    tensor = frame.tensor(b, x, widest(root, anchor, x.node))
    return b.cast(_emit(b, LogSoftmax, row.axes, tensor, k, by_any), root.dtype)


@raises(ANY.single_use())
def log_or_exp_of_softmax(
    b: Builder, root: Node, anchor: Node, op: Softmax | LogSoftmax
) -> Node | None:
    """`log(softmax(x))` → `log_softmax(x)`, and `exp(log_softmax(x))` → `softmax(x)`"""
    function, other = (fn.LOG, LogSoftmax) if isinstance(op, Softmax) else (fn.EXP, Softmax)
    frame = CoordinateFrame(root)
    operands = frame.operands(frame.top)
    if not applies(root, function) or operands[0].node is not anchor:
        return None
    x = b.cast(anchor.operands[0], widest(root, anchor))
    return b.cast(
        frame.viewed_like(b, operands[0], b.emit(other(**op.attributes()), x)), root.dtype
    )
