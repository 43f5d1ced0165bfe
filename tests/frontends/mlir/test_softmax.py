"""Softmax written as separate generics: which spellings are raised, and that all run right."""

from dataclasses import dataclass

import numpy as np
import pytest

from tests.frontends.mlir.support import compiled, interpreted, read_text, tensor
from tests.support import assert_close, random_inputs
from tilewright.frontends.mlir.writer import format_mlir
from tilewright.passes.context import Context
from tilewright.pipeline import run_passes
from tilewright.targets import find_target


@dataclass(frozen=True)
class Spelling:
    axis: int = 2
    start: str = "-6.550400e+04"
    maximum: str = "arith.maximumf"
    max_of: str = "%x"
    shifted: bool = True
    fused: bool = False
    named: bool = False
    kept: bool = False
    constant_init: bool = False
    with_index: bool = False
    broadcast: bool = False
    numerator: float | None = None
    """Of the reciprocal, if the root multiplies."""
    sum_start: float = 0.0
    sum_of: str = "%exp"
    swapped: str = ""
    permuted: str = ""


class Speller:
    def __init__(self, spelling, shape, element):
        self.s, self.element, self.lines = spelling, element, []
        axis, loops = spelling.axis, ["i", "j", "k"]
        self.whole = (tensor(shape, element), "i, j, k")
        sizes, positions = (
            [*x[:axis], *([unit] if spelling.kept else []), *x[axis + 1 :]]
            for x, unit in ((shape, 1), (loops, "0"))
        )
        self.row = (tensor(sizes, element), ", ".join(positions))
        self.places = (tensor(sizes, "i64"), self.row[1])

    def generic(self, name, ins, outs, body, reduces=False):
        """Operands are `(value, type, map)`, and the body sees them as %a, %b and %c."""
        maps = ", ".join(f"affine_map<(i, j, k) -> ({x[2]})>" for x in ins + outs)
        kinds = ['"reduction"' if reduces and i == self.s.axis else '"parallel"' for i in range(3)]
        sides = [
            f"{', '.join(x[0] for x in xs)} : {', '.join(x[1] for x in xs)}" for xs in (ins, outs)
        ]
        arguments = ", ".join(
            f"%{n}: {x[1][:-1].split('x')[-1]}" for n, x in zip("abc", ins + outs, strict=False)
        )
        self.lines.append(
            f"{name} = linalg.generic {{indexing_maps = [{maps}], iterator_types = "
            f"[{', '.join(kinds)}]}} ins({sides[0]}) outs({sides[1]}) {{\n^bb0({arguments}):\n"
            f"{body.replace('T', self.element)}\n}} -> ({', '.join(x[1] for x in outs)})"
        )

    def reduction(self, name, op, source, start):
        row, init = self.row[0], f"{name}_init"
        if self.s.constant_init:
            self.lines.append(f"{init} = arith.constant dense<{start}> : {row}")
        else:
            self.lines += [
                f"{name}_start = arith.constant {start} : {self.element}",
                f"{init} = linalg.fill ins({name}_start : {self.element})",
                f"outs(%row : {row}) -> {row}",
            ]
        ins, outs = [(source, *self.whole)], [(init, *self.row)]
        if self.s.named:
            operands = f"ins({source} : {self.whole[0]}) outs({init} : {row})"
            self.lines.append(
                f"{name} = linalg.reduce {{{op}}} {operands} dimensions = [{self.s.axis}]"
            )
        elif self.s.with_index and "max" in op:
            self.lines.append(f"%places = arith.constant dense<0> : {self.places[0]}")
            body = f"""%k = linalg.index 2 : index  %n = arith.index_cast %k : index to i64
                %r = {op} %a, %b : T  %l = arith.cmpf ogt, %a, %b : T
                %at = arith.select %l, %n, %c : i64  linalg.yield %r, %at : T, i64"""
            self.generic(f"{name}, %where", ins, [*outs, ("%places", *self.places)], body, True)
        else:
            self.generic(name, ins, outs, f"%r = {op} %a, %b : T  linalg.yield %r : T", True)

    def against_rows(self, name, op, source, rows, then=""):
        other, out = (rows, *self.row), ("%whole", *self.whole)
        if self.s.named:
            operands = f"ins({rows} : {self.row[0]}) outs(%whole : {self.whole[0]})"
            self.lines.append(
                f"{rows}_wide = linalg.broadcast {operands} dimensions = [{self.s.axis}]"
            )
        elif self.s.broadcast:
            self.generic(f"{rows}_wide", [other], [out], "linalg.yield %a : T")
        if self.s.named or self.s.broadcast:
            other = (f"{rows}_wide", *self.whole)
        if self.s.permuted == op:
            other = (rows, self.row[0], "j, i")
        if self.s.permuted == "result" and name == "%y":
            out = ("%whole", self.whole[0], "i, k, j")
        body = f"%r = arith.{op} {'%b, %a' if self.s.swapped == op else '%a, %b'} : T  "
        body += f"%e = {then} %r : T  linalg.yield %e : T" if then else "linalg.yield %r : T"
        self.generic(name, [(source, *self.whole), other], [out], body)

    def text(self):
        s, whole = self.s, self.whole[0]
        self.lines += [
            f"%whole = tensor.empty() : {whole}",
            f"%row = tensor.empty() : {self.row[0]}",
        ]
        if s.shifted:
            self.reduction("%max", s.maximum, s.max_of, s.start)
            self.against_rows(
                *(
                    ("%exp", "subf", "%x", "%max", "math.exp")
                    if s.fused
                    else ("%d", "subf", "%x", "%max")
                )
            )
        if not s.fused:
            source, body = "%d" if s.shifted else "%x", "%r = math.exp %a : T  linalg.yield %r : T"
            self.generic("%exp", [(source, *self.whole)], [("%whole", *self.whole)], body)
        self.reduction("%sum", "arith.addf", s.sum_of, s.sum_start)
        if s.numerator is None:
            self.against_rows("%y", "divf", "%exp", "%sum")
        else:
            self.lines.append(f"%top = arith.constant {s.numerator} : {self.element}")
            rows, identity = self.row[0], "affine_map<(i, j) -> (i, j)>"
            self.lines.append(
                f"""%scale = linalg.generic {{
                indexing_maps = [{identity}, {identity}],
                iterator_types = ["parallel", "parallel"]}}
                ins(%sum : {rows}) outs(%row : {rows}) {{
                ^bb0(%a: T, %b: T):  %r = arith.divf %top, %a : T  linalg.yield %r : T
                }} -> {rows}""".replace("T", self.element)
            )
            self.against_rows("%y", "mulf", "%exp", "%scale")
        opening = f"func.func @main(%x: {whole}, %other: {whole}) -> {whole} {{"
        return "\n".join([opening, *self.lines, f"return %y : {whole}", "}"])


def reference(s, x, other):
    x, other = x.astype(np.float64), other.astype(np.float64)
    start = -np.inf if s.start.startswith("0x") else float(s.start)
    peak = (x if s.max_of == "%x" else other).max(s.axis, keepdims=True, initial=start)
    peak = peak.swapaxes(0, 1) if s.permuted == "subf" else peak * s.shifted
    powers = np.exp(peak - x if s.swapped == "subf" else x - peak)
    total = (powers if s.sum_of == "%exp" else other).sum(s.axis, keepdims=True) + s.sum_start
    total = total.swapaxes(0, 1) if s.permuted == "divf" else total
    y = total / powers if s.swapped == "divf" else powers * (s.numerator or 1) / total
    return y.swapaxes(1, 2) if s.permuted == "result" else y


VALID = {
    "divide": Spelling(),
    "reciprocal": Spelling(numerator=1.0),
    "from -inf": Spelling(start="0xFC00"),
    "maxf": Spelling(maximum="arith.maxf"),
    "maxnumf": Spelling(maximum="arith.maxnumf"),
    "explicit broadcasts": Spelling(broadcast=True),
    "reciprocal with broadcasts": Spelling(broadcast=True, numerator=1.0, swapped="mulf"),
    "negative zero": Spelling(sum_start=-0.0),
    "first axis": Spelling(axis=0),
    "middle axis": Spelling(axis=1),
    "no maximum": Spelling(shifted=False),
    "fused bodies": Spelling(fused=True),
    "named ops": Spelling(named=True),
    "kept dimensions": Spelling(kept=True),
    "constant inits": Spelling(constant_init=True, start="0xFC00"),
    "maximum with an index": Spelling(with_index=True),
}
WRONG = {
    "maximum from zero": Spelling(start="0.0"),
    "maximum of another tensor": Spelling(max_of="%other"),
    "sum of another tensor": Spelling(sum_of="%other"),
    "sum from one": Spelling(sum_start=1.0),
    "swapped subtraction": Spelling(swapped="subf"),
    "swapped division": Spelling(swapped="divf"),
    "numerator of two": Spelling(numerator=2.0),
    "permuted maximum": Spelling(permuted="subf"),
    "permuted sum": Spelling(permuted="divf"),
}
TRANSPOSED = {"transposed result": Spelling(permuted="result")}
ALL = VALID | WRONG | TRANSPOSED


def raised_text(spelling, shape):
    program = read_text(Speller(spelling, shape, "f16").text())
    run_passes(program, Context(find_target("x86-64-avx2")), ["unify", "simplify", "raise"])
    return format_mlir(program)


@pytest.mark.parametrize("name", VALID)
def test_a_valid_spelling_becomes_one_softmax(name):
    text = raised_text(VALID[name], (10, 4096, 4096))
    assert text.count("linalg.") == text.count(f"linalg.softmax dimension({VALID[name].axis})") == 1


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_spelling_is_not_raised(name):
    assert "linalg.softmax" not in raised_text(WRONG[name], (6, 6, 6))


@pytest.mark.parametrize("run", [interpreted, pytest.param(compiled, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ALL)
def test_every_spelling_runs_right(name, run):
    program = read_text(Speller(ALL[name], (6, 6, 6), "f16").text())
    inputs = {key: abs(x) / 2 + np.float16(0.25) for key, x in random_inputs(program).items()}
    (actual,) = run(program, inputs)
    # Up to four roundings to f16, of 2**-11 each.
    assert_close(actual, reference(ALL[name], *inputs.values()), 2**-9)
