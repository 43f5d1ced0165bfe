"""How many cores Linux lets a process use, by the files of /sys and /proc below a `root`."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.runtimegen import libc
from tilewright.runtimegen.language import (
    CFunction,
    Code,
    Int,
    Int32,
    Pointer,
    Ref,
    local,
    routine,
    variable,
)
from tilewright.runtimegen.platforms.cores import (
    MOST_CPUS,
    CpuSet,
    Tally,
    count_cpu,
    include,
    includes,
)
from tilewright.vector.ir import Value

_fopen = CFunction("fopen", Pointer, Pointer, Pointer)
_fclose = CFunction("fclose", Int32, Pointer)
_fgetc = CFunction("fgetc", Int32, Pointer)
_fgets = CFunction("fgets", Pointer, Pointer, Int32, Pointer)
_fscanf = CFunction("fscanf", Int32, Pointer, Pointer, ...)
_sscanf = CFunction("sscanf", Int32, Pointer, Pointer, ...)
_strrchr = CFunction("strrchr", Pointer, Pointer, Int32)
_strstr = CFunction("strstr", Pointer, Pointer, Pointer)

SLOW_CAPACITY = 60
"""In percent of the fastest core's."""

_LONGEST_TEXT = 4096
_CPU = "%s/sys/devices/system/cpu/cpu%ld/"


@routine
def usable_cores(b: Code, root: Pointer, allowed: Ref[CpuSet]) -> Int:
    """Intel lists its efficient cores. On Arm, those are the ones of far less capacity."""
    slow, tally, most = libc.zeroed_local(b, CpuSet), libc.zeroed_local(b, Tally), variable(b, 0)
    for kind in ("cpu_atom", "cpu_lowpower"):
        include_listed(b, slow, _text(b, f"%s/sys/devices/{kind}/cpus", root))

    def capacity(cpu: Value) -> Value:
        return number_in(b, _text(b, _CPU + "cpu_capacity", root, cpu), "%ld", 0)

    with b.loop(0, MOST_CPUS) as cpu, b.when(includes(b, allowed, cpu)):
        most.value = b.max(most.value, capacity(cpu))
    with b.loop(0, MOST_CPUS) as cpu, b.when(includes(b, allowed, cpu)):
        is_slow = includes(b, slow, cpu) | (capacity(cpu) * 100 < most.value * SLOW_CAPACITY)
        siblings = _text(b, _CPU + "topology/thread_siblings_list", root, cpu)
        count_cpu(b, tally, number_in(b, siblings, "%ld", cpu), b.select(is_slow, b.constant(0), 1))
    return within_quotas(b, root, tally.cores)


@routine
def include_listed(b: Code, cpus: Ref[CpuSet], path: Pointer) -> None:
    """The file has a list such as `4-6,9`."""
    first, last = variable(b, 0), variable(b, 0)
    with _opened(b, path) as file, b.repeat():
        found = _fscanf(b, file, "%ld-%ld", first, last)
        b.break_if(found < 1)
        stop = b.min(b.select(found > 1, last.value, first.value), MOST_CPUS - 1) + 1
        with b.loop(b.max(first.value, 0), stop) as cpu:
            include(b, cpus, cpu)
        _fgetc(b, file)


@routine
def within_quotas(b: Code, root: Pointer, cores: Int) -> Int:
    """So many, or fewer if this process's control groups allow fewer, in cgroup v1 or v2."""
    line, names, group = (local(b, ctypes.c_char, _LONGEST_TEXT) for _ in range(3))
    fewest = variable(b, cores)

    def limit(quota_file: str, period_file: str, period_format: str) -> None:
        # A container may see its own group at the top of the mount, whatever the group's path.
        with b.repeat():
            quota = number_in(b, _text(b, quota_file, root, group), "%ld", 0)
            period = number_in(b, _text(b, period_file, root, group), period_format, 0)
            with b.when((quota > 0) & (period > 0)):
                fewest.value = b.min(fewest.value, (quota - 1) / b.max(period, 1) + 1)
            slash = _strrchr(b, group, ord("/"))
            b.break_if(b.is_null(slash))
            libc.memset(b, slash, 0, 1)

    with (
        _opened(b, _text(b, "%s/proc/self/cgroup", root)) as file,
        b.repeat_while(lambda: ~b.is_null(_fgets(b, line, _LONGEST_TEXT, file))),
    ):
        with b.when(b.equal(_sscanf(b, line, "0::%[^\n]", group), 1)):
            limit("%s/sys/fs/cgroup%s/cpu.max", "%s/sys/fs/cgroup%s/cpu.max", "%*s %ld")
        with (
            b.when(b.equal(_sscanf(b, line, "%*d:%[^:]:%[^\n]", names, group), 2)),
            b.when(~b.is_null(_strstr(b, _text(b, ",%s,", names), ",cpu,"))),
        ):
            folder = "%s/sys/fs/cgroup/cpu%s/"
            limit(folder + "cpu.cfs_quota_us", folder + "cpu.cfs_period_us", "%ld")
    return b.coerce(fewest.value)


@routine
def number_in(b: Code, path: Pointer, format: Pointer, default: Int) -> Int:
    number = variable(b, default)
    with _opened(b, path) as file:
        _fscanf(b, file, format, number)
    return b.coerce(number.value)


@contextmanager
def _opened(b: Code, path: Value) -> Iterator[Value]:
    """The body is skipped if the file cannot be read."""
    file = _fopen(b, path, "re")
    with b.when(~b.is_null(file)):
        yield file
        _fclose(b, file)


def _text(b: Code, format: str, *arguments: Value | Ref[ctypes.c_char]) -> Value:
    text = local(b, ctypes.c_char, _LONGEST_TEXT)
    libc.snprintf(b, text, _LONGEST_TEXT, format, *arguments)
    return b.coerce(text)
