"""The stream calls of a C export."""

from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.decoders import EMPTY, STATE, decoder
from tests.frontends.onnx.support import parse, run_peer, weights
from tests.passes.test_state import FRAMES, NEXT, REMAINDERS
from tests.shipping.tools import output_of, require
from tests.support import assert_close
from tilewright.frontends import read
from tilewright.options import Options
from tilewright.passes.context import Context
from tilewright.pipeline import lower
from tilewright.shipping.emulation import EmulatedModel
from tilewright.shipping.export import export

PROGRAM = Path(__file__).with_name("stream.c")


def assert_streams_right(run, source, folder):
    x = weights(1, 40, 32)
    x.tofile(folder / "x.bin")
    assert (
        run().splitlines()
        == ["40, input 'x' has size 7 on axis 2, but must be f32[batch, length, 32]"] * 2
    )
    expected = run_peer(source, {"x": x, "keys": EMPTY[:1], "values": EMPTY[:1]})[0]
    for y in np.fromfile(folder / "y.bin", np.float32).reshape(2, *expected.shape):
        assert_close(y, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "in_place"), [("gcc", True), ("g++", False)])
def test_a_c_program_streams(tmp_path, compiler, in_place):
    require(compiler)
    source, options = decoder("standard"), Options(state=STATE)
    if not in_place:
        source.graph.node[-1].output[1] = "joined"
        source.graph.node.add(op_type="Max", input=["joined", "joined"], output=["all_keys"])
    compiled = lower(read(source, options), Context.of(options))
    assert [bool(state.room) for state in compiled.program.interface.state] == [in_place, True]
    export(compiled, tmp_path, "m")
    flags = ["-Wall", "-Wextra", "-Werror", "-fsanitize=address", "-I.", "-lm", "-lpthread"]
    output_of(compiler, PROGRAM, "m.o", *flags, folder=tmp_path)
    assert_streams_right(lambda: output_of("./a.out", folder=tmp_path), source, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "compiler", "runner"),
    [
        ("host", ["gcc", "-fsanitize=address"], []),
        ("aarch64-neon+dotprod+i8mm-linux", ["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"]),
    ],
    ids=["host", "emulated"],
)
def test_a_c_program_runs_streams_in_step(tmp_path, target, compiler, runner):
    require(compiler[0], *runner)
    tw.compile(decoder("grouped"), state=STATE, precision=8, target=target).export(tmp_path, "m")
    weights(40, 32).tofile(tmp_path / "x.bin")
    flags = ["-Wall", "-Wextra", "-Werror", "-I.", "-lm", "-lpthread"]
    output_of(*compiler, PROGRAM.with_name("in_step.c"), "m.o", *flags, folder=tmp_path)
    assert output_of(*runner, "./a.out", folder=tmp_path).splitlines() == [
        "stream 2: input 'x' has size 7 on axis 2, but must be f32[batch, length, 32]",
        "stream 0 is given twice",
        "stream 1 belongs to another model than stream 0",
        "lengths 6 11 25, as alone",
    ]


@pytest.mark.slow
def test_a_remainder_becomes_empty_in_c_too(tmp_path):
    require("gcc")
    options = Options(state=NEXT)
    program = read(parse(FRAMES % REMAINDERS["a slice"]), options)
    export(lower(program, Context.of(options)), tmp_path, "m")
    flags = ["-fsanitize=address", "-I.", "-lm", "-lpthread"]
    output_of("gcc", PROGRAM.with_name("frames.c"), "m.o", *flags, folder=tmp_path)
    assert output_of("./a.out", folder=tmp_path).split() == ["0", "4", "0", "4"]


@pytest.mark.slow
def test_an_emulated_run_is_the_first_call_of_a_stream():
    require("aarch64-linux-gnu-gcc", "qemu-aarch64")
    source, x = decoder("grouped"), weights(2, 3, 32)
    model = tw.compile(source, state=STATE, target="aarch64-neon-linux")
    results = EmulatedModel(model._executable).run({"x": x}, "qemu-aarch64 -cpu max")
    assert list(results) == ["y"]
    assert_close(results["y"], run_peer(source, {"x": x, "keys": EMPTY, "values": EMPTY})[0])
