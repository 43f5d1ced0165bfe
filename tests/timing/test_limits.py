import pytest

from tilewright.timing.limits import best_rate


def calls(start, count):
    return [(start + i, start + i + 1) for i in range(count)]


def test_a_late_or_interrupted_thread_does_not_lower_the_limit():
    assert best_rate([*calls(0, 100), (20, 60), *calls(60, 100)], 10) == 2


def test_threads_that_take_turns_count_as_one():
    first = [*calls(0, 20), (20, 41), *calls(41, 20)]
    assert best_rate([*first, (0, 21), *calls(21, 19), (40, 62)], 10) == pytest.approx(1)
