"""Which nodes of a region should move: a minimum cut proposes them, and an exact count decides.

An exposed transpose costs its elements. One that a product absorbs costs next to nothing where it
stands, but a new one costs a share of its elements. So a small gain never changes the layout of
whole layers.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from functools import lru_cache

from tilewright.ir.graph import Node
from tilewright.ir.sizes import Shape, Size, estimate, known_le, product
from tilewright.passes.transposes.cut import SINK, SOURCE, Network
from tilewright.passes.transposes.layouts import Choice, PossibleTranspose, Region
from tilewright.records import record

_TIER = 1 << 20
"""The factor between prices, where any number of the lesser must not outweigh the greater."""

_EXPOSURE = 8
"""How many times more an exposed transpose costs than a new one that is absorbed."""


@record
class Tally:
    """The transposes that a set of moves leaves."""

    count: int
    elements: Size
    price: int


@record
class Move:
    nodes: list[Node]
    before: Tally
    after: Tally

    @property
    def gain(self) -> int:
        return self.before.price - self.after.price


def best_move(region: Region, transposes: Sequence[PossibleTranspose]) -> Move | None:
    before = _tally(transposes, ())
    # Hiding transposes in products may move more elements. Then the fewest elements will do.
    for element_price in (0, _TIER**2):
        side = _network(transposes, element_price).source_side()
        nodes = [node for node in region if node in side]
        if not nodes:
            break
        after = _tally(transposes, side)
        if after.price < before.price and _is_no_more(after.elements, before.elements):
            return Move(nodes, before, after)
    return None


def _is_no_more(a: Size, b: Size) -> bool:
    return known_le(a, b) or (not known_le(b, a) and estimate(a) < estimate(b))


@lru_cache(maxsize=1 << 10)
def _typical_count(shape: Shape) -> int:
    return max(estimate(product(shape)), 1)


def _holds(choice: Choice | None, moving: Collection[Hashable]) -> bool:
    return choice is None or choice.moves == (choice.node in moving)


def _is_needed(
    transpose: PossibleTranspose, readers: Sequence[Choice | None], moving: Collection[Hashable]
) -> bool:
    return _holds(transpose.given, moving) and any(_holds(reader, moving) for reader in readers)


def _prices(transpose: PossibleTranspose) -> list[tuple[int, list[Choice | None]]]:
    """What it costs to be there at all and to be exposed, with the readers that cause each."""
    price = _typical_count(transpose.value.shape) * _TIER
    return [
        (1 if _is_needed(transpose, transpose.readers, ()) else price, transpose.readers),
        (price * _EXPOSURE, transpose.exposing),
    ]


def _tally(transposes: Sequence[PossibleTranspose], moving: Collection[Hashable]) -> Tally:
    needed = [x for x in transposes if _is_needed(x, x.readers, moving)]
    shapes = Counter(x.value.shape for x in needed)
    return Tally(
        len(needed),
        sum(product(shape) * count for shape, count in shapes.items()),
        sum(price for x in needed for price, by in _prices(x) if _is_needed(x, by, moving)),
    )


def _network(transposes: Sequence[PossibleTranspose], element_price: int) -> Network:
    """The nodes that move are on the side of the source."""
    network = Network()
    for transpose in transposes:
        for price, readers in _prices(transpose):
            _charge(network, price, transpose.given, readers)
        if element_price:
            price = element_price * _typical_count(transpose.value.shape)
            _charge(network, price, transpose.given, transpose.readers)
    return network


def _charge(
    network: Network, price: int, given: Choice | None, readers: Sequence[Choice | None]
) -> None:
    """Charges `price` if `given` holds, and any of `readers`.

    A cut can only charge two nodes for choosing differently. A charge for choosing alike falls on
    one of them alone, which overprices some moves, and never the graph as it stands.
    """
    moving = [x.node for x in readers if x and x.moves]
    staying = [x.node for x in readers if x and not x.moves]
    certain = None in readers
    charges: list[tuple[Sequence[Hashable], Sequence[Hashable]]]
    if given is None:
        charges = [] if certain else [([SOURCE], staying), (moving, [SINK])]
    elif given.moves:
        charges = [([given.node], [SINK] if certain or moving else staying)]
    elif certain:
        charges = [([SOURCE], [given.node])]
    else:
        charges = [([SOURCE], staying), (moving, [given.node])]
    for tails, heads in charges:
        if tails and heads:
            network.charge(price, tails, heads)
