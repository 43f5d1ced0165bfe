"""Compile common families of Transformers under `torch.compile`, with no fallback.

python -m benchmarks.torch_families [NAME ...] [--dynamic] [--freeze]

Each model is tiny, has random weights, and is compared with eager mode. A name is a `model_type`.
The exit status is 1 unless all pass.
"""

import argparse
import sys
import warnings
from typing import Any

import torch
import transformers
from torch.utils import _pytree as pytree

from tilewright.integrations.torch_backend import backend

FAMILIES = [
    *("bert", "roberta", "distilbert", "mpnet", "deberta-v2", "modernbert"),
    *("gpt2", "opt", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3"),
    *("mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3"),
    *("t5", "bart", "whisper", "wav2vec2"),
    *("clip", "siglip", "vit", "dinov2", "resnet", "swin", "detr"),
]
SIZES = {
    32: "hidden_size d_model dim n_embd word_embed_proj_dim embedding_size image_size",
    48: "intermediate_size hidden_dim d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim",
    24: "moe_intermediate_size",
    16: "head_dim d_kv v_head_dim kv_lora_rank q_lora_rank embed_dim",
    8: "num_local_experts num_experts n_routed_experts qk_nope_head_dim qk_rope_head_dim",
    4: "patch_size sliding_window local_attention window_size",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_heads "
    "num_decoder_layers num_attention_heads num_key_value_heads n_head n_heads n_group "
    "encoder_attention_heads decoder_attention_heads num_experts_per_tok",
    1: "first_k_dense_replace topk_group pad_token_id bos_token_id decoder_start_token_id",
    99: "eos_token_id",
    100: "vocab_size",
}
"""The settings that take each value, wherever a configuration has them."""

_STAGES = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
SPECIAL = {
    "convnext": {"num_stages": 2, **_STAGES},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "deepseek_v3": {"head_dim": 8},
    "detr": {"backbone_config": transformers.ResNetConfig(**_STAGES), "num_queries": 5},
    "resnet": _STAGES,
    "swin": {"depths": [2, 2], "num_heads": [2, 2]},
    "wav2vec2": {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16},
    "whisper": {"max_source_positions": 20},
}


def shrunk(config: Any) -> dict[str, Any]:
    settings = config.to_dict()
    sizes = {x: size for size, names in SIZES.items() for x in names.split() if x in settings}
    parts = {x: shrunk(getattr(config, x)) for x in config.sub_configs if getattr(config, x, None)}
    return sizes | parts


def inputs_for(model: Any) -> dict[str, Any]:
    ids, mask = torch.randint(2, 99, (2, 9)), torch.arange(9) < torch.tensor([[9], [6]])
    text = {"input_ids": ids, "attention_mask": mask.long()}
    pixels = {"pixel_values": torch.randn(2, 3, 32, 32)}
    kinds = {
        "input_ids": text,
        "pixel_values": pixels,
        "input_features": {"input_features": torch.randn(2, 80, 40)},
        "input_values": {"input_values": torch.randn(2, 3000)},
    }
    inputs = text | pixels if hasattr(model, "vision_model") else kinds[model.main_input_name]
    if model.config.is_encoder_decoder and inputs is not pixels:
        inputs["decoder_input_ids"] = ids[:, :5].clone()
    return inputs


def tensors_of(result: Any) -> list[Any]:
    return [x for x in pytree.tree_leaves(dict(result)) if isinstance(x, torch.Tensor)]


def check(name: str, settings: Any) -> int:
    """Gives the number of graphs that Dynamo made."""
    torch.manual_seed(0)
    torch.compiler.reset()
    kind, graphs = transformers.CONFIG_MAPPING[name], []

    def counting(module: Any, examples: list[Any]) -> Any:
        graphs.append(module)
        return backend(module, examples, {"fallback": False, "freeze": settings.freeze})

    model = transformers.AutoModel.from_config(kind(**shrunk(kind()) | SPECIAL.get(name, {})))
    for parameter in model.eval().parameters():  # Or biases are zero, and experts count for little.
        parameter += torch.randn_like(parameter) / 10
    inputs = inputs_for(model)
    expected = tensors_of(model(**inputs))
    fast = torch.compile(model, backend=counting, dynamic=settings.dynamic)
    torch.testing.assert_close(tensors_of(fast(**inputs)), expected, rtol=1e-4, atol=1e-4)
    assert graphs, "Dynamo traced nothing"
    return len(graphs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=FAMILIES)
    parser.add_argument("--dynamic", action="store_true", help="trace with symbolic sizes")
    parser.add_argument("--freeze", action="store_true")
    settings = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    passed = 0
    for name in settings.names:
        try:
            print(f"{name}: passed, in {check(name, settings)} graph(s)", flush=True)
            passed += 1
        except Exception as error:
            print(
                f"{name}: {type(error).__name__}: {' '.join(str(error).split()):.600}", flush=True
            )
    print(f"\nTransformers {transformers.__version__}: {passed} of {len(settings.names)} passed")
    return int(passed < len(settings.names))


if __name__ == "__main__":
    sys.exit(main())
