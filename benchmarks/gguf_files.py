"""GGUF files for the benchmarks, written with the `gguf` package and quantised by llama.cpp.

They need `llama-quantize` on the path. conda-forge's llama.cpp has it.
"""

import json
import subprocess
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.fetch_models import DEFAULT_FOLDER, fetch

BILLION = {
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 15,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e5,
}
"""The size `1B` has random weights. Its widths allow the K types, as SmolLM2-135M's do not."""


def repo_of(size):
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def gguf_file(size, kind):
    """`kind` is one of llama.cpp's, such as Q4_K_M."""

    def make(path):
        if kind == "F16":
            return _write(path, size)
        command = ["llama-quantize", gguf_file(size, "F16"), path, kind, "1"]
        subprocess.run(command, check=True, capture_output=True)

    return fetch(f"smollm2-{size}-{kind}", DEFAULT_FOLDER / "gguf", make, "model.gguf")


def _document(size, name):
    return json.loads(Path(hf_hub_download(repo_of(size), name)).read_text())


def _trained_weights(size):
    import ml_dtypes  # noqa: F401  It lets NumPy take bf16.
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(repo_of(size), "model.safetensors")).items()


def _random_weights(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float16)
    shapes = {
        **dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (width, width)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (keys, width)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (inner, width)),
        "mlp.down_proj": (width, inner),
    }
    yield "model.embed_tokens.weight", np.resize(noise, (config["vocab_size"], width))
    yield "model.norm.weight", np.ones(width)
    for layer in range(config["num_hidden_layers"]):
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield f"model.layers.{layer}.{name}.weight", np.ones(width)
        for name, shape in shapes.items():
            noise = np.roll(noise, 1)
            yield f"model.layers.{layer}.{name}.weight", np.resize(noise, shape)


def _add_tokenizer(writer):
    import gguf

    tokenizer = _document("135M", "tokenizer.json")
    vocabulary, special = tokenizer["model"]["vocab"], {x["id"] for x in tokenizer["added_tokens"]}
    kinds = [gguf.TokenType.NORMAL, gguf.TokenType.CONTROL]
    merges = [x if isinstance(x, str) else " ".join(x) for x in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([kinds[i in special] for i in range(len(vocabulary))])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(vocabulary["<|im_start|>"])
    writer.add_eos_token_id(vocabulary["<|im_end|>"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_document("135M", "tokenizer_config.json")["chat_template"])


def _write(path, size):
    import gguf

    config = BILLION if size == "1B" else _document(size, "config.json")
    writer, head = gguf.GGUFWriter(path, "llama"), config["hidden_size"]
    head //= config["num_attention_heads"]
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(head)
    _add_tokenizer(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, x in _random_weights(config) if size == "1B" else _trained_weights(size):
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and not halves.
            x = x.reshape(-1, 2, head // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        dtype = np.float16 if x.ndim == 2 else np.float32
        writer.add_tensor(names.get_name(name, [".weight"]), x.astype(dtype, copy=False))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
