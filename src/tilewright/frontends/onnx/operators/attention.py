"""ONNX's own Attention and RotaryEmbedding, as the raised ops."""

import math

from tilewright.frontends.common.heads import (
    Scores,
    after_past,
    merge_heads,
    rotate,
    split_heads,
)
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.ir.builder import Builder, Operand
from tilewright.ir.composites import Zeroing
from tilewright.ir.dtypes import BOOL, F32
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import maximum


def _apply_mask(b: Builder, scores: Scores, mask: Node) -> None:
    """A mask that is too short hides the keys beyond its end."""
    mask, keys = b.unsqueeze(mask, range(4 - mask.rank)), scores.shape[3]
    missing = maximum(keys - mask.shape[3], 0)
    mask = b.pad(mask, (0, 0, 0, 0), (0, 0, 0, missing), False if mask.dtype == BOOL else -math.inf)
    mask = b.conform(mask, (*mask.shape[:3], keys))
    if mask.dtype == BOOL:
        scores.keep(mask)
    else:
        scores.add(mask)


def _apply_positions(b: Builder, node: OnnxNode, scores: Scores) -> None:
    past, lengths = node.optional(4), node.optional(6)
    before, after = (node.integer(f"{side}_window_size", -1) for side in ("left", "right"))
    expect(min(before, after) >= -1, "a window size is below -1")
    offset: Operand = past.shape[2] if past else 0
    if lengths:
        expect(past is None, "it has both a past and the lengths of a cache")
        lengths = b.unsqueeze(lengths, [1, 2, 3])
        scores.keep_keys(last=b.sub(lengths, 1))
        offset = b.sub(lengths, scores.shape[2])
    scores.keep_window(offset, before, 0 if node.flag("is_causal") else after)


@operator("Attention")
def attention(b: Builder, node: OnnxNode) -> list[Node | None]:
    q, k, v = node[0], node[1], node[2]
    if node[0].rank == 3:
        q = split_heads(b, q, node.integer("q_num_heads"))
        k, v = (split_heads(b, x, node.integer("kv_num_heads")) for x in (k, v))
    expect(bool(node.optional(4)) == bool(node.optional(5)), "it has only half of a past")
    k, v = after_past(b, node.optional(4), k), after_past(b, node.optional(5), v)
    scores = Scores(b, q, k, node.real("scale") if "scale" in node.attributes else None)
    scores.widen(node.dtype("softmax_precision", F32))
    scores.guard = Zeroing.MASKED_ROW

    mode = node.integer("qk_matmul_output_mode", 0)
    expect(mode in range(4), f"attribute 'qk_matmul_output_mode' is {mode}, not 0 to 3")
    wanted = mode if node.wants(3) else None
    shown = scores.tensor() if wanted == 0 else None
    scores.cap(node.real("softcap", 0))
    shown = scores.tensor() if wanted == 1 else shown
    if mask := node.optional(3):
        _apply_mask(b, scores, mask)
    _apply_positions(b, node, scores)
    shown = scores.tensor() if wanted == 2 else scores.probabilities() if wanted == 3 else shown

    y = scores.weigh(v)
    return [merge_heads(b, y) if node[0].rank == 3 else y, k, v, shown and b.cast(shown, q.dtype)]


@operator("RotaryEmbedding")
def rotary_embedding(b: Builder, node: OnnxNode) -> Node:
    x, cos, sin = node[0], node[1], node[2]
    heads = x if x.rank == 4 else split_heads(b, x, node.integer("num_heads"))
    if positions := node.optional(3):
        cos, sin = (b.take(table, positions, 0) for table in (cos, sin))
    size = node.integer("rotary_embedding_dim", 0) or heads.shape[3]
    cos = b.conform(cos, (*cos.shape[:-1], size // 2))
    y = rotate(b, heads, cos, sin, node.flag("interleaved"))
    return y if x.rank == 4 else merge_heads(b, y)
