"""Inputs and outputs that are no plain tensors, on graphs that hand their tensors back."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.support import program_of
from tilewright.compiler import compile_program
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, I64
from tilewright.ir.sizes import Symbol
from tilewright.runtime.abi import MAX_RANK
from tilewright.runtime.edges import TEXT, Absent, Map, Ragged, Strings
from tilewright.runtime.executable import Interface, Port, TensorSpec

M, N = Symbol("m"), Symbol("n")


def port(name, edge, dtype=F32):
    return Port(TensorSpec(name, dtype, ("...",)), edge)


def passing_on(tensors, inputs, outputs):
    b = Builder()
    program = program_of(b, *(b.input(dtype, shape) for dtype, shape in tensors))
    declared = Interface(tuple(inputs), tuple(outputs), vocabulary=("cat", "dog"))
    return compile_program(replace(program, declared=declared), threads=1)


def test_strings_lists_and_dicts_cross_both_ways_and_survive_saving(tmp_path):
    edges = [(Strings(), TEXT), (Ragged(), F32), (Map(Strings()), F32), (Absent(), F32)]
    ports = [port(name, *edge) for name, edge in zip("abcd", edges, strict=True)]
    tensors = [(I64, [M]), (F32, [N]), (I64, [Symbol("k"), MAX_RANK])]
    model = passing_on([*tensors, (I64, [Symbol("j")]), (F32, [Symbol("j")])], ports, ports)
    model.save(tmp_path / "m.tw")
    arrays = [np.ones((2, 3), F32), np.float32(4), np.zeros((0, 2), F32)]
    for copy in (model, tw.load(tmp_path / "m.tw"), pickle.loads(pickle.dumps(model))):
        results = copy.run({"a": ["dog", "émeu"], "b": arrays, "c": {"cat": 1.5, "owl": 2.0}})
        assert results["a"].tolist() == ["dog", "émeu"] and results["d"] is None
        assert results["c"] == {"cat": 1.5, "owl": 2.0}
        for actual, expected in zip(results["b"], arrays, strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
    wrong = ("a", np.ones(1), "strings"), ("b", 1.0, "a list"), ("c", [], "a dict")
    for name, value, wanted in wrong:
        with pytest.raises(tw.InputError, match=f"input '{name}' must be {wanted}"):
            model.run({"a": [], "b": [], "c": {}, name: value})
