"""Scaled blocks in NumPy: how floats are narrowed to the words of a format.

Within this file a block's values lie along the last axis but one, as a matrix of weights has them.
"""

import numpy as np

from tilewright.ir.dtypes import F32, F64, FLOATS, I32, U8, U16, U32, Array
from tilewright.ir.formats import Limits, NumberFormat
from tilewright.ir.formats.codings import packed, unpacked
from tilewright.ir.formats.rotation import rotate_left, rotate_right

SMALLEST_SCALE = float(np.finfo(F32).smallest_normal)
"""Its reciprocal is finite. Only a block of zeros has less, and that is 0."""


def encode_left(format: NumberFormat, x: Array) -> Array:
    """`[..., k]` floats as `[..., words]`."""
    blocks = _cut(x[..., None], format.block, format.coding.group)
    if format.rotation:
        blocks = rotate_left(blocks[..., 0], format.rotation)[..., None]
    blocks = blocks[..., _left_places(format), :]
    scales = _least_scales(blocks, format.limits[0])
    values = _divided(blocks, scales)
    header = [scales.view(U32)]
    if format.left not in FLOATS:
        values = np.rint(values).astype(I32)
    if format.zero:
        sums = _halves(values).sum((-4, -2)) if format.halves else values.sum(-2, keepdims=True)
        fields = (format.bias - format.zero * sums).astype(U16 if format.halves else U32)
        header.append(packed(fields, 8 * fields.itemsize))
    if format.coding.offset:
        header.append((values.sum(-2, keepdims=True).astype(F32) * scales).view(U32))
    payload = values.astype(format.left).view(f"u{format.left.itemsize}")
    words = np.concatenate([*header, packed(payload, 8 * payload.itemsize)], -2)
    return words.reshape(*x.shape[:-1], words.shape[-3] * words.shape[-2])


def decode_left(format: NumberFormat, words: Array) -> Array:
    """They stay rotated, as B's are."""
    blocks = _cut(words[..., None], format.left_words)
    fields = unpacked(blocks[..., format.left_header :, :], 8 * format.left.itemsize)
    values = fields.astype(f"u{format.left.itemsize}").view(format.left).astype(F64)
    x = values[..., np.argsort(_left_places(format)), :] * blocks[..., :1, :].view(F32)
    return np.asarray(x.reshape(*words.shape[:-1], x.shape[-3] * x.shape[-2]))


def encode_right(format: NumberFormat, weights: Array, importance: Array | None = None) -> Array:
    """Finite `[..., k, n]` floats as `[..., groups, words, n]`.

    `importance` is `[k]`: what the square of an error in each row counts for.
    """
    coding = format.coding
    blocks = _cut(weights, coding.block, coding.group)
    if format.rotation:
        blocks = rotate_right(blocks, format.rotation)
    if coding.bits < 8:
        counts = np.ones(weights.shape[-2], F32) if importance is None else importance
        values, scales = _fitted(
            blocks, coding.bits, _cut(counts[:, None], coding.block, coding.group)
        )
    else:
        scales = _least_scales(blocks, format.limits[1])
        values = _divided(blocks, scales)
    if coding.native in FLOATS:
        codes = values.astype(coding.native).view(U16)
    else:
        codes = (np.rint(values).astype(I32) + coding.zero).astype(U16 if coding.bits > 8 else U8)
    (field,), scales = coding.scale, scales.view(U32)
    if field.kind == "bf16":
        scales = scales + 0x8000 >> 16
    scales = scales >> field.spare << field.spare
    *batch, count, _, columns = codes.shape
    groups = (*batch, count // coding.group)
    scales = scales.reshape(*groups, coding.group, columns)
    return coding.join(codes.reshape(*groups, coding.span, columns), {field.name: scales})


def _cut(x: Array, block: int, group: int = 1) -> Array:
    """`[..., k, n]` as `[..., blocks, block, n]`, padded with 0 to whole groups of blocks."""
    if spare := -x.shape[-2] % (block * group):
        x = np.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, spare), (0, 0)])
    return np.ascontiguousarray(x).reshape(*x.shape[:-2], x.shape[-2] // block, block, x.shape[-1])


def _halves(blocks: Array) -> Array:
    """With the axes `[..., word, half, place in a pair, n]`."""
    return blocks.reshape(*blocks.shape[:-2], blocks.shape[-2] // 4, 2, 2, blocks.shape[-1])


def _left_places(format: NumberFormat) -> Array:
    order = format.left_order
    return np.asarray(np.arange(format.block).reshape(-1, len(order))[:, order].ravel())


def _least_scales(blocks: Array, limits: Limits) -> Array:
    largest = np.abs(blocks).max(-2, keepdims=True)
    scales = largest / F32.type(limits.largest)
    if limits.by_pairs:
        pairs = blocks[..., ::2, :] / limits.largest + blocks[..., 1::2, :] / limits.largest
        scales = np.maximum(scales, np.abs(pairs).max(-2, keepdims=True))
    if limits.norm < np.inf:
        # Squares of what is at most 1 cannot overflow, and those that underflow do not matter.
        unit = np.maximum(largest, SMALLEST_SCALE)
        squares = np.square(blocks / unit)
        sums = _halves(squares).sum((-4, -2)) if limits.by_halves else squares.sum(-2)[..., None, :]
        norms = np.sqrt(sums.max(-2, keepdims=True))
        scales = np.maximum(scales, norms / F32.type(limits.norm) * unit)
    usable = np.where(largest == 0, 0, np.maximum(scales, SMALLEST_SCALE))
    return np.where(np.isfinite(largest), usable, np.nan).astype(F32)


def _divided(blocks: Array, scales: Array) -> Array:
    return np.asarray(blocks * (1 / np.where(np.abs(scales) >= SMALLEST_SCALE, scales, np.inf)))


def _fitted(blocks: Array, bits: int, importance: Array) -> tuple[Array, Array]:
    """With so few values, the best of some scales is worth looking for.

    The sign of a scale gives the extreme element the longer, negative side of the range. Each
    candidate's values then get the scale that fits them best, by weighted least squares.
    """
    half, high, low = 1 << bits - 1, blocks.max(-2, keepdims=True), blocks.min(-2, keepdims=True)
    extreme = np.where(high > -low, high, low)
    units = _divided(blocks, -extreme)
    best_fit, best_reach = np.zeros_like(extreme), np.full_like(extreme, half)

    counts = importance.swapaxes(-1, -2)

    def fit(reach: Array | float) -> tuple[Array, Array, Array]:
        values = units * reach
        np.clip(np.rint(values, out=values), -half, half - 1, out=values)
        along, norm = (counts @ (values * x) for x in (units, values))
        return values, along, np.maximum(norm, SMALLEST_SCALE)

    for reach in (half - 1.0, half - 0.5, half + 0.0, half + 0.4, half + 0.8):
        _, along, norm = fit(reach)
        best_reach[along * along / norm > best_fit] = reach
        best_fit = np.maximum(best_fit, along * along / norm)
    values, along, norm = fit(best_reach)
    return values, -extreme * along / norm
