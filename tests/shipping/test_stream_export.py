"""The stream calls of a C export."""

from pathlib import Path

import numpy as np
import pytest

from tests.decoders import EMPTY, STATE, decoder
from tests.frontends.onnx.support import run_peer, weights
from tests.shipping.tools import output_of, require
from tests.support import assert_close
from tilewright.frontends import read
from tilewright.options import Options
from tilewright.passes.context import Context
from tilewright.pipeline import lower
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
