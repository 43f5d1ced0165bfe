"""Mixtures of experts compile whole, and compute only the experts that are chosen."""

import pytest

from tilewright.ir import ops

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow


def compiled(model, **options):
    options = {"fallback": False, **options}
    return torch.compile(model, backend="tilewright", fullgraph=True, dynamic=True, options=options)


@pytest.mark.parametrize("freeze", [False, True])
def test_mixtral(programs, freeze):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 50}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(initializer_range=0.3, **heads, **sizes)
    experts = transformers.MixtralModel(config).eval().layers[0].mlp
    fast = compiled(experts, freeze=freeze)
    for x in torch.randn(2, 3, 16), torch.randn(3, 20, 16), torch.ones(2, 9, 16):
        torch.testing.assert_close(fast(x), experts(x), rtol=1e-4, atol=1e-5)
    assert sum(isinstance(x.op, ops.Loop) for x in programs[0].graph.nodes()) == 2


@torch.no_grad()
def test_frozen_experts_take_the_precision():
    w, x = torch.nn.Parameter(torch.randn(3, 32, 64).bfloat16()), torch.randn(8, 64).bfloat16()
    options = {"backend": "tilewright", "options": {"precision": 8}}
    fast = torch.compile(lambda x, w, ends: torch._grouped_mm(x, w.mT, ends), **options)
    expected = torch.cat([x[:5] @ w[0].T, x[5:] @ w[2].T])
    actual = fast(x, w, torch.tensor([5, 5, 8], dtype=torch.int32))
    assert 4e-3 < (actual - expected).norm() / expected.norm() < 2e-2


def test_a_grouped_product_reads_only_the_groups_that_have_rows(programs):
    x, w = torch.randn(9, 8).bfloat16(), torch.randn(4, 16, 8).bfloat16()
    w[1] = torch.nan
    fast = compiled(lambda x, w, ends: torch._grouped_mm(x, w.mT, ends))
    for ends, owners in ([2, 2, 8, 9], "002222223"), ([0, 0, 0, 9], "3" * 9), ([7] * 4, "0" * 7):
        expected = torch.stack([w[int(i)] @ row for i, row in zip(owners, x, strict=False)])
        actual = fast(x, w, torch.tensor(ends, dtype=torch.int32))
        torch.testing.assert_close(actual[: len(owners)], expected)
