import json
import re
import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.frontends.onnx.support import data, parse, single, weights
from tests.onnx_models import attention_model
from tests.support import assert_close
from tilewright.cli import main

SHAPE = "--shape q=1x2x5x8"


@pytest.fixture
def tilewright(tmp_path, monkeypatch, capsys):
    """Runs a command line beside m.onnx and in.npz, and gives its output or its error."""
    monkeypatch.chdir(tmp_path)
    onnx.save(attention_model(), "m.onnx")
    np.savez(
        "in.npz",
        **dict(
            zip("qkv", np.random.default_rng(0).random((3, 2, 2, 7, 8), np.float32), strict=True)
        ),
    )

    def run(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["tilewright", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        assert bool(ending.value.code) == fails, ending.value.code
        return ending.value.code if fails else capsys.readouterr().out

    return run


def test_demo(tilewright):
    assert "Raised 4 attention, 9 layer_norm, 4 gelu" in tilewright("demo")


def test_operators_come_from_text_or_from_a_model(tilewright, tmp_path):
    text = '<domain: "local", opset_import: ["": 18]> Flip (x) => (y) { y = Neg(x) }'
    source = "(float[2] x) => (y) { y = local.Flip(x) }"
    (tmp_path / "flip.txt").write_text(text)
    onnx.save(parse(source), "custom.onnx")
    onnx.save(parse(source, functions=text), "library.onnx")
    np.savez("x.npz", x=np.float32([1, 2]))
    for file in "flip.txt", "library.onnx":
        tilewright(f"run custom.onnx -i x.npz -o out.npz --operators {file}")
        assert np.load("out.npz")["y"].tolist() == [-1, -2]
    for file in "absent.txt", "in.npz", "custom.onnx":
        assert file in tilewright(f"explain custom.onnx --operators {file}", fails=True)


def test_run_a_source_and_a_saved_model(tilewright):
    tilewright("compile m.onnx -o m.tw")
    (expected,) = onnxruntime.InferenceSession("m.onnx").run(["mixed"], dict(np.load("in.npz")))
    for model in ("m.onnx", "m.tw", "m.tw --mapped"):
        assert "mixed: float32 [2, 7, 2, 8]" in tilewright(f"run {model} -i in.npz -o out.npz")
        assert_close(np.load("out.npz")["mixed"], expected)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-aarch64")
def test_run_under_an_emulator(tilewright):
    tilewright("run m.onnx -i in.npz -o host.npz")
    tilewright("run m.onnx -i in.npz -o arm.npz --target aarch64-neon --emulator qemu-aarch64")
    assert_close(np.load("arm.npz")["mixed"], np.load("host.npz")["mixed"])


def test_export(tilewright, tmp_path):
    tilewright("compile m.onnx --export out --name attend --target aarch64-neon-macos")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "attend.h",
        "attend.o",
        "attend.weights",
    }


def test_explain(tilewright):
    table = tilewright("explain m.onnx --require attention=1 --require gelu=0")
    assert "Raised: 1 attention" in table
    assert "is exposed" in table
    assert json.loads(tilewright("explain m.onnx --json"))["kernels"][0]["kind"] == "attention"


@pytest.mark.parametrize("width", [30, 45, 60, 80])
def test_a_narrow_terminal_cuts_no_number_or_name(tilewright, monkeypatch, width):
    wide = tilewright("explain m.onnx")
    monkeypatch.setattr("tilewright.cli.terminal.PIPE_WIDTH", width)
    narrow = tilewright("explain m.onnx")
    assert max(map(len, narrow.splitlines())) <= width
    assert set(re.findall(r"\w+", narrow)) == set(re.findall(r"\w+", wide))


def test_names_stay_text(tilewright):
    model = attention_model()
    model.graph.node[-1].name = "[red]\x1b[2J"
    onnx.save(model, "m.onnx")
    assert "[red]\\x1b[2J" in tilewright("explain m.onnx")


def test_check(tilewright):
    assert "generated code: within" in tilewright("check m.onnx -i in.npz")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "softmax("),
        ("--passes simplify,raise", "attention("),
        ("--emit mlir", "linalg.softmax"),
        ("--emit buffers", "launch attention("),
        ("--time", "legalize"),
        ("--emit vector", "contract("),
        ("--emit legal", "= fma("),
        ("--emit llvm --passes simplify", "@llvm.fma"),
        ("--emit asm --target aarch64-neon", "fmla"),
    ],
)
def test_opt(tilewright, arguments, expected):
    assert expected in tilewright(f"opt m.onnx {arguments}")


def test_bench_beside_a_peer(tilewright):
    assert "onnxruntime: " in tilewright(f"bench m.onnx {SHAPE} --vs onnxruntime --rounds 1")


@pytest.mark.parametrize("model", ["m.onnx", "m.tw"])
def test_profile(tilewright, tmp_path, model):
    tilewright("compile m.onnx -o m.tw")
    table = tilewright(f"bench {model} {SHAPE} --profile --trace trace.json")
    assert bool(re.search(r"GFLOP/s.* nodes\n", table)) == (model == "m.onnx")
    assert re.search(r"^transpose_1 .* turn$", table, re.MULTILINE)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["name"] for event in events} == {"attention_0", "transpose_1"}


@pytest.mark.parametrize("model", ["m.onnx", "m.tw"])
def test_simulate(tilewright, model):
    tilewright("compile m.onnx -o m.tw")
    report = tilewright(f"bench {model} --shape q=16x2x64x8 --simulate 32")
    assert "Simulated on 32 cores" in report
    assert re.search(r"^attention_0 +1 +\d+ +32 ", report, re.MULTILINE)
    assert "--threads" in tilewright(f"bench {model} --simulate 32 --threads 2", fails=True)


def test_kernels_are_named_by_the_modules_that_pytorch_records(tilewright, tmp_path):
    source = attention_model()
    for node in source.graph.node:
        module = "block.out" if node.name == "turn" else "block.attention"
        scopes = repr(["", "block", module, node.name])
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    onnx.save(source, "m.onnx")
    tilewright("compile m.onnx -o m.tw")
    for command in "explain m.onnx", f"bench m.tw {SHAPE} --profile":
        assert re.search(r"^attention_0 .* block.attention$", tilewright(command), re.MULTILINE)
    attention, transpose = json.loads(tilewright("explain m.onnx --json"))["kernels"]
    assert (attention["modules"], transpose["sources"]) == (["block.attention"], ["turn"])
    tilewright("explain m.onnx --html page.html")
    assert "block.out: turn" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run absent.onnx", "absent.onnx"),
        ("run m.onnx", "'q'"),
        ("run m.onnx -i m.onnx", "m.onnx cannot be read as an .npz file"),
        ("run m.onnx -i in.npz -o absent/out.npz", "cannot be written"),
        ("run m.onnx -i in.npz --shape q=3", "input 'q' has shape"),
        ("run m.onnx -i in.npz --target riscv", "unknown target 'riscv'"),
        ("compile m.onnx", "-o FILE.tw"),
        ("bench m.onnx --shape q=1,2", "--shape takes NAME=SIZES"),
        ("bench m.onnx --vs other", "unknown engine 'other'"),
        ("explain m.onnx --require attention=6", "attention=6 is required, but 1 raised"),
        ("explain m.onnx --require atention=1", "the names are attention"),
        ("explain m.tw", "already compiled"),
        ("opt m.onnx --passes magic", "there is no pass 'magic'"),
    ],
)
def test_bad_input_gets_a_message(tilewright, line, cause):
    assert cause in tilewright(line, fails=True)


def test_the_cost_of_a_precision(tilewright):
    model = parse("(float[n, 64] x) => (y) { [project] y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights(64, 32), "w"))
    onnx.save(model, "p.onnx")

    def errors(line):
        return [float(x) for x in re.findall(r"\d\.\de-\d\d", tilewright(line))]

    assert "project" in tilewright("check p.onnx --precision 8")
    assert 1e-3 < max(errors("check p.onnx --precision 8")) < 6e-2
    assert 1e-6 < max(errors("check p.onnx --precision 16")) < 1e-3
    assert 1e-3 < max(errors("bench p.onnx --precision 8")) < 6e-2
    assert "precision must be" in tilewright("run p.onnx --precision 12", fails=True)


@pytest.mark.parametrize(
    ("line", "role"),
    [
        ("compile m.onnx -o m.onnx", "the model,"),
        ("compile m.onnx -o ./sub/../m.onnx", "the model,"),
        ("compile m.onnx -o model.weights", "external data"),
        ("compile m.onnx --export .", "external data"),
        ("run m.onnx -i in.npz -o model.weights", "external data"),
        ("run m.onnx -i in.npz -o in.npz", "the inputs"),
        ("run m.tw -i in.npz -o m.tw", "the model,"),
        ("explain m.onnx --html m.onnx", "the model,"),
        ("bench m.onnx --trace model.weights", "external data"),
    ],
)
def test_no_command_overwrites_what_it_reads(tilewright, tmp_path, line, role):
    model, feed = single("MatMul", data(2, 40), weights(40, 30))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="model.weights")
    np.savez("in.npz", **feed)
    (tmp_path / "sub").mkdir()
    if "m.tw" in line:
        tilewright("compile m.onnx -o m.tw")
    files = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    assert role in tilewright(line, fails=True)
    assert files == {path: path.read_bytes() for path in tmp_path.glob("*.*")}
