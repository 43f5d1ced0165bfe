"""What a trace sees of its first inputs must not decide the answers for later ones."""

import math

import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

BACKEND = {"backend": "tilewright", "options": {"fallback": False}}


def assert_follows_eager(function, *cuts, dynamic=False):
    """Each cut makes a call's arguments from a buffer, whose later contents must agree too."""
    fast = torch.compile(function, **BACKEND, fullgraph=True, dynamic=dynamic)
    for cut in cuts:
        ours, theirs = torch.arange(40.0), torch.arange(40.0)
        torch.testing.assert_close(fast(*cut(ours)), function(*cut(theirs)))
        torch.testing.assert_close(ours, theirs)


def windows(*starts):
    return [lambda buffer, i=i: [buffer[i : i + 12].view(3, 4)] for i in starts]


def strided_reads(x):
    absolute = x.as_strided((2, 3), (1, 2), 1), x[1:].as_strided((2,), (9,), 20)[1:]
    relative = x.as_strided((2, 3), (1, 2)), x[2].as_strided((7,), (1,)), absolute[1].T
    nested = absolute[0][1].as_strided((3,), (2,)), (x * 2)[1:].as_strided((3,), (2,), 1)
    views = *absolute, *relative, *nested, x.diagonal(1), x.unfold(1, 2, 2)
    return *views, *(y * 2 for y in views)


@pytest.mark.parametrize("dynamic", [False, True])
def test_strided_views_follow_the_offset_of_each_call(programs, dynamic):
    assert_follows_eager(strided_reads, *windows(4, 0, 9, 21), dynamic=dynamic)
    assert len(programs) == 1 + dynamic  # PyTorch takes an offset of 0 for a special case.


def test_a_strided_view_beyond_the_storage_is_an_error(programs):
    fast = torch.compile(lambda x: x.as_strided((9,), (1,)) * 2, **BACKEND)
    fast(torch.ones(9)[:3])
    with pytest.raises(tw.InputError, match="out of range"):
        fast(torch.ones(3))


@pytest.mark.parametrize("offset", [None, 9])
def test_assignment_to_a_strided_view(interpreted, programs, offset):
    def function(x):
        x.as_strided((2,), (2,), offset).mul_(-1)
        x.diagonal().add_(100)
        return x + 1

    assert_follows_eager(function, *windows(4, 9, 2))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_view_of_an_updated_input(interpreted, programs, dynamic):
    assert_follows_eager(lambda x: x.add_(1)[1 : len(x) - 1], *windows(4, 9), dynamic=dynamic)


def test_an_offset_that_the_trace_loses_is_refused(interpreted, programs):
    def function(x):
        return x.add_(1).as_strided((2,), (1,), 5) * 2

    assert_follows_eager(function, *windows(0))
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="updates part of a storage"):
        assert_follows_eager(function, *windows(0, 4))


@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_that_come_to_overlap(interpreted, programs, dynamic):
    def pair(i, j):
        return lambda buffer: [buffer[i : i + 4], buffer[j : j + 4]]

    cuts = pair(2, 20), pair(2, 3), pair(4, 3), pair(5, 4), pair(3, 3), pair(30, 8)
    assert_follows_eager(lambda x, y: x.add_(1) * y, *cuts, dynamic=dynamic)


def test_disjoint_parts_of_one_buffer_share_their_code(interpreted, programs):
    cuts = [lambda buffer, i=i: [buffer[i : i + 4], buffer[:4]] for i in (4, 8, 30)]
    assert_follows_eager(lambda x, y: x.add_(y) * y, *cuts)
    assert len(programs) == 1


def test_the_default_dtype_and_captured_values_may_change(interpreted, programs):
    captured = {"scale": 2.0, "shift": torch.ones(3)}

    def function(x):
        return x / 3 * captured["scale"] + captured["shift"].long() + torch.tensor(0.1)

    fast, x = torch.compile(function, **BACKEND), torch.arange(3)
    try:
        for dtype in torch.float32, torch.float32, torch.float64:
            torch.set_default_dtype(dtype)
            captured["scale"] += 1.5
            captured["shift"] += 1
            torch.testing.assert_close(fast(x), function(x))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_lazily_negated_input(interpreted, programs):
    assert_follows_eager(lambda x: x * 2, lambda x: [x], lambda x: [torch._neg_view(x)])


@pytest.mark.parametrize("options", [{"fallback": False}, {"fallback": False, "freeze": True}])
def test_inputs_can_still_be_resized(programs, options):
    layer, x, y = torch.nn.PReLU(), torch.ones(3), torch.ones(6, dtype=torch.bfloat16)
    torch.compile(lambda x, y: layer(x) * y, backend="tilewright", options=options)(x, y[::2])
    for tensor in x, y, layer.weight.data:
        assert tensor.resize_(7).shape == (7,)


@pytest.mark.parametrize("source", ["float16", "float32", "float64"])
def test_floats_wrap_as_they_become_integers(programs, source):
    def casts(x):
        dtypes = torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64
        copied = torch.zeros_like(x, dtype=torch.uint8).copy_(x)
        return *map(x.to, dtypes), copied, x[:6].sum(dtype=torch.uint8)

    values = [-3.5, -1.25, -0.5, 0.75, 2.5, 200, 300, -200, 7e4, 3e9 + 3, -1e19, math.inf, math.nan]
    x = torch.tensor(values, dtype=torch.float64).to(getattr(torch, source))
    results = torch.compile(casts, **BACKEND)(x)
    assert results[0][:6].tolist() == [253, 255, 0, 0, 2, 200]
    torch.testing.assert_close(results, casts(x))


def test_unpooling_keeps_channels_last(interpreted, programs):
    image = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    pooled = torch.nn.functional.max_pool2d(image, 2, return_indices=True)
    unpool = torch.nn.MaxUnpool2d(2)
    actual = torch.compile(unpool, **BACKEND)(*pooled)
    torch.testing.assert_close(actual, unpool(*pooled), check_stride=True)
