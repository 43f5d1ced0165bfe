"""What cannot be compiled runs in eager mode, and the program cannot tell."""

import warnings

import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.slow

LOG = []


@torch.library.custom_op("handover::reverse", mutates_args=())
def reverse(x: torch.Tensor) -> torch.Tensor:
    """Its result has other strides than tracing is told."""
    LOG.append(x.stride())
    return torch.from_numpy(x.numpy()[::-1].copy("F"))


@torch.library.custom_op("handover::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.numpy()[...] *= 2


@torch.library.custom_op("handover::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


@torch.library.custom_op("handover::positive_columns", mutates_args=())
def positive_columns(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy()[:, x[0].numpy() > -1].copy("F"))


positive_columns.register_fake(
    lambda x: x.new_empty(len(x), torch.library.get_ctx().new_dynamic_size())
)
reverse.register_fake(lambda x: x.new_empty(x.shape))
positive.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))


def outcome(function, shape):
    """The results, which of them share memory, the input afterwards, and the next random number."""
    torch.manual_seed(1)
    x = torch.randn(shape)
    tensors = [x, *torch.utils._pytree.tree_leaves(function(x))]
    memory = [y.untyped_storage().data_ptr() for y in tensors]
    return tensors, [memory.index(address) for address in memory], torch.rand(1)


def handed_over(function, *shapes, **settings):
    """Compares with eager mode, and gives the one warning."""
    fast = torch.compile(function, backend="tilewright", fullgraph=True, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tw.FallbackWarning)
        for shape in shapes or [(4, 6)]:
            actual, expected = outcome(fast, shape), outcome(function, shape)
            torch.testing.assert_close(actual, expected, check_stride=True, rtol=1e-5, atol=1e-5)
    (warning,) = [x for x in caught if x.category is tw.FallbackWarning]
    return str(warning.message)


def count(programs, name):
    return [sum(x.op.name == name for x in program.graph.nodes()) for program in programs]


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        angles = torch.outer(torch.arange(20.0), torch.tensor([1, 0.1, 0.01, 0.001]))
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))

    def rotated(self, x):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * self.turns[: x.shape[1], None]).flatten(3)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 8)).unbind(2)
        heads = (y.transpose(1, 2) for y in (self.rotated(q), self.rotated(k), v))
        return self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("freeze", [False, True])
def test_rotary_positions_by_complex_numbers(programs, freeze):
    shapes = (2, 5, 16), (3, 9, 16)
    message = handed_over(Rotary(), *shapes, dynamic=True, options={"freeze": freeze})
    assert "view_as_complex" in message and "test_handover.py" in message
    assert count(programs, "input") == ([1, 3] if freeze else [3, 5])


def test_a_custom_operator_sees_eager_strides_between_compiled_parts(interpreted, programs):
    def function(x):
        y = reverse((x * 2).T[::2])
        return y, y[1], y.reshape(-1).sin() + y[:, ::2].sum()

    LOG.clear()
    assert "handover.reverse" in handed_over(function, (4, 6), (5, 8), (6, 10))
    assert LOG[::2] == LOG[1::2] and len(LOG) == 6
    assert len(programs) == 4  # Two parts, for fixed and then for dynamic sizes.


def updates(x):
    y = x + 1
    double_(y[1])
    double_(x[:, 2])
    x[0].lgamma_().add_(1)
    return y, y.T, x[1:], x * y


def random_numbers(x):
    torch.rand(3)
    a, b = torch.randn_like(x.T * 2), torch.randint(9, (4,))
    c = F.dropout(x, 1.0) + F.dropout(x.exp(), 0.4) + torch.empty_like(x).uniform_()
    return x.sigmoid().bernoulli(), a + 1, b, c, x.softmax(1).multinomial(2)


def sizes_from_data(x):
    kept, places = positive(x - 0.1), (x > 0).nonzero()
    return kept.exp() * len(kept), places.float().lgamma().sum() + x.new_ones(len(places) + 1)


def sizes_of_other_tensors(x):
    return (x.flatten() * 2).lgamma().view(x.shape[1], -1) + x.shape[0]


def factorisations(x):
    q, r = torch.linalg.qr(x + 1)
    inverse = torch.complex(x, x.cos()).pinverse()
    return inverse, q, r.mT, (q @ r).flatten(), torch.fft.rfft(x * 2).imag + 1


def a_lowering_that_refuses(x):
    y, mean, _ = torch.native_layer_norm(x * 2, x.shape[1:], None, None, 1e-5)
    return y + mean


def strided(x):
    return (x + 1).digamma().as_strided((2, 2), (1, 3), 2) * x[1].as_strided((2,), (7,))


def branches(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1


def side_effects(x):
    torch.ops.aten._print("a side effect")
    return x.add_(1)[1:], x * 2


PROGRAMS = [updates, random_numbers, sizes_from_data, sizes_of_other_tensors, factorisations]
PROGRAMS += [a_lowering_that_refuses, strided, branches, side_effects]


@pytest.mark.parametrize("function", PROGRAMS)
def test_eager_operators_among_compiled_ones(interpreted, programs, function):
    assert "part of a graph" in handed_over(function, (4, 6), (5, 7), dynamic=True)
    assert programs


def test_other_strides_than_were_traced_where_a_size_depends_on_data(programs):
    assert "positive" in handed_over(lambda x: positive_columns(x).sum(1) + 1)


@pytest.mark.parametrize("unique", [torch.unique, torch.unique_consecutive])
def test_unique_columns_lie_one_after_another(interpreted, programs, unique):
    assert "unique" in handed_over(lambda x: unique(x.round(), dim=1) + 1)


def test_a_result_has_the_gaps_that_were_asked_for(interpreted, programs):
    def spaced(x):
        y = x.new_empty_strided(x.shape, (20, 3))
        y[:2], y[2:] = x[:2] * 2, 1
        return y, y.clone() + 1, x.new_empty_strided((2, 6), (1, 2)).copy_(x[:2])

    assert "gaps" in handed_over(spaced)


def test_a_graph_of_which_nothing_compiles(programs):
    assert "aten.lgamma" in handed_over(lambda x: x.T.lgamma())
    assert not programs


def test_an_operator_that_is_traced_with_the_wrong_rank(programs):
    assert "unique" in handed_over(lambda x: (x[0] > 0).unique_consecutive(dim=-1) + 1)


def test_a_model_that_needs_gradients_gives_them(programs):
    model = nn.Sequential(nn.Linear(6, 3), nn.GELU()).eval()
    with torch.enable_grad():
        assert "torch.no_grad()" in handed_over(model, (4, 6), (5, 6))
        fast, x = torch.compile(model, backend="tilewright"), torch.randn(2, 6)
        gradients = [torch.autograd.grad(f(x).sum(), model[0].weight) for f in (fast, model)]
    torch.testing.assert_close(*gradients)
    assert not programs
    torch.testing.assert_close(fast(x), model(x))
    assert len(programs) == 1


def test_training_layers_update_their_statistics(interpreted, programs):
    ours, theirs = (nn.Sequential(nn.BatchNorm1d(6), nn.Tanh()) for _ in range(2))
    x = torch.randn(4, 6)
    with pytest.warns(tw.FallbackWarning, match=r"eval\(\)"):
        torch.testing.assert_close(torch.compile(ours, backend="tilewright")(x), theirs(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("freeze", [False, True])
def test_a_refusal_after_reading_is_handed_over_too(programs, monkeypatch, freeze):
    def refuse(*_, **__):
        raise tw.UnsupportedError("no kernel fits")

    monkeypatch.setattr("tilewright.integrations.torch_backend.compile_program", refuse)
    assert "no kernel fits" in handed_over(nn.Linear(6, 3), options={"freeze": freeze})
