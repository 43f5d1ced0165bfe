"""Weights on a machine with several NUMA nodes, which a folder stands in for."""

import mmap
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.support import data, single
from tilewright.runtime import placement
from tilewright.runtime.memory import weights_buffers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux places weights")


@pytest.fixture
def two_nodes(tmp_path, monkeypatch):
    for node, cpu in (0, 0), (0, 1), (1, 2), (1, 3):
        (tmp_path / f"node{node}" / f"cpu{cpu}").mkdir(parents=True)
    monkeypatch.setattr(placement, "NODES", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})


def has_moved(constant):
    """Whether a mapping starts at its first whole page, and has small pages."""
    start = constant.ctypes.data + -constant.ctypes.data % mmap.PAGESIZE
    _, found, rest = Path("/proc/self/smaps").read_text().partition(f"\n{start:x}-")
    return bool(found) and "nh" in rest.partition("VmFlags:")[2].splitlines()[0].split()


@pytest.mark.parametrize(
    ("threads", "cpus", "moves"), [(5, {1, 2}, True), (5, {2, 3}, False), (1, {1, 2}, False)]
)
def test_weights_move_only_for_threads_on_several_nodes(
    two_nodes, monkeypatch, threads, cpus, moves
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cpus)
    constants, rng = weights_buffers([1000, 3_000_001, 700_000, 50]), np.random.default_rng(0)
    for constant in constants:
        constant[:] = rng.integers(0, 256, constant.size)
    before = [x.copy() for x in constants]
    placement.place(constants, threads)
    assert [has_moved(x) for x in constants[1:3]] == [moves] * 2
    assert all(map(np.array_equal, constants, before))


@pytest.mark.parametrize("mapped", [False, True])
def test_a_loaded_model_gives_the_same_bits(two_nodes, tmp_path, mapped):
    weights = np.random.default_rng(0).standard_normal((300, 500), np.float32)
    source, feed = single("MatMul", data(3, 300), weights)
    model = tw.compile(source, threads=1, cache=False)
    model.save(tmp_path / "m.tw")
    loaded = tw.load(tmp_path / "m.tw", threads=4, mapped=mapped)
    assert has_moved(max(loaded._executable.constants, key=len)) != mapped
    np.testing.assert_array_equal(loaded(*feed.values()), model(*feed.values()))
