import json
import zipfile

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_close

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
Dim = torch.export.Dim


def exported(function, *examples, sizes=None, strict=False):
    module = type("Module", (torch.nn.Module,), {"forward": function})()
    return torch.export.export(module, examples, dynamic_shapes=sizes, strict=strict)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4)
        self.register_buffer("shift", torch.randn(2), persistent=False)
        self.scale = torch.randn(2)

    def forward(self, image, power=2):
        y = self.norm(self.conv(image)) * self.scale + self.shift
        return {"maps": y**power, "more": (None, y.sum(), image.shape[0])}


IMAGE = torch.randn(4, 3, 5, 2).to(memory_format=torch.channels_last)


@pytest.fixture(scope="module")
def net():
    return Net().eval()


@pytest.fixture(scope="module")
def program(net):
    return torch.export.export(net, (IMAGE, 3), dynamic_shapes=({0: Dim("n", min=3, max=9)}, None))


@pytest.fixture
def path(program, tmp_path):
    torch.export.save(program, tmp_path / "net.pt2")
    return tmp_path / "net.pt2"


def rewrite(path, suffix, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if name.endswith(suffix) else data)


@pytest.mark.parametrize("kind", ["program", "path"])
def test_names_values_and_ranges(net, kind, request, tmp_path):
    model, x = tw.compile(request.getfixturevalue(kind)), torch.randn(7, 3, 5, 2)
    results, expected = model.run({"image": x.numpy()}), net(x, 3)
    assert list(results) == ["maps", "more_1", "more_2"]
    assert_close(results["maps"], expected["maps"].detach().numpy())
    assert results["more_2"] == 7
    for count, limit in (2, "minimum is 3"), (10, "maximum is 9"):
        with pytest.raises(tw.InputError, match=f"axis 0 of input 'image' is {count}.*{limit}"):
            model(np.zeros((count, 3, 5, 2), np.float32))
    assert all(file.stat().st_size for file in model.export(tmp_path / "c", "net"))


def test_a_model_owns_its_weights_and_the_cache_has_no_old_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    layer, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
    program, pairs = torch.export.export(layer, (x,)), []
    for _ in range(2):
        pairs.append((tw.compile(program), layer(x).detach().numpy()))
        layer.bias.data += 1
    for model, expected in pairs:
        assert_close(model.run({"input": x.numpy()})["output"], expected)


def test_derived_sizes():
    n = Dim("n", max=50)
    examples, sizes = (torch.ones(6), torch.ones(4)), ({0: 2 * n}, {0: n + 1})
    model = tw.compile(exported(lambda _, x, y: x[::2] + y[1:], *examples, sizes=sizes))
    x = np.arange(10, dtype=np.float32)
    assert_close(model(x, x[:6]), x[::2] + x[1:6])
    with pytest.raises(tw.InputError, match="was exported as"):
        model(x, x[:5])


@pytest.mark.parametrize(("saved", "strict"), [(False, False), (True, False), (True, True)])
def test_a_branch_on_a_size_is_checked(saved, strict, tmp_path):
    def forward(_, x):
        return x + 1 if x.shape[0] % 3 else x - 1

    source = exported(forward, torch.ones(4), sizes=({0: Dim.AUTO},), strict=strict)
    if saved:
        torch.export.save(source, source := tmp_path / "m.pt2")
    model = tw.compile(source)
    assert model(np.ones(5, np.float32)).tolist() == [2] * 5
    with pytest.raises(tw.InputError, match="the export assumes"):
        model(np.ones(6, np.float32))


def test_what_is_refused():
    with pytest.raises(tw.Error, match=r"tw\.compile\(torch\.export\.export\("):
        tw.compile(Net())
    with pytest.raises(tw.UnsupportedError, match=r"updates .*running_mean"):
        tw.compile(torch.export.export(Net(), (IMAGE,)))
    with pytest.raises(tw.UnsupportedError, match=r"updates \['x'\]"):
        tw.explain(exported(lambda _, x: x.add_(1) * 2, torch.ones(2)))
    with pytest.raises(tw.UnsupportedError, match="dropout"):
        tw.compile(torch.export.export(torch.nn.Dropout(), (IMAGE,)))


def test_nothing_is_unpickled_and_no_library_is_needed(path, monkeypatch):
    def pickled(data):
        listing = json.loads(data)
        listing["config"]["conv.bias"]["use_pickle"] = True
        return json.dumps(listing)

    monkeypatch.setattr(torch, "load", lambda *x, **y: pytest.fail("it unpickles"))
    result = b'"out_spec": "[1, {\\"type\\": \\"builtins.dict'
    assert result in path.read_bytes()
    rewrite(path, "model.json", lambda x: x.replace(result, result.replace(b"builtins", b"absent")))
    assert tw.compile(path, cache=False).outputs[0].name == "maps"
    rewrite(path, "weights_config.json", pickled)
    with pytest.raises(tw.UnsupportedError, match=r"'conv\.bias' is a pickled object"):
        tw.compile(path)


def test_damaged_files(path, net):
    whole, weight = path.read_bytes(), net.conv.weight.detach().numpy().tobytes()
    for data in b"", whole[: len(whole) // 2], whole.replace(weight, weight[::-1]):
        path.write_bytes(data)
        with pytest.raises(tw.Error, match=r"net\.pt2: it is damaged"):
            tw.compile(path)


def test_what_only_decomposing_assumes_is_checked(tmp_path):
    def forward(_, x):
        return torch.nn.functional.adaptive_max_pool2d(x, (2, 2))[0]

    source = exported(forward, torch.ones(1, 1, 4, 4), sizes=({2: Dim.AUTO},))
    torch.export.save(source, tmp_path / "m.pt2")
    model = tw.compile(tmp_path / "m.pt2")
    x = torch.arange(16.0).reshape(1, 1, 4, 4)
    assert_close(model(x.numpy()), forward(None, x).numpy())
    with pytest.raises(tw.InputError, match="the export assumes"):
        model(np.ones((1, 1, 6, 4), np.float32))


def test_a_file_takes_sizes_of_one(tmp_path):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    sizes = ({0: Dim("batch"), 1: Dim("length")},)
    program = torch.export.export(layer, (torch.randn(2, 5, 16),), dynamic_shapes=sizes)
    torch.export.save(program, tmp_path / "m.pt2")
    model = tw.compile(tmp_path / "m.pt2")
    for x in torch.randn(1, 1, 16), torch.randn(3, 7, 16):
        assert_close(model(x.numpy()), layer(x).detach().numpy())
