import ctypes
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.runtime.probe import FOREVER, QUOTIENT, RUNS, THREAD, in_new_process, plan, probe
from tests.support import posix_only
from tilewright import Error, InputError
from tilewright.runtime import cpu
from tilewright.runtime.profile import profile
from tilewright.runtime.threads import usable_cpus
from tilewright.runtimegen.pool.board import FIELD_MAX, SLOTS

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.mark.parametrize("threads", [1, 2, 3, 16, 64])
def test_every_task_of_every_launch_runs_once(threads):
    model = probe(threads)
    for tasks in (0, 1, 2, 3, 7, 64, 1009):
        rows = model(plan(tasks, launches=200))
        assert rows.shape == (tasks, 4)
        assert (rows[:, RUNS] == 200).all()
        assert (rows[:, THREAD] < min(threads, tasks)).all()


def test_a_launch_of_more_tasks_than_pieces():
    for tasks in (2 * FIELD_MAX, 2 * FIELD_MAX + 1, 100_003):
        assert (probe(2)(plan(tasks, launches=3))[:, RUNS] == 3).all()


def test_teams_of_changing_sizes_follow_one_another():
    models, rng = [probe(threads) for threads in (2, 5, 6, 22)], np.random.default_rng(0)
    for choice, tasks in rng.integers(0, [4, 50], (500, 2)):
        assert (models[choice](plan(tasks, launches=3))[:, RUNS] == 3).all()


def test_every_sleeping_worker_is_woken():
    """Seven threads make a tree of three levels."""
    model, seen = probe(7), set()
    for _ in range(200):
        time.sleep(0.002)
        seen.update(model(plan(28, work=1_000_000))[:, THREAD])
        if len(seen) == 7:
            break
    assert seen == set(range(7))


def test_a_second_caller_gets_workers_while_the_first_could_use_them_all():
    script = """
        import threading, time
        model = probe(3)
        endless = plan(10_000, launches=FOREVER, work=10_000_000)
        threading.Thread(target=model, args=(endless,), daemon=True).start()
        time.sleep(0.05)
        print(any(model(plan(16, work=3_000_000))[:, THREAD].any() for _ in range(100)))
    """
    assert in_new_process(script) == "True"


def test_more_callers_than_the_pool_has_slots():
    model, callers = probe(2), SLOTS + 2
    start = threading.Barrier(callers)

    def call(_):
        start.wait()
        return (model(plan(4, launches=20, work=100_000))[:, RUNS] == 20).all()

    with ThreadPoolExecutor(callers) as threads:
        assert all(threads.map(call, range(callers)))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_timeout_stops_tasks_that_poll(threads):
    with pytest.raises(Error, match="timeout"):
        probe(threads).run({"plan": plan(threads, work=FOREVER)}, timeout=0.01)


def test_workers_take_part_and_keep_to_contiguous_ranges():
    model = probe(2)
    attempts = (model(plan(64, work=100_000))[:, THREAD] for _ in range(200))
    threads = next(threads for threads in attempts if 0 < threads.sum() < 64)
    # Whoever opens a half starts at its front, and the other at its far end.
    assert all(np.count_nonzero(np.diff(half)) <= 1 for half in threads.reshape(2, 32))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_failed_task_stops_the_run(threads):
    model = probe(threads)
    with pytest.raises(InputError, match=r"^task 70 failed 100%$"):
        model(plan(100, launches=FOREVER, failing=70))
    assert (model(plan())[:, RUNS] == 1).all()


def test_many_threads_call_one_model():
    model = probe(3)

    def call(tasks):
        return (model(plan(tasks, launches=20, workspace=tasks << 12))[:, RUNS] == 20).all()

    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(call, range(600)))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("tasks", [0, 1, 100_000])
def test_a_timeout_stops_the_run_and_leaves_the_model_usable(threads, tasks):
    model = probe(threads)
    with pytest.raises(Error, match=r"timeout of 0\.01 s"):
        model.run({"plan": plan(tasks, launches=FOREVER, work=100_000)}, timeout=0.01)
    assert (model.run({"plan": plan()}, timeout=float("inf"))["rows"][:, RUNS] == 1).all()


@pytest.mark.parametrize("threads", [1, 2])
@posix_only
def test_a_run_has_the_default_float_mode_and_restores_the_callers(threads):
    model, libc = probe(threads), ctypes.CDLL(None)
    nearest = model(plan(1))[0, QUOTIENT]
    upward = {"x86-64": 0x800, "aarch64": 0x400000}[cpu.host_architecture()]
    tiny = sys.float_info.min
    libc.fesetround(upward)
    try:
        rows = model(plan(64, work=10_000))
        callers = np.float64(tiny / 3).view(np.int64)
    finally:
        libc.fesetround(0)
    assert (rows[:, QUOTIENT] == nearest).all()
    assert callers == nearest + 1


@linux_only
def test_signals_forks_idleness_and_exit():
    """One new process serves them all, as starting it is the costly part."""
    script = """
        import os, signal, threading, time, warnings
        warnings.simplefilter("ignore")
        model = probe(2)
        endless = plan(64, launches=FOREVER, work=10_000)

        # A handler that returns lets the run go on, and Ctrl-C stops it.
        def interrupt(*_):
            model(plan())
            threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        try:
            model(endless)
        except KeyboardInterrupt:
            print("interrupted", model(plan(launches=3))[0, RUNS])

        # Ctrl-C reaches a task that never ends.
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        try:
            model(plan(2, work=FOREVER))
        except KeyboardInterrupt:
            print("interrupted in a task")

        # Models share one pool, whose workers fall asleep.
        def states():
            files = Path("/proc/self/task").glob("*/stat")
            return [file.read_text().rpartition(")")[2].split()[0] for file in files]
        time.sleep(0.05)
        before = len(states())
        probe(2)(plan())
        print("new threads", max(0, len(states()) - before))
        while states().count("R") > 1:
            time.sleep(0.01)

        # While one launch holds the worker for good, a small call is served, a forked child gets
        # workers of its own, and the process exits.
        threading.Thread(target=model, args=(plan(2, work=FOREVER),), daemon=True).start()
        for _ in range(3):
            time.sleep(0.01)
            if (child := os.fork()) == 0:
                runs = probe(2)(plan(64, launches=50))[:, RUNS] + model(plan(64))[:, RUNS]
                os._exit(int((runs != 51).any() or len(states()) != 2))
            print("child", os.waitpid(child, 0)[1], "small", model(plan())[0, RUNS])
    """
    expected = ["interrupted 3", "interrupted in a task", "new threads 0", *["child 0 small 1"] * 3]
    assert in_new_process(script).splitlines() == expected


@linux_only
def test_a_thread_that_cannot_be_created_means_one_fewer():
    script = """
        import resource
        model = probe(64)
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (20 << 20),) * 2)
        rows = model(plan(640, launches=5, work=1000))
        print(set(rows[:, RUNS].tolist()), rows[:, THREAD].max() <= 2)
    """
    assert in_new_process(script) == "{5} True"


@linux_only
def test_default_threads_follow_the_affinity_mask():
    allowed = os.sched_getaffinity(0)
    assert 1 <= usable_cpus() <= len(allowed)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        assert usable_cpus() == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_a_profile_gives_each_launch_in_order():
    launches = profile(probe(2), {"plan": plan(6, launches=4, work=1000)})
    assert [(x.number, x.tasks, len(x.busy)) for x in launches] == [(n, 6, 2) for n in range(4)]
    times = [time for x in launches for time in (x.start, x.end)]
    assert times == sorted(times)
    assert all(0 < max(x.busy) <= x.end - x.start + 1e-9 for x in launches)
    assert profile(probe(2), {"plan": plan(0, launches=4)}) == []
