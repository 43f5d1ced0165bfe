"""Diffs the code that two commits generate, to show what a change did, or that it did nothing.

python scripts/diff_code.py                       HEAD against the working tree
python scripts/diff_code.py main~3 main --stat    only which functions differ
python scripts/diff_code.py --model m.onnx --target aarch64-sme --precision 8 --emit asm

It exits with 1 if anything differs.
"""

import argparse
import difflib
import itertools
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import onnx.numpy_helper
import onnx.parser

ROOT = Path(__file__).parents[1]

MODELS = {
    "mlp": (
        """(float[n, 128] x) => (float[n, 64] y) {
            a = MatMul(x, w1)  b = Add(a, bias)  c = Gelu(b)  d = MatMul(c, w2)
            y = LayerNormalization(d, gain)
        }""",
        {"w1": (128, 192), "bias": (192,), "w2": (192, 64), "gain": (64,)},
    ),
    "attention": (
        """(float[b, 4, n, 32] q, float[b, 4, m, 32] k, float[b, 4, m, 32] v)
                => (float[b, 4, n, 32] y) {
            t = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)
        }""",
        {},
    ),
    "convnet": (
        """(float[n, 3, 56, 56] x) => (float[n, 64, 14, 14] y) {
            a = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(x, stem)  b = Relu(a)
            c = Conv<pads=[1, 1, 1, 1]>(b, dense)  d = Add(b, c)
            e = Conv<pads=[1, 1, 1, 1], group=32>(d, depthwise)  f = Conv(e, pointwise)
            y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(f)
        }""",
        {
            "stem": (32, 3, 3, 3),
            "dense": (32, 32, 3, 3),
            "depthwise": (32, 1, 3, 3),
            "pointwise": (64, 32, 1, 1),
        },
    ),
}
"""In ONNX's text form, with the shapes of their weights."""

PRINT_EACH = """
import contextlib, io, json, sys
from tilewright import Error
from tilewright.cli import app

def printed(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            app(["opt", *arguments], standalone_mode=False)
        except Error as error:
            print("error:", error)
    return output.getvalue()

json.dump([printed(arguments) for arguments in json.load(sys.stdin)], sys.stdout)
"""
"""It runs on each commit's source, and so uses nothing but the command line."""

FUNCTION = re.compile(r"^(?:function |define [^@\n]*@|(?=\w+:$))(\w+)", re.MULTILINE)
UNIT = re.compile(r"(?<![a-z])(_?[a-z]+)_(?:\d{1,4}|[0-9a-f]{12,})\b")
LOCAL = re.compile(r"(?:%v?|\b(?:loop|done|then|else|join|leave|stay)|LBB|LCPI|Lfunc_end)\d+")


def write_models(folder: Path) -> list[Path]:
    rng = np.random.default_rng(0)
    for name, (text, weights) in MODELS.items():
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {name} {text}')
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32), weight)
            for weight, shape in weights.items()
        )
        onnx.save(model, folder / f"{name}.onnx")
    return [folder / f"{name}.onnx" for name in MODELS]


def source_at(commit: str | None, folder: Path) -> Path:
    if commit is None:
        return ROOT / "src"
    archive = folder.with_suffix(".tar")
    subprocess.run(["git", "archive", "-o", archive, commit, "src"], cwd=ROOT, check=True)
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def listings(source: Path, cases: list[list[str]]) -> list[str]:
    environment = {**os.environ, "PYTHONPATH": str(source)}
    command = [sys.executable, "-c", PRINT_EACH]
    output = subprocess.check_output(command, input=json.dumps(cases), env=environment, text=True)
    return json.loads(output)


def functions(listing: str) -> dict[str, list[str]]:
    """The lines of each. Units are numbered by kind, as their own names may be hashes."""
    defined = set(FUNCTION.findall(listing))
    kinds: dict[str, list[str]] = {}

    def numbered(unit: re.Match[str]) -> str:
        if unit[0] not in defined:
            return unit[0]
        seen = kinds.setdefault(unit[1], [])
        seen += [unit[0]] * (unit[0] not in seen)
        return f"{unit[1]}_{seen.index(unit[0])}"

    listing = UNIT.sub(numbered, listing)
    starts = list(FUNCTION.finditer(listing))
    names, cuts = ["", *(x[1] for x in starts)], [0, *(x.start() for x in starts), None]
    parts = (listing[start:end] for start, end in itertools.pairwise(cuts))
    return {name: part.strip().splitlines() for name, part in zip(names, parts, strict=True)}


def show_difference(name: str, old: list[str], new: list[str], in_full: bool) -> None:
    """One more instruction renumbers all that follow, so lines are matched without numbers."""
    plain = [[LOCAL.sub("%", line) for line in lines] for lines in (old, new)]
    print(f"  {name or 'the preamble'}: {len(old)} lines, then {len(new)}")
    if in_full and old and new:
        before, after = (old, new) if plain[0] == plain[1] else plain
        print(*list(difflib.unified_diff(before, after, lineterm="", n=2))[2:], sep="\n")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("old", nargs="?", default="HEAD")
    parser.add_argument("new", nargs="?", help="the working tree by default")
    parser.add_argument("--model", action="append", help=f"a file, or one of {', '.join(MODELS)}")
    parser.add_argument("--target", action="append")
    parser.add_argument("--precision", action="append")
    parser.add_argument("--emit", default="legal", help="a stage of `tilewright opt`")
    parser.add_argument("--stat", action="store_true", help="name what differs, and no more")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        built_in = {path.stem: path for path in write_models(folder)}
        models = [built_in.get(name) or Path(name) for name in options.model or built_in]
        settings = models, options.target or ["host"], options.precision or ["32"]
        cases = list(itertools.product(*settings))
        arguments = [
            [str(model), "--target", target, "--precision", precision, "--emit", options.emit]
            for model, target, precision in cases
        ]
        olds = listings(source_at(options.old, folder / "old"), arguments)
        news = listings(source_at(options.new, folder / "new"), arguments)
    differs = False
    for (model, target, precision), *texts in zip(cases, olds, news, strict=True):
        old, new = map(functions, texts)
        changed = [name for name in {**old, **new} if old.get(name) != new.get(name)]
        refusals = [text.strip() for text in texts if text.startswith("error:")]
        verdict = "differs" if changed else "the same"
        print(f"{model.name} for {target} at {precision} bits: {verdict}", *refusals, sep="\n  ")
        for name in changed:
            show_difference(name, old.get(name, []), new.get(name, []), not options.stat)
        differs |= bool(changed or refusals)
    return int(differs)


if __name__ == "__main__":
    sys.exit(main())
