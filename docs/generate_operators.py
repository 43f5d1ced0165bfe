"""Writes docs/operators.md from the operator registry: `python docs/generate_operators.py`."""

from collections import defaultdict
from pathlib import Path

import onnx

from tilewright.frontends.onnx.coverage import OLDEST_OPSET, expandable_schema
from tilewright.frontends.onnx.registry import OPERATORS

PAGE = Path(__file__).with_name("operators.md")

TEMPLATE = """\
# ONNX operators

<!-- Written by docs/generate_operators.py. Edit that, and run it. -->

Tilewright reads opsets {oldest} to {newest}. A model with an operator that is not supported gets
one error, which lists every such operator with the name of a node.

## Supported

| Family | Operators |
|---|---|
{rows}

A model's own functions are inlined.

## Not supported

{missing}.

## Limits

- Tensors of strings, complex numbers, 6-bit floats and `float8e8m0` are refused, as are sequences,
  optionals and `Dropout` in training mode.
- Axes and ranks must be known when the model is compiled. If an input decides one, its value is
  needed first. Sizes may depend on data.
- `Squeeze` without axes removes only the sizes that are known to be 1. A call in which a dynamic
  size is 1 too is an error.
- In `Reshape`, a size that comes from `Shape` and turns out to be 0 means 0, whatever `allowzero`
  says.
- With `ceil_mode` and `count_include_pad`, `AveragePool` does not count what overhangs the
  padding, as in PyTorch and ONNX Runtime. Along a dilated axis it does, as in ONNX's own tests.
- `Det` needs a fixed size of at most 32, and `ConvTranspose` a window of a fixed size.
- `DFT`, `STFT` and `Unique` along an axis take time that is quadratic in the length.
- External data must lie in the model's folder or below, and the model must be given by its path.
  Links are followed.
"""


def render() -> str:
    newest = onnx.defs.onnx_opset_version()
    families = defaultdict(list)
    for (domain, name), function in OPERATORS.items():
        family = function.__module__.rpartition(".")[2].replace("_", " ").capitalize()
        families[f"`{domain}`" if domain else family].append(name)
    families = dict(sorted(families.items()))
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    others = {name for name in standard if ("", name) not in OPERATORS}
    expanded = {name for name in others if expandable_schema("", name, newest)}
    families["From ONNX's function bodies"] = list(expanded)
    rows = (f"| {family} | {', '.join(sorted(names))} |" for family, names in families.items())
    missing = ", ".join(sorted(others - expanded))
    return TEMPLATE.format(
        oldest=OLDEST_OPSET, newest=newest, rows="\n".join(rows), missing=missing
    )


if __name__ == "__main__":
    PAGE.write_text(render())
