"""The script that diffs generated code sees a changed instruction, and ignores a unit's hash."""

import runpy
from pathlib import Path

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "diff_code.py"))

LISTING = """function matmul_{0}(%0: ptr):
  %1: i64 = {1}(%0, 4:i64)

function tilewright_entry():
  %0: ptr = address_of(name='matmul_{0}')
"""


def test_functions_are_compared_by_kind_and_order():
    old = SCRIPT["functions"](LISTING.format("7", "add"))
    assert old == SCRIPT["functions"](LISTING.format("0123456789abcdef", "add"))
    new = SCRIPT["functions"](LISTING.format("7", "mul"))
    assert [name for name in old if old[name] != new[name]] == ["matmul_0"]
