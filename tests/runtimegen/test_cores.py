"""The default number of threads on Linux, for made-up /sys and /proc folders."""

import ctypes
import sys
from functools import cache

import pytest

from tilewright.runtime import cpu, loader
from tilewright.runtimegen.language import Runtime, write_runtime
from tilewright.runtimegen.machine import object_code
from tilewright.runtimegen.platforms.cores import CpuSet
from tilewright.runtimegen.platforms.linux_cores import usable_cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@cache
def library():
    runtime = Runtime(cpu.host_architecture(), "linux")
    usable_cores.export(runtime, "count")
    return loader.Library([object_code(write_runtime(runtime), loader.host_triple())], "count")


def count(root, files, allowed=range(8)):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    mask = sum(1 << n for n in allowed).to_bytes(ctypes.sizeof(CpuSet), "little")
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)
    return signature(library().address)(bytes(root), mask)


def for_each_cpu(file, texts):
    return {f"sys/devices/system/cpu/cpu{i}/{file}": text for i, text in enumerate(texts)}


def siblings(*texts):
    return for_each_cpu("topology/thread_siblings_list", texts)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/a b", {"a b/cpu.max": "200000 100000", "cpu.max": "500000 100000"}, 2),
        ("0::/hidden", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "9900000 100000"}, 8),
        ("0::/", {"cpu.max": "100000 0"}, 8),
        ("0::/" + "long/" * 2000, {"cpu.max": "100000 100000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": 400, "cpu/cpu.cfs_period_us": 100}, 4),
        ("4:io:/\n3:cpu:/", {"cpu/cpu.cfs_quota_us": 200, "cpu/cpu.cfs_period_us": 100}, 2),
        ("3:cpuset:/", {"cpu/cpu.cfs_quota_us": 400, "cpu/cpu.cfs_period_us": 100}, 8),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 8),
        ("", {}, 8),
    ],
    ids=range(12),
)
def test_a_quota_lowers_the_count(tmp_path, groups, files, expected):
    tree = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    assert count(tmp_path, tree) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"sys/devices/cpu_atom/cpus": "4-6,7"}, 4),
        ({"sys/devices/cpu_atom/cpus": "0,2-3"}, 5),
        ({"sys/devices/cpu_atom/cpus": "0-15"}, 8),
        ({"sys/devices/cpu_atom/cpus": "2-5", "sys/devices/cpu_lowpower/cpus": "6-7"}, 2),
        ({"sys/devices/cpu_atom/cpus": "4-7", **siblings("0-1", "0-1", "2-3", "2-3")}, 2),
        (for_each_cpu("cpu_capacity", [400] * 2 + [870] * 3 + [1024] * 3), 6),
    ],
)
def test_efficient_cores_do_not_count_unless_there_are_no_others(tmp_path, files, expected):
    assert count(tmp_path, files) == expected


@pytest.mark.parametrize(
    ("allowed", "expected"), [(range(8), 4), ([0, 4], 1), ([4, 5, 6], 3), ([1, 63, 64, 700], 4)]
)
def test_hyper_threads_count_once(tmp_path, allowed, expected):
    assert count(tmp_path, siblings(*["0,4", "1,5", "2,6", "3,7"] * 2), allowed) == expected
