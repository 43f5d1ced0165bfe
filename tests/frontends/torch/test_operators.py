"""Each family of operators against eager mode, with symbolic sizes and at two shapes."""

import math

import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.slow

BACKEND = {"backend": "tilewright", "options": {"fallback": False}}

SPECIAL = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.1, 2.5, -2.5, math.inf, -math.inf, math.nan])


def ints(x):
    return (x * 5).long()


def unary(x):
    names = "abs neg floor ceil round trunc frac sign sqrt rsqrt reciprocal exp exp2 expm1 log log2"
    names += " log10 log1p sigmoid erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
    return [getattr(torch, name)(x) for name in names.split()]


def activations(x):
    names = "relu relu6 gelu silu mish elu selu celu leaky_relu hardtanh hardswish hardsigmoid"
    results = [getattr(F, name)(x) for name in (names + " softplus logsigmoid").split()]
    return *results, F.gelu(x, approximate="tanh"), F.glu(torch.cat([x, x], 1), 1)


def special_values(x):
    y, z = SPECIAL, SPECIAL[:, None]
    tests = y.isnan(), y.isinf(), y.isfinite(), y == z, y != z, y >= z
    pairs = y.fmax(z), y.fmin(z), y.copysign(z)
    return *tests, *pairs, y**0.5, y.sign(), y.nan_to_num(), y.atan2(z), y // z, y % z, y.maximum(z)


def promotion(x):
    i, small = ints(x), ints(x).to(torch.uint8)
    mixed = (
        i / 2,
        i + 0.5,
        i < 0.5,
        i.sqrt(),
        i.int() * torch.tensor(3),
        2 - x,
        2**x,
        x.double() + x,
    )
    flags = (x > 0) + (x > 1), (x > 0) * (x < 1), (x > 0) > (x > 1), x.logical_xor(i), ~(x > 0)
    return *mixed, *flags, small - 3, small * 100, i.floor(), x.add(i, alpha=2), x.clamp(max=i)


def integers(x):
    i = ints(x)
    quotients = i // 3, i // -3, i % 3, i % -3, i.fmod(3), i.div(3, rounding_mode="trunc")
    return *quotients, i & 6, i | 1, i ^ 3, i << 2, i >> 1, i**2, x.view(torch.int32), i.sign()


def sizes_as_numbers(x):
    n = x.shape[-1]
    ranges = (
        torch.arange(n),
        torch.arange(1, n, 2),
        torch.arange(0, 1, 0.25),
        torch.linspace(0, 1, n),
    )
    filled = torch.full((n, 2), n), torch.eye(n), x.new_ones(n // 2), torch.zeros_like(x)
    return *ranges, *filled, x * n, x / math.sqrt(n), x * n**-0.5, x < n / 9, n * 2, x[..., n // 2]


def views(x):
    results = [x.flatten(1), x.permute(2, 0, 3, 1), x[:, 1:, ::2, -3:], x[1, :, -1], x[:, 9:]]
    results += [x[..., :-1], x[..., -99:99], x[:, None].expand(-1, 2, -1, -1, -1), x.flip(1, 3)]
    results += [x.repeat(2, 1, 2, 1, 1), *x.chunk(2, 1), *x.split([1, 3], 1), *x.unbind(1)]
    results += [x.roll(2, 3), x.triu(1), x.diagonal(0, 2, 3), x.unfold(3, 3, 2), x[:1].squeeze()]
    results += [F.pixel_shuffle(x, 2), x.repeat_interleave(2, 1), x.as_strided((2, 3), (1, 2), 1)]
    return [y + 1 for y in results]


def joins_and_pads(x):
    pads = [F.pad(x, (1, 2, 2, 0), mode) for mode in ("reflect", "replicate", "circular")]
    joins = torch.cat([x, ints(x), torch.empty(0)], -1), torch.stack([x, -x], 2)
    return *pads, *joins, F.pad(x, (1, -2, 0, 3), value=7.0)


def assignments(x):
    y = x.clone()
    y[:, 1] = 3
    y[..., 1:3] += x[..., :2]
    y[:, :, ::2] *= 2
    y[x > 1] = -1
    y[:, torch.tensor([3, 0])] = x[:, :2]
    return y, x.masked_fill(x < 0, -math.inf), x.masked_scatter(x > 0, -x), torch.where(x > 0, x, 0)


def gathers(x):
    i, order = torch.tensor([[1, 0], [-1, 1]]), x.argsort(2)
    subscripts = x[i], x[:, i], x[:, i, i[0]], x[i, :, i], x[..., i[1]]
    lookups = F.embedding(order, x[0, 0]), x.index_select(3, i[0]), F.one_hot(i[0], 3)
    return *subscripts, *lookups, x.gather(2, order[:, :2])


def scatters(x):
    i = ints(x).abs()[:, :3] % 4
    results = [x.scatter(2, x.argsort(2), -x), x.scatter(1, i, 2.0), x.scatter_add(1, i, x)]
    for how in ("prod", "mean", "amax"):
        results += [x.scatter_reduce(1, i, x, how, include_self=own) for own in (True, False)]
    results += [(x > 0).scatter_reduce(1, i, x < 1, how) for how in ("sum", "prod")]
    return *results, x.index_add(1, torch.tensor([1, 1]), x[:, :2])


def data_dependent_sizes(x):
    count = (x > 0).sum().item()
    return (x > 1).nonzero(), x[x > 0] * 2, x.new_ones(count), x * x.max().item()


def reductions(x):
    totals = x.sum(), x.sum((1, 3), True), (x > 0).sum(1), x.mean(), x.mean(-1), x.prod(1)
    extremes = x.max(), *x.max(1), *x.min(2, True), x.amin((0, 2)), x.argmax(), ints(x).argmin(1)
    spreads = x.var(1), x.std(), *torch.var_mean(x, (2, 3), correction=0), x.logsumexp(2)
    norms = x.norm(), x.norm(1, 1), x.norm(3, 2), x.norm(math.inf, 3), F.normalize(x)
    scans = x.cumsum(2), (x > 0).cumsum(-1), x.cumprod(1), *x.topk(2), *x.sort(1, True)
    return *totals, *extremes, *spreads, *norms, *scans, (x > 1).any(1), (x > -2).all()


def scalars(x):
    y = x.mean()
    return y.sum(0), y.softmax(0), y.cumsum(0), y.argmax(), *y.max(0), *y.sort(), y.flip(0)


def products(x):
    m, v = x[0, 0], x[0, 0, 0]
    batched = (
        x @ x.mT,
        torch.einsum("abij,acij->abc", x, x),
        torch.baddbmm(m[:, 0], x[0], x[1].mT),
    )
    return (
        *batched,
        m @ v,
        v @ v,
        m[:, 0].addmv(m, v),
        F.linear(x, m, m[:, 0]),
        torch.addmm(v, m.T, m, beta=2, alpha=3),
    )


def norms(x):
    w, c = x[0, 0], x[0, :, 0, 0]
    layers = (
        F.layer_norm(x, w.shape, w, -w),
        F.layer_norm(x, w.shape[1:]),
        F.rms_norm(x, w.shape, w),
    )
    channels = F.group_norm(x, 2, c, -c), F.instance_norm(x), F.batch_norm(x, c, c.exp(), c, -c)
    return *layers, *channels, x.softmax(1), x.log_softmax(-1)


def attention(x):
    attend, k = F.scaled_dot_product_attention, x[:, :, 1:] * 2
    keep = (x @ k.mT)[:, :1] > 1
    keep[:, :, 0] = False
    masked = attend(x, k, -k, keep), attend(x, k, -k, x[0, 0] @ k[0, 0].T, scale=0.3)
    shared = attend(x, k[:, :2], k[:, 2:], keep, enable_gqa=True)
    other_shapes = attend(x[0], k[0], k[1]), attend(x, k, k[..., :2], keep)
    return *masked, shared, *other_shapes, attend(x, k, -k, is_causal=True)


def convolutions(x):
    w = torch.arange(72.0).sin().reshape(4, 2, 3, 3)
    plain = F.conv2d(x, w, w[:, 0, 0, 0], 2, 1, groups=2), F.conv2d(x[:, :2], w, None, 1, "same", 2)
    ranks = F.conv1d(x[:, :2, 0], w[..., 0]), F.conv3d(x[:, None], w[:, None])
    grown = F.conv_transpose2d(x, w, None, (2, 3), (1, 3), 1, groups=2)
    return *plain, *ranks, grown, F.conv_transpose1d(x[:, :, 0], w[..., 0], dilation=2)


def pools(x):
    peaks = *F.max_pool2d(x, 3, 2, 1, return_indices=True), F.max_pool2d(x[0], 2, ceil_mode=True)
    means = [
        F.avg_pool2d(x, 3, 2, 1, up, padded) for up in (False, True) for padded in (False, True)
    ]
    ranks = F.max_pool1d(x[0], 2, 1, dilation=2), F.max_pool3d(x, 2), F.avg_pool3d(x[:, None], 2)
    return *peaks, *means, *ranks, F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (3, 2))


def resizes(x):
    doubled = [F.interpolate(x, scale_factor=2.0, mode=mode) for mode in ("nearest", "bilinear")]
    sized = F.interpolate(x, (4, 9), mode="bilinear", align_corners=True), F.interpolate(x, (9, 4))
    return *doubled, *sized, F.interpolate(x, scale_factor=1.5)


def bits(x):
    narrow = x.view(torch.uint8) + 1, x.double().view(torch.int16) + 1
    wide = ints(x).short().repeat(1, 1, 1, 4).view(torch.int64) + 1
    return *narrow, wide, x.ldexp(ints(x)), x.ldexp(x)


def measures(x):
    ladder, distances = x.sort(-1).values, [torch.cdist(x, x * 2, p) for p in (1, 2, math.inf)]
    places = torch.searchsorted(ladder, x), torch.searchsorted(ladder[0, 0, 0], x, right=True)
    return *distances, *places, *x.kthvalue(2), x.hypot(x + 1), SPECIAL.signbit()


def antialiased(x):
    how = [{"size": (3, 13)}, {"size": (5, 2)}, {"scale_factor": (0.45, 1.1)}]
    how += [{"size": (2, 9), "align_corners": True}, {"size": (1, 4), "align_corners": True}]
    modes = "bilinear", "bicubic"
    return [F.interpolate(x, mode=mode, antialias=True, **y) for mode in modes for y in how]


def histograms(x):
    ids = torch.arange(-1.0, 62)
    return (
        x.histc(7, -1, 2),
        SPECIAL.histc(4, -1, 1),
        ids.histc(60, 0, 59),
        x.double().histc(1, 0, 1),
    )


FAMILIES = [
    antialiased,
    histograms,
    bits,
    measures,
    *(unary, activations, special_values, promotion, integers, sizes_as_numbers, views),
    *(joins_and_pads, assignments, gathers, scatters, data_dependent_sizes, reductions, scalars),
    *(products, norms, attention, convolutions, pools, resizes),
]


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_eager(family, programs):
    compiled = torch.compile(family, **BACKEND, fullgraph=True, dynamic=True)
    for shape in [(2, 4, 5, 7), (3, 4, 7, 11)]:
        x = torch.randn(shape) + 0.3
        torch.testing.assert_close(compiled(x), family(x), equal_nan=True, rtol=1e-5, atol=1e-5)
    assert programs


def test_sizes_are_divided_by_negative_numbers(programs):
    def ranges(start, end, step):
        return torch.arange(start, end, step), torch.tensor([1]) * (end // step + 9 * (end % step))

    compiled = torch.compile(ranges, **BACKEND, fullgraph=True, dynamic=True)
    for arguments in (40, -7, -3), (9, 5, -2), (4, 4, -1), (-9, 70, 4):
        torch.testing.assert_close(compiled(*arguments), ranges(*arguments))


def test_a_histogram_whose_range_varies_may_be_given_none(interpreted, programs):
    x = torch.randn(20)
    compiled = torch.compile(lambda *ends: x.histc(5, *ends), backend="tilewright", dynamic=True)
    with pytest.warns(tw.FallbackWarning, match="fixed range"):
        torch.testing.assert_close(compiled(0, 0), x.histc(5))


def test_ties_give_positions_of_the_right_values(interpreted, programs):
    def best(x):
        return x.topk(3, 1), x.kthvalue(2, 1, keepdim=True)

    x = torch.randint(4, (5, 10, 5))
    for ours, theirs in zip(torch.compile(best, **BACKEND)(x), best(x), strict=True):
        assert ours.values.equal(theirs.values) and x.gather(1, ours.indices).equal(theirs.values)


def test_evenly_spaced_integers_are_rounded_by_eager_mode(interpreted, programs):
    def fixed(x):
        cases = (4.3, 1, 50), (0, 2**25 + 3, 4), *((-9, n, 23) for n in range(-20, 50, 3))
        return [x + torch.linspace(*case, dtype=torch.int64) for case in cases]

    def up_to(end):
        return torch.linspace(0, end, 12, dtype=torch.int64) + 1

    x, end = torch.tensor(1), torch.tensor(99.9)
    torch.testing.assert_close(torch.compile(fixed, **BACKEND)(x), fixed(x))
    with pytest.warns(tw.FallbackWarning, match="linspace"):
        torch.testing.assert_close(torch.compile(up_to, backend="tilewright")(end), up_to(end))


def test_a_transposed_convolution_follows_a_window_that_changes(programs):
    def grow(x, w, bias):
        return F.conv_transpose2d(x, w, bias, (2, 3), 1, (1, 0), dilation=(2, 1)) + 1

    compiled = torch.compile(grow, **BACKEND, fullgraph=True, dynamic=True)
    for window in [(3, 2), (5, 4), (2, 2)]:
        operands = torch.randn(2, 4, 5, 7), torch.randn(4, 3, *window), torch.randn(3)
        torch.testing.assert_close(compiled(*operands), grow(*operands), rtol=1e-5, atol=1e-5)
    assert programs


@pytest.mark.parametrize("options", [{"bidirectional": True, "batch_first": True}, {"bias": False}])
def test_an_lstm_traced_whole(programs, options):
    layer = torch.nn.LSTM(6, 5, 2, **options).eval().requires_grad_(False)
    with torch._dynamo.config.patch(allow_rnn=True), torch.no_grad():
        compiled, x = (
            torch.compile(layer, **BACKEND, fullgraph=True),
            torch.randn(3, 7, 6),
        )
        torch.testing.assert_close(compiled(x), layer(x), rtol=1e-5, atol=1e-5)
    assert len(programs) == 1
