import random
from itertools import combinations

import pytest

from tilewright.passes.transposes.cut import SINK, SOURCE, Network


@pytest.mark.parametrize("seed", range(40))
def test_cut_is_the_smallest_of_the_cheapest(seed):
    rng, vertices = random.Random(seed), range(6)
    charges = [
        (
            rng.randint(1, 5),
            [SOURCE] if rng.random() < 0.3 else rng.sample(vertices, rng.randint(1, 2)),
            [SINK] if rng.random() < 0.3 else rng.sample(vertices, rng.randint(1, 2)),
        )
        for _ in range(10)
    ]
    network = Network()
    for charge in charges:
        network.charge(*charge)

    def cost(side):
        side = {SOURCE, *side}
        return sum(price for price, tails, heads in charges if side & {*tails} and {*heads} - side)

    sides = (side for size in range(7) for side in combinations(vertices, size))
    assert network.source_side() & {*vertices} == {*min(sides, key=cost)}
