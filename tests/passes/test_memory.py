import random
from itertools import combinations

from tilewright.ir.sizes import Symbol
from tilewright.passes.memory import Buffer, plan_slots

N = Symbol("n")


def test_buffers_that_share_a_slot_are_never_live_together():
    rng = random.Random(0)
    starts = [rng.randrange(60) for _ in range(200)]
    buffers = [Buffer(rng.choice([64, N, N * N]), i, i + rng.randrange(6)) for i in starts]
    slots = plan_slots(buffers)
    assert sorted(map(id, (x for slot in slots for x in slot))) == sorted(map(id, buffers))
    assert all(a.last < b.first for slot in slots for a, b in combinations(slot, 2))
    assert len(slots) == max(sum(x.first <= step <= x.last for x in buffers) for step in range(70))


def test_a_buffer_returns_to_a_slot_of_its_size():
    buffers = [Buffer(size, step, step) for step in range(5) for size in (N, 4 * N)]
    assert [{x.nbytes for x in slot} for slot in plan_slots(buffers)] == [{N}, {4 * N}]
