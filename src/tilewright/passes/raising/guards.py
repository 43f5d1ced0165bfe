"""Reads what lies between an attention's softmax and its second product: casts, and a guard."""

import math

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.composites import Softmax, Zeroing
from tilewright.ir.dtypes import FLOATS, MINIFLOATS
from tilewright.ir.folding import scalar_of
from tilewright.ir.functions import Combiner
from tilewright.passes.raising.frames import CoordinateFrame, Element, widens
from tilewright.passes.simplify.arithmetic import holds_exactly
from tilewright.rewrite.patterns import applies


def _uncast(frame: CoordinateFrame, element: Element) -> Element:
    """Skips casts that lose no more than the second product's operand type does.

    The probabilities stay in their working type instead. A cast to 8 bits is a quantisation.
    """
    while isinstance(element.node.op, ops.Cast) and element.node.dtype in FLOATS - MINIFLOATS:
        if not (widens(element.node) or holds_exactly(element.node.dtype, frame.root.dtype)):
            break
        (element,) = frame.operands(element)
    return element


def _unwidened(frame: CoordinateFrame, element: Element) -> Element:
    while widens(element.node):
        (element,) = frame.operands(element)
    return element


def _truth(frame: CoordinateFrame, element: Element, holds: bool) -> tuple[Element, bool]:
    """Strips negations, and the casts that carry a truth value through a number."""
    while True:
        if applies(element.node, fn.NOT) and element.node.dtype == bool:
            holds = not holds
        elif not (
            isinstance(element.node.op, ops.Cast)
            and bool in (element.node.dtype, element.node.operands[0].dtype)
        ):
            return element, holds
        (element,) = frame.operands(element)


def _compared_with_minus_infinity(frame: CoordinateFrame, test: Element) -> Element | None:
    if not applies(test.node, fn.EQ):
        return None
    others = [x for x in frame.operands(test) if scalar_of(x.node) != -math.inf]
    return _unwidened(frame, others[0]) if len(others) == 1 else None


def _tests_nan(frame: CoordinateFrame, test: Element, holds: bool, weights: Element) -> bool:
    """Whether `test == holds` just where `weights` is NaN."""
    on_weights = all(_uncast(frame, x) == weights for x in frame.operands(test))
    return on_weights and applies(test.node, fn.IS_NAN if holds else fn.EQ)


def _tests_masked_row(
    frame: CoordinateFrame, test: Element, holds: bool, weights: Element, keys: int
) -> bool:
    """Whether `test == holds` just in the rows whose scores are all -inf."""
    scores = _unwidened(frame, frame.element(weights.node.operands[0], weights.at))
    if holds and (largest := _compared_with_minus_infinity(frame, test)):
        if frame.root.shape[keys] == 1 and largest == scores:  # The maximum was simplified away.
            return True
        row = frame.reduction(largest, Combiner.MAXIMUM)
        return row is not None and row.axes == (keys,) and _unwidened(frame, row.operand) == scores
    row = frame.reduction(test, Combiner.MINIMUM if holds else Combiner.MAXIMUM)
    if row is None or row.axes != (keys,):
        return False
    each, is_masked = _truth(frame, row.operand, holds)
    return is_masked and _compared_with_minus_infinity(frame, each) == scores


def guarded_softmax(frame: CoordinateFrame, keys: int) -> tuple[Element, Zeroing] | None:
    """The softmax that the frame's root holds, and its guard. `keys` is the axis of the keys."""
    top = _uncast(frame, frame.top)
    if isinstance(top.node.op, Softmax):
        return top, Zeroing.NONE
    if not applies(top.node, fn.SELECT):
        return None
    condition, if_true, if_false = frame.operands(top)
    zero_if = scalar_of(if_true.node) == 0
    zero, kept = (if_true, if_false) if zero_if else (if_false, if_true)
    weights = _uncast(frame, kept)
    if scalar_of(zero.node) != 0 or not isinstance(weights.node.op, Softmax):
        return None
    test, holds = _truth(frame, condition, zero_if)
    if _tests_nan(frame, test, holds, weights):
        return weights, Zeroing.NAN
    return (
        (weights, Zeroing.MASKED_ROW)
        if _tests_masked_row(frame, test, holds, weights, keys)
        else None
    )
