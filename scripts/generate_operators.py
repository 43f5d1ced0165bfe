"""Refreshes the tables of docs/operators.md, and the list of which file holds each operator.

`python scripts/generate_operators.py` takes them from the files of operators, ONNX's
schemas and ONNX Runtime's table of CPU kernels.
"""

import importlib
import pkgutil
import re
from collections import defaultdict
from pathlib import Path

import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from tilewright.frontends.onnx import operators
from tilewright.frontends.onnx.coverage import expandable_schema
from tilewright.frontends.onnx.registry import FAMILIES, IMPORTED

for module in pkgutil.iter_modules(operators.__path__):
    importlib.import_module(f"{operators.__name__}.{module.name}")

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"

REASONS = {
    r"String.*|RegexFullMatch|TfIdfVectorizer|.*\.Tokenizer": (
        "They work on text, not on numbers. Tokenise before the model"
    ),
    r"ImageDecoder": "It needs a library of codecs. ONNX Runtime has no kernel for it either",
    r".*\.(BeamSearch|GreedySearch|Sampling|WhisperBeamSearch)": (
        "Each wraps a whole generation loop. Export the encoder and decoder, and loop outside"
    ),
    r".*\.SparseToDenseMatMul": "Its operand is a sparse tensor, which a call cannot pass",
    r".*\.MaxpoolWithMask": "ONNX Runtime marks it as internal, and does not define it",
    r".*\.nchwc\..*": "Their layout depends on the CPU that wrote the file. See [Limits](#limits)",
    r".*\.AttnLSTM": "It fuses an attention cell of TensorFlow 1, and is not written yet",
}
"""Why operators are refused, by a pattern for their full names. The first that matches counts."""


def reason_for(name: str) -> str:
    for pattern, reason in REASONS.items():
        if re.fullmatch(pattern, name):
            return reason
    raise LookupError(f"{name} is not supported: write it, or add a reason to REASONS")


def is_expanded(operator: tuple[str, str]) -> bool:
    newest = onnx.defs.onnx_opset_version()
    return operator not in IMPORTED and expandable_schema(*operator, newest) is not None


def standard_operators() -> set[tuple[str, str]]:
    schemas = onnx.defs.get_all_schemas()
    return {(x.domain, x.name) for x in schemas if x.domain in ("", "ai.onnx.ml")}


def supported() -> str:
    families = defaultdict(list)
    for (domain, name), function in IMPORTED.items():
        family = function.__module__.rpartition(".")[2].replace("_", " ").capitalize()
        families[f"`{domain}`" if domain else family].append(name)
    rows = sorted(families.items())
    expanded = [name for _, name in filter(is_expanded, standard_operators())]
    rows.append(("From ONNX's function bodies", expanded))
    lines = [f"| {family} | {', '.join(sorted(names))} |" for family, names in rows]
    return "\n".join(["| Family | Operators |", "|---|---|", *lines])


def refused() -> str:
    kernels = [x for x in get_all_opkernel_def() if x.provider == "CPUExecutionProvider"]
    theirs = {(x.domain, x.op_name) for x in kernels}
    gap = {x for x in theirs | standard_operators() if x not in IMPORTED and not is_expanded(x)}
    groups = defaultdict(list)
    for domain, name in sorted(gap):
        full = f"{domain}.{name}" if domain else name
        groups[reason_for(full)].append(full)
    count = f"{len(theirs - gap)} of the {len(theirs)} operators"
    lines = [f"| {', '.join(names)} | {reason} |" for reason, names in groups.items()]
    summary = f"Tilewright reads {count} for which ONNX Runtime has a CPU kernel."
    return "\n".join([summary, "", "| Operators | Why |", "|---|---|", *lines])


def render_families() -> str:
    families = defaultdict(list)
    for (domain, name), function in sorted(IMPORTED.items()):
        families[function.__module__.rpartition(".")[2]].append(f"{domain}:{name}".lstrip(":"))
    return "".join(f"{family} {' '.join(names)}\n" for family, names in sorted(families.items()))


def render() -> str:
    """The page, with what lies between each pair of markers written anew."""
    page = PAGE.read_text()
    for table in (supported, refused):
        start, end = f"<!-- generated: {table.__name__} -->", "<!-- end -->"
        before, rest = page.split(start)
        page = f"{before}{start}\n\n{table()}\n\n{rest[rest.index(end) :]}"
    return page


if __name__ == "__main__":
    PAGE.write_text(render())
    FAMILIES.write_text(render_families())
