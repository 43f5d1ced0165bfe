"""Keeps images narrow from one convolution to the next, so that no f32 goes through memory.

Narrowing moves back through concats, slices and upsampling, to the kernels that make the pixels.
Residuals, pools and depthwise convolutions then read the same words as the products do.
"""

from dataclasses import replace
from math import gcd, prod

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Conv, Unary
from tilewright.ir.convolution import is_pool
from tilewright.ir.dtypes import F32, U8
from tilewright.ir.folding import scalar_of
from tilewright.ir.formats import GRANULE, NumberFormat
from tilewright.ir.graph import Graph, Node
from tilewright.ir.scaled import Narrow, Widen
from tilewright.ir.sizes import ints, is_static
from tilewright.options import FULL_PRECISION
from tilewright.passes.budgets import bits_for
from tilewright.passes.context import Context
from tilewright.passes.narrow.formats import format_for_pixels
from tilewright.plans.bands import Bands
from tilewright.plans.kernels import slides_over_image
from tilewright.plans.products import Plan, Product
from tilewright.rewrite.driver import RuleSet, apply_rules

LARGE_IMAGE = 1 << 19
"""In bytes of f32. A smaller one stays in the second-level cache, so it may as well stay exact."""

DEPTHWISE_BITS = 16
"""Its channels never mix, so a faint one may matter as much as the one that sets their scale."""

DEPTHWISE_BLOCKS = (96, 64, 48)
"""Its results differ much from channel to channel. Short blocks also make narrow bands."""

MOST_STEPS_BACK = 64

_KEEP_SIGN = (fn.ADD, fn.MUL, fn.MIN)


def format_of(pixels: Node, groups: int, bits: int, context: Context) -> NumberFormat:
    """If they are a concat, its blocks do not straddle the parts."""
    (channels,) = ints(pixels.shape[-1:])
    is_unsigned, depth = _is_unsigned(pixels), channels // groups
    if groups == 1 and _joins_channels(pixels):
        common = gcd(*ints(x.shape[-1] for x in pixels.operands))
        format = format_for_pixels(context.target, bits, common, is_unsigned)
        if common % format.coding.span == 0:
            return format
    if (maker := _maker(pixels)) and isinstance(maker.op, Conv):
        depth = next((n for n in DEPTHWISE_BLOCKS if depth % n == 0), depth)
    return format_for_pixels(context.target, bits, depth, is_unsigned)


def _joins_channels(x: Node) -> bool:
    is_concat = isinstance(x.op, ops.Concat) and x.op.axis == x.rank - 1
    return is_concat and is_static([y.shape[-1] for y in x.operands])


def _is_unsigned(image: Node) -> bool:
    """Whether no finite element is negative. One that is not finite spoils its block anyway."""
    pending, seen = [image], {image}
    while pending:
        if (value := scalar_of(x := pending.pop())) is not None:
            if -float("inf") < value < 0:
                return False
            continue
        match x.op:
            case ops.Elementwise(fn.MAX) if any(map(_is_natural, x.operands)):
                continue
            case ops.Elementwise(fn.SIGMOID | fn.ABS):
                continue
            case Widen(format) if format.left == U8:
                continue
            case ops.Elementwise(function) if function in _KEEP_SIGN:
                pass
            case ops.View() | ops.Concat() | ops.Pad() | ops.Reduce() if (
                len(seen) < MOST_STEPS_BACK
            ):
                pass
            case _:
                return False
        pending += set(x.operands) - seen
        seen.update(x.operands)
    return True


def _is_natural(x: Node) -> bool:
    return (value := scalar_of(x)) is not None and value >= 0


rules = RuleSet()


@rules.add
def narrow_each_part(b: Builder, node: Node, op: Narrow) -> Node | None:
    """`narrow(concat(x, y))` → `concat(narrow(x), narrow(y))`"""
    (x,), span = node.operands, op.format.coding.span
    if not _joins_channels(x) or any(y.shape[-1] % span for y in x.operands):
        return None
    if not all(isinstance(y.op, Narrow) for y in x.users) or x in b.graph.outputs:
        return None
    return b.concat([b.emit(op, y) for y in x.operands], x.rank - 1)


@rules.add
def narrow_before_slicing(b: Builder, node: Node, op: Narrow) -> Node | None:
    """`narrow(x[..., 32:64])` → `narrow(x)[..., 9:18]`"""
    (part,), format = node.operands, op.format
    if not isinstance(part.op, ops.Slice) or set(part.op.steps) != {1}:
        return None
    (x,), start, span = part.operands, part.op.starts[-1], format.coding.span
    is_aligned = start % span == part.shape[-1] % span == x.shape[-1] % span == 0
    if not is_aligned or x.shape[:-1] != part.shape[:-1] or not _maker(x):
        return None
    return b.slice(b.emit(op, x), x.rank - 1, format.left_places(0, start)[1], node.shape[-1])


@rules.add
def narrow_before_reshaping(b: Builder, node: Node, op: Narrow) -> Node | None:
    """`narrow(reshape(x))` → `reshape(narrow(x))`, if others read `x`"""
    (y,) = node.operands
    if not isinstance(y.op, ops.Reshape) or len(y.users) > 1 or not _maker(y):
        return None
    (x,) = y.operands
    is_shared = x.rank > 1 and x.shape[-1] == y.shape[-1] and len(x.users) > 1
    return b.reshape(b.emit(op, x), node.shape) if is_shared else None


@rules.add
def narrow_before_repeating(b: Builder, node: Node, op: Narrow) -> Node | None:
    """`narrow(reshape(broadcast(x)))` → `reshape(broadcast(narrow(x)))`, as in upsampling"""
    (larger,) = node.operands
    repeated = larger.operands[0] if isinstance(larger.op, ops.Reshape) else larger
    if not isinstance(repeated.op, ops.Broadcast) or repeated.op.axes[-1:] != (repeated.rank - 1,):
        return None
    (x,) = repeated.operands
    if x.rank < 2 or not x.shape[-1] == repeated.shape[-1] == larger.shape[-1]:
        return None
    shape = (*repeated.shape[:-1], node.shape[-1])
    return b.reshape(b.emit(replace(repeated.op, shape=shape), b.emit(op, x)), node.shape)


def keep_narrow(graph: Graph, context: Context) -> None:
    if not any(isinstance(x.op, Narrow) for x in graph.nodes()):
        return
    apply_rules(graph, rules)
    for x in graph.nodes():
        if x in graph and x.dtype == F32 and _is_large(x) and x not in graph.outputs:
            _read_narrow(Builder(graph, x.sources), x, context)
    graph.sweep()


def is_narrowed_as_made(image: Node) -> bool:
    """Then narrowing it saves time, however few the outputs of the product that reads it."""
    return _is_large(image) and _maker(image) is not None


def _is_large(x: Node) -> bool:
    """An image whose sides are not fixed counts as large."""
    if x.rank < 3 or not isinstance(x.shape[-1], int) or x.shape[-1] < GRANULE:
        return False
    return not is_static(x.shape[1:]) or prod(ints(x.shape[1:])) * F32.itemsize >= LARGE_IMAGE


def _maker(x: Node) -> Node | None:
    """The convolution or the pool whose epilogue can compute `x`."""
    pending = [x]
    for _ in range(MOST_STEPS_BACK):
        if not pending:
            break
        if slides_over_image(y := pending.pop()):
            return y
        if isinstance(y.op, ops.Pointwise | Unary | ops.Reshape | ops.Transpose):
            pending += y.operands
    return None


def _read_narrow(b: Builder, x: Node, context: Context) -> None:
    """Points all who read `x` at its narrowed pixels, if then no one needs its floats."""
    narrows = [y for y in x.users if isinstance(y.op, Narrow)]
    narrows.sort(key=lambda y: ints(y.shape[-1:]), reverse=True)
    others = [y for y in x.users if y not in narrows[:1]]
    readers = [z for y in others for z in _readers(y, x)]
    if not others or None in readers or not (maker := _maker(x)):
        return
    kernels = [y for y in readers if y]
    if len(x.users) == 1 and _is_banded(maker, kernels, context):
        return
    bits = max(8, *(bits_for(y, context) for y in (maker, *kernels)))
    bits = max(bits, DEPTHWISE_BITS) if any(isinstance(y.op, Conv) for y in kernels) else bits
    if bits == FULL_PRECISION:
        return
    op = narrows[0].op if narrows else Narrow(format_of(x, 1, bits, context))
    assert isinstance(op, Narrow)
    if not (
        op.format.narrows_left and op.format.keeps_order and 8 * op.format.left.itemsize >= bits
    ):
        return
    widened = b.emit(Widen(op.format, ints(x.shape[-1:])[0]), b.emit(op, x))
    for user in others:
        operands = [widened if y is x else y for y in user.operands]
        if user in b.graph:
            b.graph.replace(user, b.graph.add(user.op, operands, user.sources))


def _is_banded(maker: Node, readers: list[Node], context: Context) -> bool:
    """Then its result is never stored at all."""
    if len(readers) != 1 or not (isinstance(readers[0].op, Conv) or is_pool(readers[0])):
        return False
    in_floats = Plan.of(context.target.multiply_add(F32), maker.shape[-1], F32)
    plan = maker.op.plan if isinstance(maker.op, Product) else in_floats
    bands = Bands.of(maker, plan, readers[0])
    return bands is not None and bands.pays(maker.operands[0].shape[-1])


def _readers(user: Node, image: Node) -> list[Node | None]:
    """The ops that read `image` by way of `user`. None is one that cannot take narrow pixels."""
    match user.op:
        case Narrow():
            return []
        case Conv() if image not in user.operands[1:]:
            return [user]
        case ops.Pad() | ops.Windows() if type(user.op) in (ops.Pad, ops.Windows):
            return [z for y in user.users for z in _readers(y, user)] or [None]
        case ops.Reduce() if is_pool(user):
            return [user]
        case ops.Elementwise(fn.ADD) if not isinstance(image.op, ops.Pad | ops.Windows):
            other = next((_maker(y) for y in user.operands if y is not image), None)
            # One that has siblings runs with them, which is too early for it to do the adding.
            if other and other is not _maker(image) and len(other.operands[0].users) == 1:
                return [other]
    return [None]
