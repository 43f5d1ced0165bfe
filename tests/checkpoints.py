"""Small random language models as folders and GGUF files, and a NumPy decoder to judge them by."""

import json

import gguf
import ml_dtypes
import numpy as np

from tilewright.frontends import read
from tilewright.ir.interpreter import interpret

CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 96,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": True,
}
_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int8": "I8"}


def llama_weights(vocabulary=50, seed=0, width=32):
    """Every value is exact in f16 and in bf16."""
    shapes = {"model.embed_tokens": (vocabulary, width), "model.norm": (width,)}
    layer = {"self_attn.q_proj": (32, width), "self_attn.k_proj": (16, width)}
    layer |= {"self_attn.v_proj": (16, width), "self_attn.o_proj": (width, 32)}
    layer |= {"mlp.gate_proj": (64, width), "mlp.up_proj": (64, width)}
    layer |= {"mlp.down_proj": (width, 64)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes |= {f"model.layers.{i}.{name}": x for i in range(2) for name, x in layer.items()}
    rng = np.random.default_rng(seed)
    return {
        f"{name}.weight": (rng.integers(-50, 50, x) / 128 + (len(x) == 1)).astype(np.float32)
        for name, x in shapes.items()
    }


def llama_logits(weights, ids, window=None):
    """For one sequence, in f64, with a complex number for each rotary pair."""
    w = {name.removeprefix("model."): x.astype(np.float64) for name, x in weights.items()}
    place = np.arange(len(ids))
    turns = np.exp(1j * place[:, None, None] * 500.0 ** -(np.arange(4) / 4))
    distance = place[:, None] - place

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T

    x = w["embed_tokens.weight"][ids]
    for at in ("layers.0.", "layers.1."):
        y = norm(x, at + "input_layernorm")
        q, k, v = (linear(y, f"{at}self_attn.{p}_proj").reshape(len(ids), -1, 8) for p in "qkv")
        q, k = ((z[..., :4] + 1j * z[..., 4:]) * turns for z in (q, k))
        scores = np.einsum("qhd,khd->hqk", q, k.repeat(2, 1).conj()).real / np.sqrt(8)
        p = np.exp(scores) * ((distance >= 0) & (distance < (window or len(ids))))
        y = np.einsum("hqk,khd->qhd", p / p.sum(-1, keepdims=True), v.repeat(2, 1))
        x = x + linear(y.reshape(len(ids), -1), at + "self_attn.o_proj")
        y = norm(x, at + "post_attention_layernorm")
        gate, up = linear(y, at + "mlp.gate_proj"), linear(y, at + "mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, at + "mlp.down_proj")
    return linear(norm(x, "norm"), "lm_head" if "lm_head.weight" in w else "embed_tokens")


def first_logits(source, ids):
    """From the interpreter, with empty caches."""
    program = read(source)
    _, *caches = program.inputs.items()
    empty = {name: np.zeros((len(ids), x.shape[1], 0, x.shape[3]), x.dtype) for name, x in caches}
    return interpret(program, {"input_ids": ids, **empty})["logits"]


def write_safetensors(path, tensors):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, x in tensors.items():
        place = [end, end := end + x.nbytes]
        header[name] = {"dtype": _DTYPES[x.dtype.name], "shape": x.shape, "data_offsets": place}
    text = json.dumps(header).encode()
    data = b"".join(x.tobytes() for x in tensors.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_folder(folder, weights, shards=1, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    homes = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(weights)}
    if shards == 1:
        homes = dict.fromkeys(weights, "model.safetensors")
    else:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    for home in set(homes.values()):
        write_safetensors(folder / home, {x: weights[x] for x in weights if homes[x] == home})
    return folder


def write_gguf(path, weights, keys=(), architecture="llama", **splitting):
    """With llama.cpp's own writer and names. `keys` that begin with a dot are the family's."""
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    usual = {".block_count": 2, ".embedding_length": 32, ".feed_forward_length": 64}
    usual |= {".attention.head_count": 4, ".attention.head_count_kv": 2, ".context_length": 96}
    usual |= {".attention.layer_norm_rms_epsilon": 1e-5, ".rope.freq_base": 500.0}
    for key, value in (usual | dict(keys)).items():
        kind = gguf.GGUFValueType.get_type(value)
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else kind
        writer.add_key_value(architecture * key.startswith(".") + key, value, kind)
    known = {name: x for x, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], 8)
    for name, x in weights.items():
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            x = x.reshape(-1, 2, 4, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
        name = names.get_name(name, (".weight", ".bias")) or name
        if x.dtype == ml_dtypes.bfloat16:
            writer.add_tensor(name, x.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, x)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
