import re

import numpy as np
import pytest
from typer.testing import CliRunner

from tilewright.cli import app
from tilewright.timing import survey
from tilewright.timing.contest import Entrant
from tilewright.timing.survey import Row

COMMAND = ["report", "--threads", "2", "--threads", "1", "--batch", "1", "--rounds", "1"]


@pytest.mark.slow
def test_a_table_with_every_engine_even_one_that_fails(monkeypatch):
    broken = Row("broken", Entrant("onnxruntime", {"no_such_option": 1}))
    peers = [Row("onnxruntime", Entrant("onnxruntime")), broken]
    monkeypatch.setattr(survey, "_peers_rows", lambda: peers)
    monkeypatch.setattr(survey, "BASELINES", {})
    result = CliRunner().invoke(app, COMMAND)
    assert result.exit_code == 0, result.output
    assert re.search(r"\| engine +\| 1 thread \| 2 threads \| error \|", result.output)
    for label, error in (
        ("target=host", "e-0[67]"),
        ("precision=8", "e-0[23]"),
        ("onnxruntime", "e-0[67]"),
    ):
        assert re.search(rf"{label} +\|( +\d+\.\d\d \|){{2}} \d{error} \|", result.output)
    assert re.search(r"\| broken +\|( +- \|){3}", result.output)
    assert "broken: onnxruntime cannot run …" in result.output


@pytest.mark.parametrize(
    ("engine", "second", "fault"),
    [
        ("tilewright", 1, ""),
        ("tilewright", 1.01, "its answer is wrong"),
        ("tilewright", np.nan, "its answer is wrong"),
        ("tilewright", 1.000001, "its answer depends on the number of threads"),
        ("onnxruntime", 1.000001, ""),
    ],
)
def test_answers_are_checked(engine, second, fault):
    row = Row(engine, Entrant(engine))
    for answer in (1, second):
        row.check(np.float32([answer]), np.float32([1]))
    assert row.fault == fault


def test_a_fault_of_ours_is_printed_and_fails_the_command(monkeypatch):
    row = Row("tilewright", Entrant("tilewright"), fault="its answer is wrong")
    monkeypatch.setattr(survey, "survey", lambda *_: [row])
    result = CliRunner().invoke(app, COMMAND)
    assert "tilewright: its answer is wrong" in result.output
    assert "failed on this machine" in str(result.exception)
