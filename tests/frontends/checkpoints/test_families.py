"""Small random models of each family, as folders and as GGUF files, against Transformers."""

import json
import math
from copy import deepcopy

import numpy as np
import pytest

import tilewright as tw
from tests.checkpoints import CONFIG, first_logits, write_gguf
from tests.support import assert_close

pytestmark = pytest.mark.slow

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
SHORT, LONG = [1.0, 1.5, 2.0], [3.0, 4.0, 5.0]
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 4, "num_hidden_layers": 3}
GEMMA |= {"sliding_window_pattern": 3, "rope_local_base_freq": 50.0}
GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 3.0}

# Each has its configuration as Transformers 4 wrote it, and the keys of its GGUF file.
CASES = {
    "llama": ({"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}, {}),
    "llama3": ({"rope_scaling": LLAMA3}, {}),
    "mistral": (
        {"model_type": "mistral", "sliding_window": 5},
        {".attention.sliding_window": 5},
    ),
    "qwen2": ({"model_type": "qwen2", "sliding_window": 3}, {}),
    "qwen2-window": (
        {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 3}
        | {"max_window_layers": 1},
        None,
    ),
    "qwen3": ({"model_type": "qwen3", "head_dim": 16}, {".attention.key_length": 16}),
    "gemma3": (
        {"model_type": "gemma3_text", **GEMMA},
        {".attention.key_length": 16, ".attention.sliding_window": 4, ".block_count": 3}
        | {".attention.sliding_window_pattern": 3, ".rope.freq_base_swa": 50.0}
        | {".rope.scaling.type": "linear", ".rope.scaling.factor": 8.0}
        | {".final_logit_softcapping": 3.0},
    ),
    "gemma3-scale": ({"model_type": "gemma3_text", **GEMMA, "query_pre_attn_scalar": 5}, None),
    "phi3": (
        {"model_type": "phi3", "pad_token_id": 0, "eos_token_id": 1, "partial_rotary_factor": 0.75}
        | {"rope_scaling": {"type": "longrope", "short_factor": SHORT, "long_factor": LONG}}
        | {"original_max_position_embeddings": 32, "sliding_window": 6},
        {".rope.dimension_count": 6, ".rope.scaling.original_context_length": 32}
        | {".rope.scaling.attn_factor": math.sqrt(1 + math.log(3) / math.log(32))}
        | {".attention.sliding_window": 6},
    ),
}
IDS = np.random.default_rng(0).integers(0, 50, (2, 20))


def randomised(model):
    import torch

    torch.manual_seed(0)
    for parameter in model.requires_grad_(False).eval().parameters():
        parameter.normal_(0.7 * (parameter.ndim == 1), 0.25)
    exact = deepcopy(model).double()  # In f32 it would be as far from the truth as we are.
    return model, exact(input_ids=torch.from_numpy(IDS)).logits.float().numpy()


def as_gguf(path, case, model):
    """What llama.cpp's converter does to the weights."""
    weights = {name: x.numpy() for name, x in model.named_parameters()}
    if case == "gemma3":
        weights = {name: x + name.endswith("norm.weight") for name, x in weights.items()}
    if case == "llama3":
        plain = 500.0 ** -(np.arange(4) / 4)
        weights["rope_freqs.weight"] = np.float32(plain / model.model.rotary_emb.inv_freq.numpy())
    if case == "phi3":
        weights["rope_factors_short.weight"] = np.float32(SHORT)
        weights["rope_factors_long.weight"] = np.float32(LONG)
    architecture = "llama" if case in ("llama3", "mistral") else case
    return write_gguf(path, weights, CASES[case][1], architecture)


@pytest.mark.parametrize("case", CASES)
def test_a_family_gives_the_logits_of_transformers(case, tmp_path):
    transformers = pytest.importorskip("transformers")
    older = json.dumps(CONFIG | {"vocab_size": 50} | CASES[case][0])
    config = transformers.AutoConfig.for_model(**json.loads(older))
    model, expected = randomised(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(tmp_path, max_shard_size="40KB")

    stream = tw.compile(tmp_path).stream()
    parts = [stream.run({"input_ids": x})["logits"] for x in np.split(IDS, [2, 11, 12, 13], 1)]
    assert_close(np.concatenate(parts, 1), expected)

    (tmp_path / "config.json").write_text(older)
    assert_close(first_logits(tmp_path, IDS), expected)
    if CASES[case][1] is not None:
        assert_close(first_logits(as_gguf(tmp_path / "model.gguf", case, model), IDS), expected)


def test_the_text_of_a_gemma_that_also_sees_images(tmp_path):
    transformers = pytest.importorskip("transformers")
    text = {x: y for x, y in (CONFIG | GEMMA).items() if x != "model_type"}
    text |= {"vocab_size": 50, "final_logit_softcapping": None}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    model, expected = randomised(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path)
    assert_close(first_logits(tmp_path, IDS), expected)
