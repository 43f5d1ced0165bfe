"""The decoder that a GGUF file describes, by the conventions of llama.cpp."""

import re
from dataclasses import replace
from functools import partial

from tilewright.errors import UnsupportedError
from tilewright.frontends.checkpoints.decoder import (
    DEFAULT_BASE,
    FAMILIES,
    Decoder,
    Family,
    Layer,
    Rotation,
    frequencies,
)
from tilewright.frontends.checkpoints.files import Files
from tilewright.frontends.checkpoints.gguf import read_container
from tilewright.frontends.checkpoints.settings import Settings
from tilewright.frontends.checkpoints.weights import Weights
from tilewright.ir.graph import expect

_ARCHITECTURES = {x.architecture: replace(x, norm_offset=0) for x in FAMILIES.values()}

_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_NAMES_WITH_FOUR_NORMS = _NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}

_SCALES_BY_WIDTH = ("gemma3", 62)
"""Gemma 3 27B scales its scores by `width / heads`. Only its depth tells a reader so."""


def read_gguf(files: Files) -> tuple[Decoder, Weights]:
    keys, tensors = read_container(files, texts=False)
    family = Settings(keys).choice("general.architecture", _ARCHITECTURES)
    settings = Settings(keys, f"{family.architecture}.")
    weights = Weights(files, tensors, partial(_name_in_file, family))
    if not settings.get("attention.causal", bool, True):
        raise UnsupportedError("attention that is not causal is not supported")
    depth, width = settings.count("block_count"), settings.count("embedding_length")
    expect(depth < len(weights), f"it has {len(weights)} tensors for {depth} layers")
    heads = settings.count("attention.head_count")
    size = settings.count("attention.key_length", width // heads)
    if settings.count("attention.value_length", size) != size:
        raise UnsupportedError("keys and values of different sizes are not supported")
    rotation, context = _rotation(settings, weights, size)
    scaled_by = width // heads if (family.architecture, depth) == _SCALES_BY_WIDTH else size
    cap = "final_logit_softcapping"
    decoder = Decoder(
        family,
        _layers(settings, family, depth, rotation),
        width,
        settings.count("feed_forward_length"),
        heads,
        settings.count("attention.head_count_kv", heads),
        size,
        context,
        epsilon=settings.positive("attention.layer_norm_rms_epsilon"),
        score_scale=scaled_by**-0.5,
        logit_cap=settings.positive(cap) if settings.is_set(cap) else None,
        may_tie=True,
    )
    for harmless in ("vocab_size", "tensor_data_layout", "rope.scaling.finetuned"):
        settings.is_set(harmless)
    settings.refuse_the_rest()
    return decoder, weights


def _name_in_file(family: Family, name: str) -> str:
    names = _NAMES_WITH_FOUR_NORMS if family.norms_results else _NAMES
    found = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*)\.(weight|bias)", name)
    assert found
    layer, module, kind = found.groups()
    return f"{f'blk.{layer}.' if layer else ''}{names.get(module, module)}.{kind}"


def _rotation(settings: Settings, weights: Weights, size: int) -> tuple[Rotation, int]:
    """And the context that it serves. Tensors hold the scaling of Llama 3, and LongRoPE's."""
    base, context = (
        settings.positive("rope.freq_base", DEFAULT_BASE),
        settings.count("context_length"),
    )
    turns = frequencies(base, settings.count("rope.dimension_count", size))
    kinds = {"none": False, "linear": True, "longrope": False}
    is_linear = settings.choice("rope.scaling.type", kinds, "linear")
    factor = settings.get("rope.scaling.factor", float, settings.get("rope.scale_linear", float, 0))
    original = settings.count("rope.scaling.original_context_length", context)
    if is_linear and factor:
        turns = turns / factor
    if "rope_freqs.weight" in weights:
        turns = turns / weights.vector("rope_freqs.weight", len(turns))
    elif "rope_factors_short.weight" in weights:
        weights.vector("rope_factors_long.weight", len(turns))
        turns, context = turns / weights.vector("rope_factors_short.weight", len(turns)), original
    return Rotation(turns, settings.positive("rope.scaling.attn_factor", 1)), context


def _layers(
    settings: Settings, family: Family, depth: int, rotation: Rotation
) -> tuple[Layer, ...]:
    if not settings.is_set("attention.sliding_window"):
        return (Layer(rotation, None),) * depth
    window = settings.count("attention.sliding_window")
    if not family.global_period:
        return (Layer(rotation, window),) * depth
    base = settings.positive("rope.freq_base_swa", DEFAULT_BASE)
    local = Layer(Rotation(frequencies(base, 2 * len(rotation.frequencies))), window)
    name = "attention.sliding_window_pattern"
    if not isinstance(slides := settings.get(name, object, family.global_period), list):
        period = settings.count(name, family.global_period)
        slides = [(i + 1) % period for i in range(depth)]
    expect(len(slides) == depth, f"its {name} is for {len(slides)} layers of {depth}")
    return tuple(local if x else Layer(rotation, None) for x in slides)
