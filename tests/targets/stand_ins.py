"""Runs the code for AMX, and for paired steps, on any x86-64 CPU with AVX2."""

import ctypes
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tests.kernels.modelled import Modelled
from tests.shipping.tools import output_of, require
from tilewright.runtime import cpu
from tilewright.targets import find_target

HAS_VNNI, HAS_AMX = (x in cpu.host_features() for x in ("avx512vnni", "amx"))


def avx512_with(extension):
    """The target itself, if this CPU has VNNI. If not, LLVM splits its vectors in two."""
    target = find_target(f"x86-64-avx512+{extension}")
    if HAS_VNNI:
        return target

    def modelled(x):
        if hasattr(x, "few_rows"):
            split = {"registers": ""} if x.feature == "paired" else {}
            return replace(x, few_rows=modelled(x.few_rows), **split)
        return Modelled(**vars(x) | {"feature": "avx2"})

    features = find_target("x86-64-avx2").features | target.features & {"amx", "paired"}
    products = (modelled(x) for x in target.instructions if x.feature != "avx512bw")
    return replace(target, features=features, products=tuple(products))


class Interpreter:
    """Of AMX's instructions. A CPU that has them never calls on it."""

    def __init__(self, folder):
        require("gcc")
        source, library = Path(__file__).with_name("amx.c"), folder / "amx.so"
        output_of("gcc", "-O3", "-mavx2", "-shared", "-fPIC", source, "-o", library)
        self.library = ctypes.CDLL(str(library))
        self.products, self.configurations, self.error_in_sums = (
            ctypes.c_long.in_dll(self.library, x)
            for x in ("products", "configurations", "error_in_sums")
        )

    @contextmanager
    def running(self):
        self.products.value = self.configurations.value = self.error_in_sums.value = 0
        self.library.start()
        try:
            yield self
        finally:
            self.library.stop()
