"""`torch.compile(backend="tilewright")` as its users meet it, running generated code."""

import runpy
from collections import Counter

import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime.model import Model

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.slow


def compiled(model, options=None, **settings):
    options = {"fallback": False, **(options or {})}
    return torch.compile(model, backend="tilewright", options=options, **settings)


def assert_matches(fast, model, *inputs, **named):
    actual, expected = fast(*inputs, **named), model(*inputs, **named)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


def refusal(function, *inputs, **options):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as caught:
        compiled(function, **options)(*inputs)
    assert isinstance(caught.value.inner_exception, tw.UnsupportedError)
    return str(caught.value.inner_exception)


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_encoder_layer(programs, norm_first, activation):
    layer = nn.TransformerEncoderLayer(
        32, 4, 48, activation=activation, batch_first=True, norm_first=norm_first
    ).eval()
    for parameter in layer.parameters():
        parameter += torch.randn_like(parameter) / 10
    fast = compiled(layer, dynamic=True)
    for batch, length in (2, 5), (3, 19):
        assert_matches(fast, layer, torch.randn(batch, length, 32))
    assert len(programs) == 1
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    assert_matches(fast, layer, torch.randn(2, 5, 32), src_key_padding_mask=padding)
    causal = nn.Transformer.generate_square_subsequent_mask(5)
    assert_matches(fast, layer, torch.randn(2, 5, 32), src_mask=causal)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multi_head_attention(programs, need_weights):
    layer, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(2, 5, 16)
    assert_matches(compiled(layer), layer, x, x, x, need_weights=need_weights)


def test_minilm(programs):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    fast = compiled(model, dynamic=True)
    for batch, length in (2, 9), (3, 40):
        ids = torch.randint(1000, 20000, (batch, length))
        mask = (torch.arange(length) < length - 2 * torch.arange(batch)[:, None]).long()
        assert_matches(fast, model, ids, attention_mask=mask)
    assert len(programs) == 1


def test_resnet(programs):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1])
    model = transformers.ResNetForImageClassification(config).eval()
    for name, statistic in model.named_buffers():
        if "running" in name:
            statistic += torch.rand_like(statistic)
    fast = compiled(model, dynamic=True)
    for shape in (2, 3, 40, 48), (4, 3, 57, 44):
        assert_matches(fast, model, torch.randn(shape))


def test_layers_arrive_as_raised_ops(interpreted, programs):
    def layers(x, w):
        x = nn.functional.layer_norm(nn.functional.conv2d(x, w), [4])
        x = nn.functional.scaled_dot_product_attention(x, x, x)
        return nn.functional.silu(nn.functional.gelu(x)).softmax(1)

    compiled(layers)(torch.randn(2, 3, 4, 4), torch.randn(2, 3, 1, 1))
    names = Counter(node.op.name for node in programs[0].graph.nodes())
    assert names >= Counter(["conv", "layer_norm", "attention", "gelu", "silu", "softmax"])


def test_parameters_are_never_stale(programs):
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    fast = compiled(layer)
    fast(x)
    layer.weight.mul_(2)
    layer.bias = nn.Parameter(torch.ones(3))
    assert_matches(fast, layer, x)
    assert len(programs) == 1


LAYOUTS = {
    "contiguous": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 1),
    "sliced": lambda x: x[1:, ::2, 1:4],
    "expanded": lambda x: x[:, :1].expand(-1, 3, -1),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_and_outputs_are_not_copied(programs, monkeypatch, layout, dynamic):
    arrays, run = [], Model.run

    def spy(model, feed):
        results = run(model, feed)
        arrays.extend(x for x in (*feed.values(), *results.values()) if x.ndim)
        return results

    monkeypatch.setattr(Model, "run", spy)
    x = LAYOUTS[layout](torch.randn(4, 5, 6))
    y = compiled(lambda x: x * 2, dynamic=dynamic)(x)
    torch.testing.assert_close(y, x * 2, check_stride=True)
    assert [array.ctypes.data for array in arrays] == [x.data_ptr(), y.data_ptr()]
    assert all(array.flags.c_contiguous for array in arrays)


@pytest.mark.parametrize("dynamic", [False, True])
def test_outputs_share_memory_as_in_eager_mode(programs, dynamic):
    def views(x):
        y = x + 1
        return x[1:].T, y, y[:, 2], x.clone(), x + 1

    x = torch.randn(3, 4)
    results = compiled(views, dynamic=dynamic)(x)
    torch.testing.assert_close(results, views(x), check_stride=True)
    memory = [y.untyped_storage().data_ptr() for y in (x, *results)]
    assert [memory.index(address) for address in memory] == [0, 0, 2, 2, 4, 5]


def test_dropout_that_drops_nothing_gives_its_input(programs):
    x = torch.ones(3)
    compiled(lambda x: nn.functional.dropout(x, training=False).add_(1))(x)
    assert x.tolist() == [2, 2, 2]


def test_linear_under_autocast_and_vmap(interpreted, programs):
    layer, x = nn.Linear(4, 3), torch.randn(2, 5, 4)
    for function in torch.autocast("cpu")(layer), torch.vmap(layer):
        torch.testing.assert_close(compiled(function, fullgraph=True)(x), function(x))


def test_an_input_is_updated_in_place(programs):
    x = torch.ones(3, 4)
    assert compiled(lambda x: x[1].mul_(3).sum())(x) == 12
    assert x.sum(1).tolist() == [4, 12, 4]


def test_numbers_are_inputs_too(programs):
    def function(x, shift, factor):
        return x * factor + shift

    fast = compiled(function, dynamic=True)
    for shift, factor in (3, 0.5), (-7, 2.25):
        assert_matches(fast, function, torch.randn(5), shift, factor)
    assert len(programs) == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_floats_keep_their_type(programs, dtype):
    layer = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)).to(getattr(torch, dtype))
    x = torch.randn(3, 8).to(layer[0].weight.dtype)
    torch.testing.assert_close(compiled(layer)(x), layer(x))


def test_attention_keeps_nan_and_zeroes_a_masked_row(programs):
    q, keep = torch.ones(1, 1, 3, 4), torch.tensor([[True], [False], [True]]).expand(3, 3)
    q[..., 0, 0] = np.nan
    attend = compiled(lambda q, k: nn.functional.scaled_dot_product_attention(q, k, k, keep))
    np.testing.assert_allclose(attend(q, torch.ones_like(q))[0, 0, :, 0], [np.nan, 0, 1], 1e-6)


@pytest.mark.parametrize("index", [-1, 5])
def test_a_bad_index_is_an_error(programs, index):
    with pytest.raises(tw.InputError, match="out of range"):
        compiled(nn.Embedding(5, 4))(torch.tensor([0, index]))


def test_gradients_are_refused(programs):
    with torch.enable_grad():
        assert "torch.no_grad()" in refusal(nn.Linear(4, 3), torch.randn(2, 4))


def test_inference_mode(programs):
    layer = nn.Linear(4, 3)
    with torch.inference_mode():
        assert_matches(compiled(layer), layer, torch.randn(2, 4))


def test_training_layers_are_refused(programs):
    assert "eval()" in refusal(nn.BatchNorm1d(4), torch.randn(3, 4))
    assert "eval()" in refusal(nn.Dropout(), torch.randn(3, 4))


def test_one_error_names_every_unsupported_operator(programs):
    message = refusal(lambda x: x.lgamma() + x.digamma(), torch.rand(3))
    assert all(part in message for part in ("aten.lgamma", "aten.digamma", "test_backend.py"))


def test_other_refusals_name_their_cause(programs):
    assert "complex64" in refusal(lambda x: x * 2, torch.ones(3, dtype=torch.complex64))
    assert "meta" in refusal(lambda x: x * 2, torch.ones(3, device="meta"))
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="takes no mode"):
        torch.compile(lambda x: x * 2, backend="tilewright", mode="max-autotune")(torch.ones(3))


@pytest.mark.parametrize("options", [None, {"freeze": True}])
def test_generate(programs, options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    ids = torch.randint(3, 50, (2, 5))
    mask = (torch.arange(5) >= torch.tensor([[0], [2]])).long()

    def generate():
        how = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
        shown = {"output_logits": True, "return_dict_in_generate": True}
        result = model.generate(ids, attention_mask=mask, **how, **shown)
        return result.sequences, result.logits

    expected = generate()
    model.forward = compiled(model.forward, fullgraph=True, options=options)
    torch.testing.assert_close(generate(), expected)
    assert 2 <= len(programs) <= 3  # The prompt, the first step, and every later step.


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_an_old_pytorch_is_refused_by_its_version(monkeypatch):
    def load(version):
        monkeypatch.setattr(torch, "__version__", version)
        runpy.run_module("tilewright.frontends.torch.compatibility")

    load("2.10.0.dev20251001")
    with pytest.raises(tw.UnsupportedError, match=r"PyTorch 2\.10 or later.* 2\.9\.1"):
        load("2.9.1+cpu")
