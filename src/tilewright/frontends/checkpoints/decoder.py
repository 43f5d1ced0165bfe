"""One description of a decoder-only transformer, and the families that it covers."""

from collections.abc import Mapping
from dataclasses import field

import numpy as np

from tilewright.ir.composites import Gelu, Silu, Unary
from tilewright.ir.dtypes import Array
from tilewright.records import record


@record
class Family:
    """What a family's files leave unsaid. The defaults are Llama's."""

    architecture: str
    """Its name in a GGUF file."""
    defaults: Mapping[str, object] = field(default_factory=dict)
    """For what a `config.json` leaves out."""
    activation: Unary = field(default_factory=Silu)
    norms_heads: bool = False
    """Whether each head of Q and K has a norm."""
    norms_results: bool = False
    """Whether attention and the MLP have a norm after them, as well as the one before."""
    norm_offset: float = 0
    """What Transformers adds to a norm's weights. A GGUF file has it added."""
    scales_embedding: bool = False
    fuses_products: bool = False
    """Whether Q, K and V are stored as one matrix, and the MLP's gate and input as another."""
    interleaves_pairs: bool = False
    """Whether a GGUF file has the rows of Q and K permuted, so that rotary pairs are neighbours."""
    has_window: bool = False
    """Whether Transformers heeds `sliding_window`, with no `use_sliding_window`."""
    global_period: int = 0
    """One layer in so many sees all keys. The others have a window, and a rotation of their own."""


_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}

FAMILIES = {
    "llama": Family("llama", {"max_position_embeddings": 2048}, interleaves_pairs=True),
    "mistral": Family(
        "llama",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
        interleaves_pairs=True,
        has_window=True,
    ),
    "qwen2": Family("qwen2", _QWEN),
    "qwen3": Family("qwen3", _QWEN | {"head_dim": 128}, norms_heads=True),
    "gemma3_text": Family(
        "gemma3",
        {
            "max_position_embeddings": 131072,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "rope_theta": 1e6,
            "sliding_window": 4096,
            "tie_word_embeddings": True,
        },
        activation=Gelu(approximate=True),
        norms_heads=True,
        norms_results=True,
        norm_offset=1,
        scales_embedding=True,
        has_window=True,
        global_period=6,
    ),
    "phi3": Family(
        "phi3",
        {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        fuses_products=True,
        has_window=True,
    ),
}
"""By Transformers' `model_type`."""

DEFAULT_BASE = 10000.0


@record(eq=False)
class Rotation:
    """Rotary position embedding (RoPE). It turns elements `i` and `i + pairs` of each head."""

    frequencies: Array
    """For each pair, in radians a token."""
    magnitude: float = 1


def frequencies(base: float, elements: int) -> Array:
    """Before any scaling for long contexts."""
    return np.asarray(base ** -(np.arange(0, elements, 2) / elements))


@record
class Layer:
    rotation: Rotation
    window: int | None
    """How many keys a query sees, its own included."""


@record
class Decoder:
    family: Family
    layers: tuple[Layer, ...]
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    head_size: int
    context: int
    """The most tokens that it can hold."""
    epsilon: float
    score_scale: float
    logit_cap: float | None
    may_tie: bool
    """Whether the embedding stands in for a head that is missing."""
