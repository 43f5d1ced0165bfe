"""The decoder that a Transformers folder describes in its `config.json`."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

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
from tilewright.frontends.checkpoints.safetensors import read_tensors
from tilewright.frontends.checkpoints.settings import Settings
from tilewright.frontends.checkpoints.weights import Weights
from tilewright.ir.composites import Gelu, Silu
from tilewright.ir.dtypes import Array
from tilewright.ir.graph import expect

_ACTIVATIONS = {"silu": Silu(), "gelu_pytorch_tanh": Gelu(approximate=True)}
_WITH_IMAGES = {"gemma3": "gemma3_text"}
"""Models that hold a decoder of one of the families."""
_NOT_FOR_TEXT = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.|.*\.inv_freq$")
_FULL, _SLIDING = "full_attention", "sliding_attention"


def read_folder(files: Files) -> tuple[Decoder, Weights]:
    family, config = _family_and_config(files.json(files.first))
    config.refuse("use_bidirectional_attention", "attn_logit_softcapping", "per_layer_config")
    for name in filter(config.is_set, ("hidden_act", "hidden_activation")):
        config.choice(name, {x: op for x, op in _ACTIVATIONS.items() if op == family.activation})
    tensors = {
        re.sub(r"(?<![^.])language_model\.", "", name): stored
        for name, stored in read_tensors(files).items()
        if not _NOT_FOR_TEXT.match(name)
    }
    depth, width = config.count("num_hidden_layers"), config.count("hidden_size")
    expect(depth < len(tensors), f"it has {len(tensors)} tensors for {depth} layers")
    heads = config.count("num_attention_heads")
    size = config.count("head_dim", width // heads)
    kinds = _layer_kinds(config, family, depth)
    ropes = {kind: _Rope(config, family, kind, size) for kind in kinds}
    layers = {
        kind: Layer(rope.rotation, config.count("sliding_window") if kind == _SLIDING else None)
        for kind, rope in ropes.items()
    }
    cap = "final_logit_softcapping"
    decoder = Decoder(
        family,
        tuple(layers[kind] for kind in kinds),
        width,
        config.count("intermediate_size"),
        heads,
        config.count("num_key_value_heads", heads),
        size,
        min(rope.context for rope in ropes.values()),
        epsilon=config.positive("rms_norm_eps", 1e-6),
        score_scale=config.positive("query_pre_attn_scalar", size) ** -0.5,
        logit_cap=config.positive(cap) if config.is_set(cap) else None,
        may_tie=config.is_set("tie_word_embeddings"),
    )
    return decoder, Weights(files, tensors, str)


def _family_and_config(values: dict[str, Any]) -> tuple[Family, Settings]:
    outer = Settings(values)
    if inner := _WITH_IMAGES.get(outer.get("model_type", str)):
        values = {"model_type": inner, **outer.get("text_config", dict)}
    family = Settings(values).choice("model_type", FAMILIES)
    outer.refuse("quantization_config")
    for name in map(str, outer.get("architectures", list, [])):
        if not name.endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise UnsupportedError(f"a {name:.80} does not generate text, and is not supported")
    if family.fuses_products:  # Phi-3's first files have other names for LongRoPE.
        scaling = Settings(values).get("rope_scaling", dict, {})
        scaling |= {"type": "longrope"} if scaling.get("type") in ("su", "yarn") else {}
    return replace(family, interleaves_pairs=False), Settings({**family.defaults, **values})


def _layer_kinds(config: Settings, family: Family, depth: int) -> list[str]:
    has_window = family.has_window or config.is_set("use_sliding_window")
    if config.is_set("layer_types"):
        kinds = config.get("layer_types", list)
        expect(len(kinds) == depth, f"its layer_types are for {len(kinds)} layers of {depth}")
        for kind in (x for x in kinds if x not in (_FULL, _SLIDING)):
            raise UnsupportedError(f"a layer of type {kind!r:.80} is not supported")
        return kinds
    if not has_window or not config.is_set("sliding_window"):
        return [_FULL] * depth
    if family.global_period:
        period = config.count("sliding_window_pattern", family.global_period)
        return [_SLIDING if (i + 1) % period else _FULL for i in range(depth)]
    first = config.get("max_window_layers", int, 0)
    return [_SLIDING if i >= first else _FULL for i in range(depth)]


class _Rope:
    """The rotation of one kind of layer, and the context that it serves."""

    def __init__(self, config: Settings, family: Family, kind: str, size: int) -> None:
        self._config, self._own = config, Settings(_rope_parameters(config, family, kind))
        own, self._magnitude = self._own, 1.0
        self.context = config.count("max_position_embeddings")
        part = own.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1))
        expect(part <= 1, f"its partial_rotary_factor is {part}, which is over 1")
        scalings = {
            "default": lambda turns: turns,
            "linear": lambda turns: turns / own.positive("factor"),
            "llama3": self._llama3,
            "longrope": self._longrope,
        }
        scaled = own.choice("rope_type", scalings, own.get("type", str, "default"))
        turns = scaled(frequencies(own.positive("rope_theta"), int(size * part)))
        self.rotation = Rotation(turns, self._magnitude)

    def _original_context(self) -> int:
        name = "original_max_position_embeddings"
        return self._config.count(name, self._own.count(name, self.context))

    def _llama3(self, turns: Array) -> Array:
        """Pairs that turn little within the original context are slowed, and fast ones are not."""
        low, high = (self._own.positive(f"{x}_freq_factor") for x in ("low", "high"))
        cycles = turns * self._original_context() / math.tau
        kept = np.interp(cycles, [low, high], [0, 1])
        return np.asarray(turns * (kept + (1 - kept) / self._own.positive("factor")))

    def _longrope(self, turns: Array) -> Array:
        """Beyond the original context every key would turn otherwise, so that is the limit."""
        factors, original = self._own.get("short_factor", list), self._original_context()
        fits = len(factors) == len(turns) and all(type(x) in (int, float) for x in factors)
        expect(fits, f"its short_factor is not {len(turns)} numbers")
        stretch = max(self._own.positive("factor", self.context / original), 1)
        usual = math.sqrt(1 + math.log(stretch) / math.log(original))
        self._magnitude, self.context = self._own.positive("attention_factor", usual), original
        return np.asarray(turns / factors)


def _rope_parameters(config: Settings, family: Family, kind: str) -> dict[str, Any]:
    """Transformers 5 writes `rope_parameters`, and earlier ones `rope_theta` and `rope_scaling`."""
    parameters = config.get("rope_parameters", dict, {})
    if family.global_period:
        parameters = Settings(parameters).get(kind, dict, {})
        if kind == _SLIDING:
            base = config.positive("rope_local_base_freq", DEFAULT_BASE)
            return {"rope_theta": base, **parameters}
    base = config.positive("rope_theta", DEFAULT_BASE)
    return {"rope_theta": base, **parameters, **config.get("rope_scaling", dict, {})}
