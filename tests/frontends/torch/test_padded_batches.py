"""Padding is skipped in Transformers' families, exported to ONNX or under `torch.compile`."""

import pytest

import tilewright as tw
from tests.support import assert_close

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

WORDS = 20
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "initializer_range": 0.3,
}
SPECIAL = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
FAMILIES = {
    "BertModel": SIZES,
    "XLMRobertaModel": SIZES,
    "MPNetModel": SIZES,
    "ModernBertModel": SIZES | SPECIAL | {"local_attention": 4, "global_attn_every_n_layers": 2},
    "T5EncoderModel": {"vocab_size": WORDS, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2},
    "Qwen3Model": SIZES | {"num_key_value_heads": 1, "head_dim": 16, "use_cache": False},
}
MASK = torch.tensor([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1], [1, 0, 1, 0, 0, 1], [1] * 6])
IDS = torch.arange(24).reshape(4, 6) % 17 + 3
UNKNOWN_PADDING = torch.where(MASK + (torch.arange(6) == 0) > 0, IDS, WORDS)
"""Looking up such a word would be an error."""


def encoder(family):
    torch.manual_seed(0)
    kind = getattr(transformers, family)
    return kind(kind.config_class(**FAMILIES[family])).eval()


class MaskedMean(torch.nn.Module):
    def __init__(self, family):
        super().__init__()
        self.model = encoder(family)

    def forward(self, ids, mask):
        hidden = self.model(input_ids=ids, attention_mask=mask)[0]
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", FAMILIES)
def test_exports(family, tmp_path):
    model, path, names = MaskedMean(family).eval(), tmp_path / "model.onnx", ["ids", "mask"]
    axes = {name: {0: "batch", 1: "length"} for name in names}
    torch.onnx.export(model, (IDS, MASK), path, dynamo=False, input_names=names, dynamic_axes=axes)
    actual = tw.compile(path, cache=False)(UNKNOWN_PADDING.numpy(), MASK.numpy())
    assert_close(actual, model(IDS, MASK).detach().numpy(), 1e-4)


def test_torch_compile_takes_the_option(programs):
    model, options = encoder("BertModel"), {"skip_padding": True, "fallback": False}
    expected = model(IDS, MASK)
    actual = torch.compile(model, backend="tilewright", options=options)(UNKNOWN_PADDING, MASK)
    torch.testing.assert_close(actual[0], expected[0] * MASK[..., None])
    torch.testing.assert_close(actual.pooler_output, expected.pooler_output)
