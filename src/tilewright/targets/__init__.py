"""The machines that Tilewright generates code for."""

import re
from dataclasses import replace

from tilewright.errors import Error, UnsupportedError
from tilewright.runtime import cpu
from tilewright.targets import arm, sme, x86
from tilewright.targets.target import Position, Target
from tilewright.vector.instructions import ProductInstruction

__all__ = ["BASELINES", "Position", "ProductInstruction", "Target", "find_target"]

BASELINES = {target.baseline: target for target in (x86.AVX512, x86.AVX2, sme.SME, arm.NEON)}
"""`host` is the first of these whose features are among `cpu.host_choices`."""

_IMPLIED = {"amx": "avx512vnni", "paired": "avx512vnni"}
"""Each of these extensions leaves products of few rows to another."""

_NAME = re.compile(
    r"(?P<baseline>[^+]+?)(?P<extensions>(\+\w+)*)(-(?P<system>linux|macos|windows))?"
)


def find_target(name: str) -> Target:
    """`host`, or a baseline with any extensions and system: `aarch64-neon+dotprod-macos`."""
    if name == "host":
        return _host()
    parts = _NAME.fullmatch(str(name))
    if parts is None or parts["baseline"] not in BASELINES:
        raise Error(f"unknown target '{name}': use host, {', '.join(BASELINES)}")
    target = BASELINES[parts["baseline"]]
    added = frozenset(parts["extensions"].split("+")[1:])
    if not added <= target.extensions:
        known = ", ".join(f"+{extension}" for extension in sorted(target.extensions))
        raise Error(f"unknown target '{name}': {target.baseline} takes {known}")
    is_native = (target.architecture, cpu.host_system()) in cpu.TRIPLES
    system = parts["system"] or (cpu.host_system() if is_native else "linux")
    if (target.architecture, system) not in cpu.TRIPLES:
        raise UnsupportedError(
            f"target '{name}': {target.architecture} is not supported on {system}"
        )
    if "amx" in added and system != "linux":
        raise UnsupportedError(f"target '{name}': +amx is supported only on linux")
    added |= {_IMPLIED[x] for x in added if x in _IMPLIED}
    return replace(target, features=target.features | added, system=system)


def _host() -> Target:
    system, architecture, present = cpu.host_system(), cpu.host_architecture(), cpu.host_choices()
    for target in BASELINES.values():
        if target.architecture == architecture and target.features <= present:
            features = target.features | (target.extensions & present)
            return replace(target, features=features, system=system)
    raise UnsupportedError("this CPU has neither AVX2 with FMA and F16C, nor NEON")
