from itertools import islice

import pytest

from tests.runtime.probe import executable, plan
from tilewright import InputError
from tilewright.runtime.profile import Rehearsal, RehearsedLaunch, rehearsals
from tilewright.timing import simulation
from tilewright.timing.simulation import BARRIER, limiting_kernels, makespan, simulate


@pytest.mark.parametrize(
    ("threads", "tasks", "expected"),
    [
        (1, [1, 2, 3], 6),
        (4, [1] * 8, 2),
        (4, [1] * 9, 3),
        (2, [5, 1, 1, 1, 1, 1], 5),  # The second thread robs the first.
        (2, [1, 1, 5, 1, 1, 1], 7),  # The long task begins late, as its owner goes in order.
        (32, [1] * 248 + [0] * 8, 8),
    ],
)
def test_tasks_are_dealt_as_the_pool_deals_them(threads, tasks, expected):
    assert makespan(RehearsedLaunch(0, threads, tuple(tasks))) == expected


def test_a_rehearsal_times_every_task_in_either_order():
    for run in islice(rehearsals(executable(), {"plan": plan(6, launches=3, work=999)}, 4), 2):
        assert [(x.number, x.threads, len(x.tasks)) for x in run.launches] == [
            (n, 4, 6) for n in range(3)
        ]
        assert min(run.serial, *(min(x.tasks) for x in run.launches)) >= 0
    with pytest.raises(InputError, match="task 2 failed"):
        next(rehearsals(executable(), {"plan": plan(failing=2)}, 4))


def test_the_figures_follow_from_the_times(monkeypatch):
    def timed(_, feed, threads):
        # Whichever task is first takes 2 longer.
        orders = [(8,)] * 2 if threads == 1 else [(4, 2, 2, 2), (2, 2, 2, 4)]
        for tasks in orders:
            yield Rehearsal([RehearsedLaunch(0, threads, tasks), RehearsedLaunch(1, 1, (3,))], 1)

    monkeypatch.setattr(simulation, "rehearsals", timed)
    run = simulate(executable(), {}, 4)
    assert (run.alone, run.seconds, run.seconds_with_barriers) == (12, 6.5, 6.5 + BARRIER)
    assert (run.added_work, run.usage, run.usage_in_launches) == (14 / 12 - 1, 14 / 26, 13 / 22)
    limits = [(x.name, x.idle) for x in limiting_kernels(executable(), run)]
    assert limits == [("launch_1", 2.25), ("(between launches)", 0.75), ("launch_0", 0)]
