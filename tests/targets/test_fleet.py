"""One file for several targets."""

import pickle

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from typer.testing import CliRunner

import tilewright as tw
from tests.frontends.onnx.support import data, parse, run_peer, single, weights
from tests.shipping.tools import output_of, require
from tests.support import assert_close
from tilewright.cli import app
from tilewright.ir.dtypes import F32
from tilewright.plans.products import Plan
from tilewright.runtime import cpu
from tilewright.targets import find_target
from tilewright.targets.fleet import find_fleet, runs_here

WIDE, NARROW = BOTH = ["x86-64-avx512", "x86-64-avx2"]

on_x86 = pytest.mark.skipif(not runs_here(find_target(NARROW)), reason="it needs AVX2")


def layer(depth=512, columns=384):
    model = parse(f"(float[n, {depth}] x) => (float[n, {columns}] y) {{ y = MatMul(x, w) }}")
    model.graph.initializer.append(numpy_helper.from_array(weights(depth, columns), "w"))
    return model


@pytest.fixture
def without(monkeypatch):
    """Hides the CPU's features that start with a word."""
    present = cpu.host_features()

    def hide(word):
        kept = frozenset(x for x in present if not x.startswith(word))
        monkeypatch.setattr(cpu, "host_features", lambda: kept)

    return hide


@pytest.mark.parametrize(
    ("names", "columns", "widths"),
    [
        (BOTH, 384, [48, 48]),
        (BOTH, 512, [64, 64]),
        (BOTH, 8, [16, 8]),
        (["aarch64-sme", "aarch64-neon"], 384, [32, 32]),
        ([NARROW], 384, [16]),
    ],
)
def test_targets_agree_on_a_width_unless_it_pads_too_much(names, columns, widths):
    fleet = find_fleet(names)
    plans = [Plan.of(x.product(F32, F32, F32), columns, F32) for x in fleet]
    assert [x.shared_by(fleet, columns).width for x in plans] == widths


@on_x86
def test_a_file_holds_the_weights_once_and_loads_the_first_target_that_runs(tmp_path, without):
    source, both, one = layer(), tmp_path / "both.tw", tmp_path / "one.tw"
    tw.compile(source, target=BOTH).save(both)
    tw.compile(source, target=NARROW).save(one)
    assert both.stat().st_size < 1.15 * one.stat().st_size
    best = WIDE if runs_here(find_target(WIDE)) else NARROW
    assert tw.load(both)._executable.features == find_target(best).features
    pickled = pickle.dumps(tw.load(both))

    without("avx512")
    cached = tw.compile(source, target=BOTH)
    for model in (
        tw.load(both, threads=1),
        tw.load(both, mapped=True),
        pickle.loads(pickled),
        cached,
    ):
        assert model._executable.features == find_target(NARROW).features
        for rows in (1, 5, 20):
            x = weights(rows, 512)
            assert_close(model(x), run_peer(source, {"x": x})[0])
    tw.load(both).save(tmp_path / "again.tw")
    assert (tmp_path / "again.tw").read_bytes() == both.read_bytes()

    without("avx")
    with pytest.raises(tw.Error, match=r"this machine lacks: avx2$"):
        tw.load(both)


@on_x86
@pytest.mark.parametrize("precision", [8, 4])
def test_narrow_weights_give_the_same_bits_in_shared_panels(precision):
    source, x = layer(256, 96), weights(7, 256)
    alone, shared = (
        tw.compile(source, target=t, precision=precision) for t in (NARROW, BOTH[::-1])
    )
    np.testing.assert_array_equal(shared(x), alone(x))
    np.testing.assert_array_equal(shared(x[:1]), alone(x[:1]))


@on_x86
def test_a_recurrent_layer_shares_its_weights(without):
    matrices = weights(1, 4 * 56, 8), weights(1, 4 * 56, 56) / 8
    source, feed = single("LSTM", data(3, 2, 8), *matrices, hidden_size=56)
    without("avx512")
    model = tw.compile(source, target=BOTH)
    wide, narrow = (max(x.constants, key=len) for x in model._code("").variants[0].by_target)
    assert wide.size > matrices[1].nbytes and np.shares_memory(wide, narrow)
    assert_close(model.run(feed)["y0"], run_peer(source, feed)[0])


@on_x86
def test_every_variant_has_every_target(without):
    text = "(float[2, 3] x, int64[1] axes) => (float[?] y) { y = ReduceSum<keepdims = 0>(x, axes) }"
    model, x = tw.compile(parse(text), target=BOTH), weights(2, 3)
    for axis in (0, 1):
        model(x, [axis])
    without("avx512")
    again = pickle.loads(pickle.dumps(model))
    for axis in (0, 1):
        assert_close(again(x, [axis]), x.sum(axis))


def test_sizes_that_depend_on_data_do_not_keep_targets_from_one_export(tmp_path):
    model = tw.compile(parse("(float[n] x) => (int64[1, ?] y) { y = NonZero(x) }"), target=BOTH)
    model.export(tmp_path, "m")
    assert "// or else: avx2 f16c fma\n" in (tmp_path / "m.h").read_text()


@on_x86
def test_a_session_needs_only_one_target_that_runs(without):
    source, x = layer(16, 16), weights(2, 16)
    without("avx512")
    session = tw.InferenceSession(source.SerializeToString(), target=BOTH)
    assert_close(session.run(None, {"x": x})[0], run_peer(source, {"x": x})[0])


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ([], "a name or a list of names"),
        ([NARROW, 3], "a name or a list of names"),
        ([NARROW, "pentium"], "unknown target 'pentium'"),
        ([NARROW, "aarch64-neon"], "one architecture and one system"),
        ([f"{WIDE}-linux", f"{NARROW}-windows"], "one architecture and one system"),
    ],
)
def test_a_bad_list_is_refused(target, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(layer(4, 4), target=target)


PROGRAM = """
#include <stdio.h>
#include "m.h"
static char weights[2 << 20];
static float x[20 * 512];
int main(void) {
  size_t size = fread(weights, 1, sizeof weights, fopen("m.weights", "rb"));
  tilewright_tensor input = {x, TILEWRIGHT_FLOAT32, 2, {20, 512}}, output;
  m_model *model;
  if (!fread(x, sizeof x, 1, fopen("x.bin", "rb"))) return 1;
  if (m_create(weights, size, 1, &model) || m_run(model, &input, &output))
    return puts(m_error()), 0;
  return !fwrite(output.data, 20 * 384 * sizeof *x, 1, fopen("y.bin", "wb"));
}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "compiler", "emulator", "cpus", "too_old"),
    [
        (BOTH, "x86_64-linux-gnu-gcc", "qemu-x86_64", ["Haswell"], "Nehalem"),
        (
            ["aarch64-neon+dotprod+i8mm", "aarch64-neon+dotprod"],
            "aarch64-linux-gnu-gcc",
            "qemu-aarch64",
            ["max", "neoverse-n1"],
            "cortex-a53",
        ),
    ],
    ids=["x86", "Arm"],
)
def test_an_export_chooses_as_it_starts(tmp_path, names, compiler, emulator, cpus, too_old):
    require(compiler, emulator)
    source, x = layer(), weights(20, 512)
    onnx.save(source, tmp_path / "m.onnx")
    targets = [f"--target={name}-linux" for name in names]
    command = ["compile", str(tmp_path / "m.onnx"), "--export", str(tmp_path), "--name", "m"]
    assert CliRunner().invoke(app, [*command, *targets]).exit_code == 0
    assert (tmp_path / "m.weights").stat().st_size < 1.01 * 512 * 384 * 4
    x.tofile(tmp_path / "x.bin")
    (tmp_path / "main.c").write_text(PROGRAM)
    output_of(compiler, "-static", "main.c", "m.o", "-lm", "-lpthread", folder=tmp_path)
    commands = [[emulator, "-cpu", name] for name in cpus]
    for command in commands + [[]] * runs_here(find_target(names[-1])):
        assert output_of(*command, "./a.out", folder=tmp_path) == ""
        y = np.fromfile(tmp_path / "y.bin", np.float32).reshape(20, 384)
        (tmp_path / "y.bin").unlink()
        assert_close(y, run_peer(source, {"x": x})[0])
    assert "this CPU lacks" in output_of(emulator, "-cpu", too_old, "./a.out", folder=tmp_path)
