"""`pack` and `unpack`, which cut axes into tiles. They become views, so they fuse or cancel."""

from tilewright.frontends.mlir.lowering.scope import Call, Value, lowers
from tilewright.frontends.mlir.syntax import DYNAMIC
from tilewright.ir.graph import expect
from tilewright.ir.sizes import Size, product
from tilewright.records import record


@record
class Tiling:
    """How a plain tensor of `rank` axes lies in a packed one."""

    rank: int
    outer: list[int]
    tiles: dict[int, Size]
    """The tile's size along each axis that is cut, in the order of the packed tensor."""

    @classmethod
    def of(cls, call: Call, rank: int, packed_rank: int) -> "Tiling":
        cut = call.op.integers("inner_dims_pos")
        outer = call.op.integers("outer_dims_perm", []) or list(range(rank))
        expect(sorted(outer) == list(range(rank)), f"{outer} is no order of {rank} axes")
        distinct = len(set(cut) & set(outer)) == len(cut) == packed_rank - rank
        expect(distinct, f"cutting the axes {cut} does not turn {rank} axes into {packed_rank}")
        sizes = call.mixed("static_inner_tiles", len(cut))
        for size in sizes:
            call.b.require_at_most(1, size, "a tile has the size <1>")
        return cls(rank, outer, dict(zip(cut, sizes, strict=True)))

    @property
    def groups(self) -> list[list[int]]:
        """For each plain axis, the packed axis that counts its tiles and the one within a tile."""
        inner = {axis: [self.rank + i] for i, axis in enumerate(self.tiles)}
        return [[self.outer.index(axis), *inner.get(axis, [])] for axis in range(self.rank)]

    @property
    def order(self) -> list[int]:
        return [axis for group in self.groups for axis in group]

    def packed_shape(self, given: tuple[Size, ...]) -> list[Size]:
        return [*given[: self.rank], *self.tiles.values()]

    def covered(self, packed: list[Size]) -> list[Size]:
        return [product(packed[axis] for axis in group) for group in self.groups]


@lowers("linalg.pack", "tensor.pack")
def pack(call: Call) -> Value:
    b, x, init = call.b, call.tensor(), call.tensor()
    pads = len(call.operands) > call.op.integers("static_inner_tiles").count(DYNAMIC)
    fill = call.element() if pads else None
    tiling = Tiling.of(call, x.rank, init.rank)
    shape, order = tiling.packed_shape(init.shape), tiling.order
    covered = tiling.covered(shape)
    if fill is not None:
        excess = [whole - size for whole, size in zip(covered, x.shape, strict=True)]
        x = b.pad(x, [0] * x.rank, excess, fill)
    split = b.reshape(b.conform(x, covered), [shape[axis] for axis in order])
    return b.conform(b.transpose(split, map(order.index, sorted(order))), init.shape)


@lowers("linalg.unpack", "tensor.unpack")
def unpack(call: Call) -> Value:
    b, x, init = call.b, call.tensor(), call.tensor()
    tiling = Tiling.of(call, init.rank, x.rank)
    shape = tiling.packed_shape(x.shape)
    x = b.reshape(b.transpose(b.conform(x, shape), tiling.order), tiling.covered(shape))
    for axis, size in enumerate(init.shape):
        b.require_at_most(size, x.shape[axis], "it unpacks <0> positions from tiles that hold <1>")
        x = b.slice(x, axis, 0, size)
    return x
