"""Judge the microkernels' inner loops for CPUs that are not at hand, with LLVM's models of them.

python -m benchmarks.inner_loops [--cpus neoverse-v2 znver4] [--show]

It needs `llvm-mca` (Debian's `llvm-22`). A model takes every load to hit the first cache, and
counts nothing outside the loop. A loop's peak is its multiplying instructions alone.
"""

import argparse
import json
import re
import shutil
import subprocess
from typing import NamedTuple

import numpy as np

from tilewright.codegen.llvm import write_llvm
from tilewright.codegen.machine import emit_assembly
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, I8, I32, U8
from tilewright.ir.program import Program
from tilewright.ir.sizes import Symbol
from tilewright.passes.context import Context
from tilewright.pipeline import lower
from tilewright.targets import find_target
from tilewright.vector.lowering import lower_function


class Case(NamedTuple):
    title: str
    target: str
    mnemonic: str
    products: float
    """The multiplications that one such instruction stands for."""
    precision: int = 32
    types: tuple = (F32, F32, F32)
    routine: str = "microkernel"


BYTES = (U8, I8, I32)
ARM = [
    Case("f32", "aarch64-neon", "fmla", 4),
    Case("bytes", "aarch64-neon+dotprod", "udot", 16, types=BYTES),
    Case("precision=8", "aarch64-neon+dotprod", "sdot", 16, 8),
    Case("precision=4", "aarch64-neon+dotprod", "sdot", 16, 4),
    Case("precision=5", "aarch64-neon+dotprod", "sdot", 16, 5),
    Case("precision=6", "aarch64-neon+dotprod", "sdot", 16, 6),
]
I8MM = [
    Case("bytes", "aarch64-neon+dotprod+i8mm", "usmmla", 32, types=BYTES, routine="strip"),
    Case("precision=8", "aarch64-neon+dotprod+i8mm", "smmla", 32, 8, routine="strip"),
    Case("precision=4", "aarch64-neon+dotprod+i8mm", "smmla", 32, 4, routine="strip"),
]
ZEN = [
    Case("precision=16", "x86-64-avx512+avx512vnni", "vpdpwssd", 32, 16),
    Case("precision=16, paired", "x86-64-avx512+paired", "vpdpwssd", 48, 16, routine="strip"),
]
CASES = {"neoverse-v2": ARM + I8MM, "neoverse-v1": ARM + I8MM, "neoverse-n2": ARM + I8MM}
CASES |= {"neoverse-n1": ARM, "znver4": ZEN}

LOOP = re.compile(r"^(\.LBB\w+):\n((?:\t.*\n)*?\t(?:j\w+|b\.\w+|[ct]bn?z)\t.*\1\n)", re.MULTILINE)


def inner_loop(case):
    """The loop with the most such instructions, in a product of any rows by 768 by 768."""
    b, (left, right, result) = Builder(), case.types
    weights = np.random.default_rng(0).integers(-128, 128, (768, 768)).astype(right)
    a = b.input(left, [Symbol("m"), 768])
    program = Program(b.finish(b.matmul(a, b.constant(weights), result)), {"a": a.type}, ["y"])
    target = find_target(f"{case.target}-linux")
    compiled = lower(program, Context(target, precision=case.precision))
    # Of several, the first is for the most rows.
    name = next(x for x in compiled.module if x.startswith(case.routine))
    function = lower_function(compiled.module[name], target)
    function.exported = True
    loops = LOOP.findall(emit_assembly([write_llvm({name: function})], target))
    return max((f"{label}:\n{body}" for label, body in loops), key=lambda x: x.count(case.mnemonic))


def cycles(assembly, cpu):
    tool = shutil.which("llvm-mca-22") or "llvm-mca"
    triple = "x86_64" if cpu.startswith("zn") else "aarch64"
    command = [tool, f"-mtriple={triple}", f"-mcpu={cpu}", "-iterations=200", "-json"]
    report = subprocess.run(command, input=assembly, stdout=subprocess.PIPE, text=True, check=True)
    summary = json.loads(report.stdout)["CodeRegions"][0]["SummaryView"]
    return summary["TotalCycles"] / summary["Iterations"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpus", nargs="+", choices=CASES, default=["neoverse-v2", "znver4"])
    parser.add_argument("--show", action="store_true", help="print each loop")
    options = parser.parse_args()
    print("| CPU | Product | Instruction | Multiplications a cycle | Of the instruction's peak |")
    print("|---|---|---|---|---|")
    for cpu in options.cpus:
        for case in CASES[cpu]:
            loop = inner_loop(case)
            alone = re.findall(rf"^\t{case.mnemonic}\t.*\n", loop, re.MULTILINE)
            taken, least = cycles(loop, cpu), cycles("".join(alone), cpu)
            figures = f"{len(alone) * case.products / taken:.1f} | {least / taken:.0%}"
            print(f"| {cpu} | {case.title} | `{case.mnemonic}` | {figures} |")
            if options.show:
                print(loop)


if __name__ == "__main__":
    main()
