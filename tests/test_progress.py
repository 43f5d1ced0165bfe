import io
import logging
import re
import sys
import threading

import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx.support import parse, weights
from tilewright import pipeline, progress

MODEL = parse("(float[n, n] x) => (y) { y = Neg(x) }")


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.changed = threading.Condition()

    def isatty(self):
        return True

    def flush(self):
        with self.changed:
            self.changed.notify_all()

    def wait_for(self, text):
        with self.changed:
            assert self.changed.wait_for(lambda: text in self.getvalue(), timeout=60)


def test_compiles_variants_and_cache_hits_are_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    with caplog.at_level(logging.INFO, "tilewright"):
        for _ in range(2):
            model = tw.compile("m.onnx", strict=False)
            for shape in (2, 2), (2, 3), (4, 3):
                model(weights(*shape))
    needed = "a call needs a variant of m.onnx, as its code assumes that"
    assert [re.sub(r" in [\d.]+ s|(?<=assumes that) .+", "", x) for x in caplog.messages] == [
        "compiling m.onnx",
        "compiled m.onnx",
        needed,
        "compiling a variant of m.onnx",
        "compiled a variant of m.onnx",
        "found m.onnx in the compile cache",
        needed,
        "found a variant of m.onnx in the compile cache",
    ]


def test_a_long_compile_shows_its_stage_and_then_erases_it(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setitem(pipeline.PASSES, "split", lambda *_: terminal.wait_for("pass split"))
    tw.compile(MODEL, cache=False)
    *lines, blanks, end = terminal.getvalue().split("\r")
    assert any(x.startswith("Compiling an ONNX model: pass split (") for x in lines)
    assert (blanks, end) == (" " * len(lines[-1].rstrip()), "")
    assert "tilewright-progress" not in [x.name for x in threading.enumerate()]


def test_a_name_stays_text_on_one_line_and_an_error_erases_it(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setenv("COLUMNS", "50")
    with pytest.raises(KeyError), progress.compiling("folder/" * 20 + "\x1b[2J\n.onnx"):
        terminal.wait_for(" s)")
        raise KeyError
    _, line, *_, blanks, _ = terminal.getvalue().split("\r")
    assert re.fullmatch(r"Compiling \.\.\..*/\\x1b\[2J\\n\.onnx \(\d+ s\)", line)
    assert blanks == " " * 49


@pytest.mark.parametrize(("kind", "quiet"), [(Terminal, 3600), (io.StringIO, 0)])
def test_a_short_compile_or_a_pipe_shows_nothing(monkeypatch, kind, quiet):
    monkeypatch.setattr(sys, "stderr", stream := kind())
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
    tw.compile(MODEL, cache=False)
    assert stream.getvalue() == ""
