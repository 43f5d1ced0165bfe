"""Gives each product the number format that `precision` allows.

Weights are narrowed as they are packed. A is narrowed once for all the products and tasks that read
it. An image is narrowed pixel by pixel, before it is cut into patches.
"""

from dataclasses import replace

import numpy as np

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Attention
from tilewright.ir.convolution import Patches
from tilewright.ir.dtypes import F32, F64, HALF_FLOATS, I16, Array, working_type
from tilewright.ir.folding import constant_of, scalar_of
from tilewright.ir.formats import GRANULE, NumberFormat
from tilewright.ir.formats.codings import Coding
from tilewright.ir.graph import Graph, Node
from tilewright.ir.layouts import Unpack
from tilewright.ir.scaled import (
    BlockMatMul,
    Channels,
    CodedMatMul,
    Narrow,
    NarrowAndPack,
    ScaledAttention,
)
from tilewright.ir.sizes import Size, ints, known_le, product, round_up
from tilewright.options import FULL_PRECISION
from tilewright.passes.context import Context, Remark
from tilewright.passes.narrow import formats, pixels
from tilewright.passes.narrow.defaults import chosen_bits, why_wider
from tilewright.passes.pack import constant_weights, known_value, target_of
from tilewright.plans.products import Plan, ScaledProduct
from tilewright.plans.winograd import Winograd
from tilewright.records import record
from tilewright.rewrite.driver import RuleSet, apply_rules

FEWEST_COLUMNS = 16
"""With fewer, narrowing A takes longer than multiplying it."""

FEWEST_QUERIES = 8

LEAST_ATTENTION_SPEED = 1.4
"""Attention narrows all four operands in every run, which a slower product does not repay."""

LARGEST_WEIGHT = 1e30
"""Beyond this, a sum times its scale could overflow where the true product does not."""


def narrow_products(graph: Graph, context: Context) -> None:
    rules = RuleSet()
    remarks: dict[Remark, None] = {}

    @rules.add
    def narrow_product(
        b: Builder, node: Node, op: ops.MatMul | BlockMatMul | CodedMatMul | Attention | Winograd
    ) -> Node | None:
        """`a @ weights` → `scaled_product(narrow(a), narrow_and_pack(weights))`, and the like"""
        bits = chosen_bits(node, context)
        if isinstance(op, BlockMatMul) and (op.allowed_precision or FULL_PRECISION) < bits:
            message = (
                f"the model allows narrower products: ask for precision={op.allowed_precision}"
            )
            remarks[Remark("narrow", "missed", node.sources, message)] = None
        outcome = narrowed(b, node, replace(context, target=target_of(node, context)), bits)
        if isinstance(outcome, str):
            remarks[Remark("narrow", "missed", node.sources, f"stays wide: {outcome}")] = None
            return None
        if outcome and (reason := why_wider(node, context)):
            remarks[Remark("narrow", "applied", node.sources, f"keeps {bits} bits: {reason}")] = (
                None
            )
        return outcome

    @rules.add
    def read_narrow_keys(b: Builder, node: Node, op: Attention) -> Node | None:
        """`attention(q, cast(k), cast(v))` → `attention(q, k, v)`, which widens as it reads"""
        q, k, v, *extras = node.operands
        narrow = [_before_widening(b, x) for x in (k, v)]
        return None if narrow == [k, v] else b.emit(op, q, *narrow, *extras)

    apply_rules(graph, rules)
    if context.optimize:
        pixels.keep_narrow(graph, context)
    context.remarks += remarks


def _before_widening(b: Builder, x: Node) -> Node:
    if isinstance(x.op, ops.View):
        return b.emit(x.op, _before_widening(b, x.operands[0]))
    is_widened = x.op == ops.Cast(F32) and x.operands[0].dtype in HALF_FLOATS
    return x.operands[0] if is_widened else x


def narrowed(b: Builder, node: Node, context: Context, bits: int) -> Node | str | None:
    """The product in its format, or why it stays wider. None if `precision` does not concern it."""
    if isinstance(node.op, BlockMatMul):
        return _block_product(b, node, node.op, context, bits)
    if isinstance(node.op, CodedMatMul):
        return _coded_product(b, node, node.op, context, bits)
    is_float = working_type(node.dtype) == F32
    if bits == FULL_PRECISION or not is_float:
        return None
    if isinstance(node.op, Winograd):
        return "Winograd's method in f32 takes less time"
    if type(node.op) is Attention:
        return _attention(b, node, node.op, context, bits)
    return _product(b, node, context, bits) if type(node.op) is ops.MatMul else None


def _block_product(b: Builder, node: Node, op: BlockMatMul, context: Context, bits: int) -> Node:
    a, (codes, scales, zeros) = node.operands[0], map(known_value, node.operands[1:])
    if codes is None or scales is None or zeros is None or not codes.size:
        return op.decompose(b, *node.operands)
    own_zeros, block = bool((zeros != 1 << op.bits - 1).any()), op.block(node.operands[1].type)
    precision = bits if working_type(a.dtype) == F32 else FULL_PRECISION
    codings = formats.codings_of_blocks(op.bits, block, own_zeros)
    format = formats.format_for_codes(context.target, precision, *codings)
    coding = next(x for x in codings if x.block == format.block)
    words = op.words(coding, codes, scales, zeros)
    return _with_words(b, _padded(b, a, block), words, coding, format, context)


def _coded_product(b: Builder, node: Node, op: CodedMatMul, context: Context, bits: int) -> Node:
    a, words = node.operands[0], known_value(node.operands[1])
    if words is None or not words.size:
        return op.decompose(b, *node.operands)
    precision = bits if working_type(a.dtype) == F32 else FULL_PRECISION
    a = _padded(b, a, op.coding.span)
    if precision >= op.coding.bits:
        format = formats.format_for_codes(context.target, precision, op.coding)
        return _with_words(b, a, words, op.coding, format, context)
    format = formats.format_for_floats(context.target, precision, ints(a.shape[-1:])[0])
    channels = _channels(node, a.shape[-1], context)
    return _with_words(b, a, words, op.coding, format, context, channels)


def _with_words(
    b: Builder,
    a: Node,
    words: Array,
    coding: Coding,
    format: NumberFormat,
    context: Context,
    channels: Channels | None = None,
) -> Node:
    """`words` has a row for each column of the product."""
    plan = Plan.scaled(context.target, format, len(words), a.shape[-1])
    plan = plan.shared_by(context.fleet, len(words))
    pack = NarrowAndPack(plan.width, format=format, source=coding, channels=channels)
    right = b.emit(Unpack(len(words)), b.emit(pack, b.emit(ops.Constant(words.T))))
    shared = b.broadcast(right, (*a.shape[:-2], *right.shape))
    return b.emit(ScaledProduct(F32, plan), _left(b, a, format, channels), shared)


@record
class _Image:
    """What a convolution's patches are cut from."""

    patches: Patches
    pixels: Node
    padding: ops.Pad | None

    @staticmethod
    def of(a: Node) -> "_Image | None":
        if not isinstance(a.op, Patches):
            return None
        (x,) = a.operands
        match x.op:
            case ops.Pad((*_, 0), (*_, 0)) if scalar_of(x.operands[1]) == 0:
                return _Image(a.op, x.operands[0], x.op)
        return _Image(a.op, x, None)

    def by_lines(self, b: Builder, padded: Node) -> "_Image":
        """With each line of taps as one pixel, which gives a first layer enough channels."""
        op, last = self.patches, padded.rank - 2
        lines = b.emit(
            ops.Windows(last, op.counts[-1:], op.window[-1:], op.strides[-1:], op.dilations[-1:]),
            padded,
        )
        wide = b.reshape(lines, (*lines.shape[:-2], product(lines.shape[-2:])))
        window, strides, dilations = ((*x[:-1], 1) for x in (op.window, op.strides, op.dilations))
        patches = replace(op, window=window, strides=ints(strides), dilations=ints(dilations))
        return _Image(patches, wide, None)

    def narrowed(self, b: Builder, format: NumberFormat) -> Node:
        """Words of zeros are a block of zeros, so padding keeps its meaning."""
        (*space, channels), groups = self.pixels.shape, self.patches.groups
        apart = (groups, channels // groups) if groups > 1 else (channels,)
        words = _left(b, b.reshape(self.pixels, (*space, *apart)), format)
        image = b.reshape(words, (*space, groups * words.shape[-1]))
        if self.padding:
            image = b.emit(self.padding, image, b.constant(0, image.dtype))
        return b.emit(self.patches, image)


def _product(b: Builder, node: Node, context: Context, bits: int) -> Node | str:
    a, right = node.operands
    found = constant_weights(right)
    if found is None:
        return "its second operand is not a constant"
    weights = found.matrices
    values, image = constant_of(weights), _Image.of(a)
    assert values is not None
    depth, columns = values.shape[-2:]
    if image and bits <= 8 and _is_first_layer(image):
        image = image.by_lines(b, a.operands[0])
    runs = int(np.prod(ints(image.patches.window))) if image else 1
    is_in_sink = image is not None and pixels.is_narrowed_as_made(image.pixels)
    if 8 * weights.dtype.itemsize < bits or working_type(a.dtype) != F32:
        return f"its operands are {a.dtype.name} and {weights.dtype.name}"
    if depth < GRANULE * runs or (columns < FEWEST_COLUMNS and not is_in_sink):
        return f"with {depth // runs} inputs and {columns} outputs, narrowing would not pay"
    if not _largest(values) < LARGEST_WEIGHT:
        return "its weights are huge or not finite"
    if image:
        format = pixels.format_of(image.pixels, image.patches.groups, bits, context)
    else:
        format = formats.format_for_floats(context.target, bits, depth)
    plan = Plan.scaled(context.target, format, columns, depth).shared_by(context.fleet, columns)
    channels = _channels(node, depth, context) if bits < 8 and not image else None
    pack = NarrowAndPack(plan.width, format=format, runs=runs, channels=channels)
    words = b.emit(Unpack(columns), b.emit(pack, weights))
    left = image.narrowed(b, format) if image else _left(b, a, format, channels)
    return b.emit(ScaledProduct(node.dtype, plan), left, found.viewed(b, words))


def _is_first_layer(image: _Image) -> bool:
    """Of a photograph. One of sound may be a Fourier transform, whose faint bins matter."""
    op, channels = image.patches, image.pixels.shape[-1]
    is_thin = op.groups == 1 and len(op.window) > 1 and known_le(channels, GRANULE - 1)
    return is_thin and known_le(GRANULE, channels * op.window[-1])


def _largest(values: Array) -> float:
    """In size, or NaN. The bits of floats rank as they do, and NumPy compares those far faster."""
    values = values.astype(F32) if values.itemsize == 1 else values  # Some put NaN among the rest.
    bits = values.view(f"i{values.itemsize}"), values.view(f"u{values.itemsize}")
    extremes = (np.asarray(x.max(initial=0)).view(values.dtype).astype(F64) for x in bits)
    return float(np.abs([*extremes]).max())


def _channels(node: Node, depth: Size, context: Context) -> Channels | None:
    found = filter(None, map(context.channels.get, node.sources))
    return next((x for x in found if len(x.importance) == depth), None)


def _left(b: Builder, x: Node, format: NumberFormat, channels: Channels | None = None) -> Node:
    if channels:
        x = b.mul(b.cast(x, F32), b.constant(channels.losses))
    if not format.narrows_left:
        return _padded(b, x, format.coding.span)
    if isinstance(x.op, ops.Broadcast) and x.op.axes[-2:] == (x.rank - 2, x.rank - 1):
        (source,) = x.operands
        if source.shape[-2:] == x.shape[-2:]:
            words = b.emit(Narrow(format), source)
            return b.broadcast(words, (*x.shape[:-1], words.shape[-1]), x.op.axes)
    return b.emit(Narrow(format), x)


def _padded(b: Builder, x: Node, block: int) -> Node:
    spare = round_up(x.shape[-1], block) - x.shape[-1]
    return b.pad(x, (0,) * x.rank, (*(0,) * (x.rank - 1), spare))


def _attention(b: Builder, node: Node, op: Attention, context: Context, bits: int) -> Node | str:
    q, k, v = node.operands[:3]
    pays = [
        x
        for x in context.target.scaled_products
        if x.left == I16 and x.speed >= LEAST_ATTENTION_SPEED
    ]
    if not pays:
        return "the target has no 16-bit product that is enough faster than f32"
    if op.reweigh or {working_type(x.dtype) for x in (q, k, v, op.score.inputs[0])} != {F32}:
        return "its probabilities are quantised, or its scores are not f32"
    if not isinstance(q.shape[-1], int) or q.shape[-1] < GRANULE:
        return f"its heads have {q.shape[-1]} features"
    if known_le(q.shape[-2], FEWEST_QUERIES - 1):
        return "it has too few queries to repay narrowing its keys"
    # Scores keep 16 bits: keys often share a large offset, which would take up all of a byte.
    format = formats.format_for_floats(context.target, 16, q.shape[-1])
    weighing = formats.format_for_probabilities(context.target, bits)
    scaled = ScaledAttention(**op.attributes(), format=format, weighing=weighing)
    return b.emit(scaled, *node.operands)
