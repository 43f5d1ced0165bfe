"""`options={"freeze": True}` and `options={"precision": 16}`."""

import gc
import os
import weakref

import numpy as np
import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.slow


def frozen(model, **options):
    options = {"fallback": False, **(options or {"freeze": True})}
    return torch.compile(model, backend="tilewright", options=options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 3), nn.BatchNorm1d(3)
        self.eval()

    def forward(self, x):
        return self.norm(self.linear(x))


@pytest.fixture
def x():
    return torch.linspace(-1, 2, 8).reshape(2, 4)


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({"freeze": True}, 1),
        ({"precision": 16}, 1),
        ({"freeze": False}, 7),
        ({"precision": None}, 7),
        ({"precision": 16, "freeze": False}, 7),
    ],
)
def test_which_options_make_weights_constants(programs, x, options, inputs):
    block = Block()
    fast = frozen(block, **options)
    for _ in range(2):
        torch.testing.assert_close(fast(x), block(x), rtol=2e-3, atol=2e-3)
    assert [len(program.inputs) for program in programs] == [inputs]


def test_precision_reaches_the_compiler(programs, monkeypatch, x):
    from tilewright.integrations import torch_backend

    build, seen = torch_backend.compile_program, []

    def spy(program, **options):
        seen.append(options["precision"])
        return build(program, **options)

    monkeypatch.setattr(torch_backend, "compile_program", spy)
    block = Block()
    for precision in 8, 16:
        frozen(block, precision=precision)(x)
    assert seen == [8, 16]


def test_precision_goes_by_the_paths_of_modules(programs):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleList(nn.Sequential(nn.Linear(64, 32)) for _ in range(2))

        def forward(self, x):
            return [head(x) for head in self.heads]

    net, x = Net(), torch.randn(8, 64)
    results = frozen(net, precision={"heads.1": 8, "of.another.graph": 16})(x)
    wide, narrow = ((a - b).norm() / b.norm() for a, b in zip(results, net(x), strict=True))
    assert wide < 1e-6 and 1e-3 < narrow < 3e-2


def recalibrate(block):
    block.train()(torch.randn(9, 4))
    block.eval()


def edit_in_inference_mode(block):
    with torch.inference_mode():
        block.linear.bias.add_(1)


EDITS = {
    "load": lambda block: block.load_state_dict(Block().state_dict()),
    "assign": lambda block: block.load_state_dict(Block().state_dict(), assign=True),
    "in place": lambda block: block.linear.weight[1].mul_(2),
    "replace": lambda block: setattr(block.linear, "bias", nn.Parameter(torch.randn(3))),
    "round trip": lambda block: block.bfloat16().float(),
    "buffer": lambda block: block.norm.running_var.add_(1),
    "recalibrate": recalibrate,
    "inference mode": edit_in_inference_mode,
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_are_seen(interpreted, programs, x, edit):
    block = Block()
    fast = frozen(block)
    for _ in range(3):
        torch.testing.assert_close(fast(x), block(x))
        EDITS[edit](block)


def test_modules_of_one_class_keep_their_own_weights(interpreted, programs, x):
    blocks = [Block(), Block()]
    compiled = [frozen(block) for block in blocks]
    for i in 0, 1, 0, 1:
        torch.testing.assert_close(compiled[i](x), blocks[i](x))
    assert len(programs) == 2
    for _ in range(5):  # These come and go, and so reuse addresses.
        block = Block()
        torch.testing.assert_close(frozen(block)(x), block(x))


def fused_step(block):
    for parameter in block.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(block.parameters(), lr=0.1, fused=True).step()


UNTRACKED_EDITS = {
    "fused optimizer": fused_step,
    "data": lambda block: block.linear.weight.data[2, 1].add_(1),
    "numpy": lambda block: block.linear.weight.detach().numpy()[1, 3:].__iadd__(1),
}


@pytest.mark.parametrize("edit", UNTRACKED_EDITS)
def test_edits_that_pytorch_does_not_count_are_seen(programs, x, edit):
    block = Block()
    fast = frozen(block)
    fast(x)
    UNTRACKED_EDITS[edit](block)
    torch.testing.assert_close(fast(x), block(x))


@pytest.mark.parametrize("transposed", [False, True])
def test_untracked_edits_to_a_row_or_column_of_a_large_weight_are_seen(
    interpreted, programs, transposed
):
    layer, x = nn.Linear(900, 600, bias=False), torch.ones(1, 900)
    if transposed:
        layer.weight = nn.Parameter(layer.weight.T.contiguous().T)
    fast = frozen(layer)
    fast(x)
    parts = [np.s_[317], np.s_[:, 451], np.s_[:100, 700:], np.s_[0, 0], np.s_[-1, -1]]
    for part in parts:
        layer.weight.data[part] += 1
        for _ in range(2):
            torch.testing.assert_close(fast(x), layer(x), rtol=1e-4, atol=1e-4)
    assert len(programs) == 1 + len(parts)


SPARSE_EDITS = {
    "data": lambda w: w.data[3, 5].add_(1),
    "numpy": lambda w: w.detach().numpy()[400, 17:18].__iadd__(1),
    "swap": lambda w: w.data[7, 2:4].copy_(w.data[7, 2:4].flip(0)),
}


def test_an_untracked_edit_to_one_element_is_seen_by_every_graph(interpreted, programs):
    layer, inputs = nn.Linear(900, 600, bias=False), [torch.randn(900), torch.randn(2, 900)]
    fast, address = frozen(layer), layer.weight.data_ptr()
    for edit in lambda w: None, *SPARSE_EDITS.values(), lambda w: w.data.mul_(1):
        edit(layer.weight)
        for x in inputs:
            torch.testing.assert_close(fast(x), layer(x), rtol=1e-4, atol=1e-4)
    assert len(programs) == 2 * (1 + len(SPARSE_EDITS))
    assert torch._C._is_cow_tensor(layer.weight), "every call would read all of the weights"
    assert layer.weight.data_ptr() == address


@pytest.mark.skipif(not os.path.exists("/proc/self/pagemap"), reason="only Linux shows its pages")
def test_an_untracked_edit_to_a_mapped_file_is_seen_at_once(interpreted, programs, tmp_path):
    """As `from_pretrained` leaves weights. Each edit comes again, to a page that was written."""
    layer, x = nn.Linear(900, 1500, bias=False), torch.randn(900)
    (tmp_path / "weight").write_bytes(bytes(72) + layer.weight.detach().numpy().tobytes())
    mapped = torch.from_file(str(tmp_path / "weight"), False, 18 + 1500 * 900)
    layer.weight = nn.Parameter(mapped[18:].view(1500, 900))
    fast = frozen(layer)
    edits = [
        *SPARSE_EDITS.values(),
        lambda w: w.data[0, 1].add_(1),
        lambda w: w.data[-1, -2].add_(1),
    ]
    for edit in lambda w: None, *edits, *edits, lambda w: w.data[900, 7].mul_(1):
        edit(layer.weight)
        torch.testing.assert_close(fast(x), layer(x), rtol=1e-4, atol=1e-4)
    assert len(programs) == 1 + 2 * len(edits)


def test_an_edit_that_bypasses_pytorch_is_seen_within_a_round_of_calls(interpreted, programs):
    from tilewright.integrations.torch_backend.samples import BLOCK_BYTES

    layer, x = nn.Linear(900, 600, bias=False), torch.ones(1, 900)
    array = layer.weight.detach().numpy().copy()
    layer.weight = nn.Parameter(torch.from_numpy(array))
    fast = frozen(layer)
    fast(x)
    array[500, 5] += 1
    for _ in range(array.nbytes // BLOCK_BYTES):
        fast(x)
    torch.testing.assert_close(fast(x), layer(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(700,), (30, 500), (500, 30), (40, 24, 3, 3), (1, 9, 1)])
def test_a_spread_meets_every_position_of_every_axis(shape):
    from tilewright.integrations.torch_backend.samples import spread

    offsets = spread(shape, torch.empty(shape).stride())
    assert len(offsets) <= max(shape) + 2
    assert [len(set(x)) for x in np.unravel_index(offsets, shape)] == list(shape)


def test_calls_take_turns_at_a_spread_that_is_too_long(interpreted, programs):
    layer, x = nn.Linear(16, 40_000, bias=False), torch.ones(1, 16)
    fast = frozen(layer)
    fast(x)
    layer.weight.data.mul_(2)
    fast(x)
    assert len(programs) == 2
    for row in 1001, 1002:
        layer.weight.data[row] += 1
        for _ in range(3):
            fast(x)
    assert len(programs) == 4


def test_weights_stay_in_the_memory_that_their_owner_gave(programs, x, tmp_path):
    block = Block()
    mapped = np.memmap(tmp_path / "weight", np.float32, "w+", shape=(3, 4))
    block.linear.weight = nn.Parameter(torch.from_numpy(mapped))
    fast = frozen(block, precision=16)
    for value in 1, 2:
        mapped[1] = value
        torch.testing.assert_close(fast(x), block(x), rtol=2e-3, atol=2e-3)
        assert block.linear.weight.data_ptr() == mapped.ctypes.data


def test_a_table_that_is_only_looked_up_is_read_in_place(interpreted, programs):
    model, ids = nn.Sequential(nn.Embedding(9000, 64), nn.Linear(64, 3)), torch.tensor([77])
    fast = frozen(model)
    fast(ids)
    model[0].weight.data[77, 5] += 1
    torch.testing.assert_close(fast(ids), model(ids))
    assert [len(program.inputs) for program in programs] == [2]


def test_weights_made_in_inference_mode_are_narrowed_and_watched(programs):
    with torch.inference_mode():
        layer, x = nn.Linear(128, 64), torch.randn(8, 128)
        fast = frozen(layer, precision=8)
        for _ in range(2):
            assert 1e-4 < (fast(x) - layer(x)).norm() / layer(x).norm() < 3e-2
            layer.load_state_dict(nn.Linear(128, 64).state_dict())
    assert [len(program.inputs) for program in programs] == [1, 1]


@pytest.mark.parametrize("in_place", [False, True])
def test_state_in_a_buffer_does_not_compile_at_every_call(interpreted, programs, x, in_place):
    class Running(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2, 3))

        def forward(self, x):
            y = self.linear(x)
            self.total = self.total.add_(y) if in_place else self.total + y
            return self.total * 1

    model = Running()
    fast = frozen(model)
    for count in range(1, 7):
        torch.testing.assert_close(fast(x), count * model.linear(x))
    assert len(programs) <= 2
    assert len(programs[-1].inputs) == 2


def test_code_is_freed_with_its_module(programs, monkeypatch, x):
    from tilewright.integrations import torch_backend

    build, models = torch_backend.compile_program, []

    def spy(program, **options):
        models.append(weakref.ref(model := build(program, **options)))
        return model

    monkeypatch.setattr(torch_backend, "compile_program", spy)
    first, second = Block(), Block()
    frozen(first)(x), frozen(second)(x)
    programs.clear()
    del second
    gc.collect()
    assert [model() is not None for model in models] == [True, False]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"precison": 16}, "precison"),
        ({"precision": 12}, "12"),
        ({"precision": "16"}, "'16'"),
        ({"freeze": "yes"}, "yes"),
        ({"fallback": 0}, "fallback"),
        (["freeze"], "dict"),
    ],
)
def test_bad_options_are_named(programs, x, options, named):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as caught:
        torch.compile(Block(), backend="tilewright", options=options)(x)
    assert isinstance(caught.value.inner_exception, tw.Error)
    assert named in str(caught.value.inner_exception)
