"""Evaluation at compile time: of ops on constants, and of a model's arithmetic on its shapes."""

from collections.abc import Sequence

import numpy as np

from tilewright.errors import InputError
from tilewright.ir.dtypes import BOOL, I32, I64, Array, DType, Scalar, working_type
from tilewright.ir.graph import Node, Op, TensorType
from tilewright.ir.indexing import Index
from tilewright.ir.ops import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Elementwise,
    Gather,
    Iota,
    MatMul,
    Reduce,
    Sizes,
    View,
)
from tilewright.ir.sizes import MAX_SIZE, Size, abbreviated, bounds, ints, is_static, terms

SMALL = 1024
"""The most elements that are spelled out for a broadcast, an iota or a tensor of sizes."""

GROWTH_LIMIT = 1 << 16
"""A folded result may take this many bytes, or as many as its constant operands do."""

WORK_LIMIT = 1 << 30
"""The most multiplications that folding one matmul may take."""

ORDINARY_SIZE = 256
"""Arithmetic that overflows at such sizes is not meant to compute one."""

_abbreviated = np.frompyfunc(abbreviated, 1, 1)


def evaluate(op: Op, operands: Sequence[Array]) -> Array:
    """The NumPy meaning of a primitive op, not yet rounded to the result's dtype."""
    if op.arithmetic:
        operands = [x.astype(working_type(x.dtype), copy=False) for x in operands]
    with np.errstate(all="ignore"):
        return op.evaluate(*operands)


def rounded(value: Array, type: TensorType) -> Array:
    with np.errstate(all="ignore"):
        return value.astype(type.dtype, copy=False)


def scalar_of(node: Node) -> Scalar | None:
    """The value of a node whose elements are all one constant."""
    while isinstance(node.op, View):
        node = node.operands[0]
    return node.op.scalar if isinstance(node.op, Constant) else None


def constant_of(node: Node) -> Array | None:
    """The contents of a constant, a static iota or a static broadcast of one of these."""
    op = node.op
    if isinstance(op, Constant):
        return op.value
    if isinstance(op, Iota) and isinstance(op.size, int) and op.size <= GROWTH_LIMIT:
        return op.evaluate()
    if isinstance(op, Broadcast) and is_static(op.shape) and bounds(node.type.count)[1] < 1 << 40:
        source = constant_of(node.operands[0])
        return None if source is None else op.evaluate(source)
    return None


def sizes_of(node: Node) -> Array | None:
    """The contents of a small integer or boolean tensor, as an object array of sizes."""
    op, count = node.op, node.type.count
    if not is_static(node.shape) or not isinstance(count, int) or count > SMALL:
        return None
    if isinstance(op, Sizes):
        return np.array(op.values, object).reshape(op.shape)
    if isinstance(op, Broadcast):
        source = sizes_of(node.operands[0])
        return None if source is None else op.evaluate(source)
    # Exporters carry sizes through i32. The builder has the run check that they fit.
    if isinstance(op, Cast) and op.dtype == I32 and isinstance(node.operands[0].op, Sizes):
        return _if_plausible(sizes_of(node.operands[0]), I32)
    value = constant_of(node)
    return value.astype(object) if value is not None and value.dtype.kind in "iub" else None


def origin_of(node: Node, index: Index) -> tuple[Node, Index]:
    """Follows one element back through static views and concatenations."""
    while all(is_static(x.shape) for x in node.operands) and not node.op.symbols():
        if isinstance(node.op, View):
            index = node.op.source_index(index, node.operands[0].shape)
            node = node.operands[0]
        elif isinstance(node.op, Concat):
            axis, position = node.op.axis, list(ints(index))
            parts = iter(node.operands)
            while position[axis] >= (length := ints((node := next(parts)).shape)[axis]):
                position[axis] -= length
            index = tuple(position)
        else:
            break
    return node, index


def may_fold(op: Op, operands: Sequence[Node]) -> bool:
    """A quick test that most nodes fail, as one of their operands is computed during the run."""
    for x in operands:
        source = x
        while isinstance(source.op, (Broadcast, Cast)):
            source = source.operands[0]
        if not (isinstance(source.op, (Constant, Sizes, Iota)) and is_static(x.shape)):
            return False
    return bool(operands) and op.foldable and not isinstance(op, Broadcast)


def fold(op: Op, operands: Sequence[Node], result: TensorType) -> Array | None:
    """The result if it is known now: an array of its dtype, or an object array of sizes.

    It takes what `may_fold`.
    """
    if not is_static(result.shape) or op.symbols():
        return None
    constants = [value for value in map(constant_of, operands) if value is not None]
    try:
        if len(constants) < len(operands):
            return _fold_sizes(op, operands, result)
        if _is_worth_folding(op, operands, result):
            return rounded(evaluate(op, constants), result)
    except InputError:
        pass  # A bad index is an error only if the run gets there.
    return None


def _stored_bytes(node: Node) -> int:
    if isinstance(node.op, Broadcast):
        return _stored_bytes(node.operands[0])
    return node.op.value.nbytes if isinstance(node.op, Constant) else 0


def _is_worth_folding(op: Op, operands: Sequence[Node], result: TensorType) -> bool:
    """Keeps narrow weights narrow, and broadcasts unexpanded."""
    work: Size = result.count * operands[0].shape[-1] if isinstance(op, MatMul) else 0
    largest = max(ints([work, *(x.type.count for x in operands)]))
    allowed = max(GROWTH_LIMIT, sum(map(_stored_bytes, operands)))
    return largest <= WORK_LIMIT and ints([result.nbytes])[0] <= allowed


def _fold_sizes(op: Op, operands: Sequence[Node], result: TensorType) -> Array | None:
    values = [value for value in map(sizes_of, operands) if value is not None]
    if len(values) < len(operands) or result.dtype not in (I64, I32, BOOL):
        return None
    if ints([result.count])[0] > SMALL:
        return None
    match op:
        case View() | Concat():
            return op.evaluate(*values)
        case Cast() if op.dtype in (I64, I32):
            return _if_plausible(values[0], op.dtype)
        case Gather() if all(is_static(index.flat) for index in values[1:]):
            return op.evaluate(values[0], *(index.astype(I64) for index in values[1:]))
        case Elementwise() if op.function.on_sizes:
            meaning = np.frompyfunc(op.function.on_sizes, len(values), 1)
            return _if_plausible(meaning(*values), result.dtype)
        case Reduce() if values[0].size and op.combiner.value.on_sizes:
            folded = values[0]
            for axis in reversed(op.axes):
                folded = np.frompyfunc(op.combiner.value.on_sizes, 2, 1).reduce(folded, axis)
            return _if_plausible(folded, result.dtype)
    return None


def _if_plausible(values: object, dtype: DType) -> Array | None:
    """Sizes never wrap, so a huge multiple or power of one, as in a hash, is left to the run."""
    sizes, most = np.asarray(values, object), 2**31 if dtype == I32 else 2**63
    for size in sizes.flat:
        if size is None or (isinstance(size, int) and dtype == I32 and not -most <= size < most):
            return None
        for atoms, factor in terms(size).items():
            if atoms and (
                abs(factor) > MAX_SIZE or abs(factor) * ORDINARY_SIZE ** len(atoms) >= most
            ):
                return None
    return np.asarray(_abbreviated(sizes), object)
