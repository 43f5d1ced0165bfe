"""The ways in which a random model grows. Each takes a value and its shape, and gives a new one."""

import math
from contextlib import suppress

import numpy as np
from onnx import TensorProto

from tests.random_graphs.sketch import SIZES, Unsuitable, computed, require

FLOAT, BOOL, INT64 = TensorProto.FLOAT, TensorProto.BOOL, TensorProto.INT64


def static_axis(s, shape):
    axes = [axis for axis, size in enumerate(shape) if isinstance(size, int)]
    require(axes)
    return s.choose(axes)


def any_axis(s, shape):
    require(shape)
    return s.choose(range(len(shape)))


def broadcastable(s, shape):
    if not s.chance(5):
        return shape
    return [1 if s.chance(3) else size for size in shape[s.choose(range(len(shape) + 1)) :]]


def replaced(shape, axis, size):
    return [*shape[:axis], size, *shape[axis:][1:]]


def flags(rng, shape, kind):
    return np.asarray(rng.random(shape) < 0.5)


def unary(s, x, shape):
    kinds = ["Neg", "Abs", "Relu", "Relu", "Tanh", "Erf", "Sigmoid", "Gelu"]
    return s.node(s.choose(kinds), [x], shape)


def binary(s, x, shape):
    operands = s.shuffled([x, s.operand(broadcastable(s, shape))])
    return s.node(s.choose(["Add", "Sub", "Mul", "Max"]), operands, shape)


def where(s, x, shape):
    mask = broadcastable(s, shape)
    positive = s.node("Greater", [s.input(mask), s.constant(np.float32(0))], mask)
    return s.node("Where", [positive, x, s.operand(broadcastable(s, shape))], shape)


def matmul(s, x, shape):
    require(len(shape) >= 2)
    batch, size = broadcastable(s, shape[:-2]), s.choose(SIZES)
    if s.chance(3):
        operands, axis = [s.operand([*batch, size, shape[-2]]), x], -2
    else:
        operands, axis = [x, s.operand([*batch, shape[-1], size])], -1
    return s.scaled(s.node("MatMul", operands, replaced(shape, axis, size)), 0.125)


def dense(s, x, shape):
    require(len(shape) >= 2 and isinstance(shape[-1], int))
    size = s.choose([shape[-1], 16, 17, 48, 67, 130])
    result = replaced(shape, -1, size)
    y = s.node("MatMul", [x, s.weight([shape[-1], size], shape[-1])], result)
    return s.node("Add", [y, s.weight([size])], result) if s.chance(5) else y


def transpose(s, x, shape):
    require(shape)
    order = s.shuffled(range(len(shape)))
    return s.node("Transpose", [x], [shape[i] for i in order], perm=order)


def reshape(s, x, shape):
    """Recuts the static axes at the end."""
    least = max((axis + 1 for axis, size in enumerate(shape) if isinstance(size, str)), default=0)
    keep = s.choose(range(least, len(shape) + 1))
    total = math.prod(shape[keep:])
    factor = s.choose([n for n in range(1, total + 1) if total % n == 0])
    tail = [factor, total // factor] if keep < 3 and s.chance(7) else [total]
    return s.node("Reshape", [x, s.constant([0] * keep + tail)], shape[:keep] + tail)


def reduce(s, x, shape):
    axes, keep = sorted({any_axis(s, shape), any_axis(s, shape)}), s.chance(6)
    result = [1 if i in axes else n for i, n in enumerate(shape) if keep or i not in axes]
    kind = s.choose(["ReduceMax", "ReduceMin", "ReduceSum" if s.is_whole else "ReduceMean"])
    reduced = s.node(kind, [x, s.constant(axes)], result, keepdims=int(keep))
    return s.node("Add", [x, reduced], shape) if keep and s.chance(6) else reduced


def softmax(s, x, shape):
    return s.node("Softmax", [x], shape, axis=any_axis(s, shape))


def layer_norm(s, x, shape):
    require(shape)
    return s.node("LayerNormalization", [x, s.operand(shape[-1:])], shape, epsilon=0.1)


def sliced(s, x, shape):
    axis = static_axis(s, shape)
    start, step = s.choose(range(shape[axis])), s.choose([1, 1, 2, -1])
    stop = s.choose(range(start + 1, shape[axis] + 1)) if step > 0 else -shape[axis] - 1
    result = replaced(shape, axis, len(range(shape[axis])[start:stop:step]))
    return s.node("Slice", [x, *(s.constant([n]) for n in (start, stop, axis, step))], result)


def concat(s, x, shape):
    axis = any_axis(s, shape)
    size = s.choose([shape[axis], 1, 7, 16])
    operands = s.shuffled([x, s.operand(replaced(shape, axis, size))])
    result = replaced(shape, axis, computed("{} + {}", shape[axis], size))
    return s.node("Concat", operands, result, axis=axis)


def pad(s, x, shape):
    require(shape)
    pads = [s.choose(range(3)) * isinstance(size, int) for size in shape * 2]
    sums = map(sum, zip(pads, pads[len(shape) :], strict=False))
    result = [size + more if more else size for size, more in zip(shape, sums, strict=True)]
    fill = np.float32(s.choose([0, 2]))
    return s.node("Pad", [x, s.constant(pads), s.constant(fill)], result)


def gather(s, x, shape):
    axis = static_axis(s, shape)
    indices = s.rng().integers(-shape[axis], shape[axis], s.choose([1, 4, 19]))
    result = replaced(shape, axis, len(indices))
    return s.node("Gather", [x, s.constant(indices)], result, axis=axis)


def slide(s, sizes, dilates, ceil=False):
    """The attributes of a window, and the sizes of the result."""
    is_square = not s.chance(3)
    axes, counts = [], []
    for size in sizes:
        if not (axes and is_square):
            taps = s.choose([1, 3, 3, 3, 2, *[4, 5, 7] * (len(sizes) < 3)])
            stride = s.choose([1, 1, 1, 1, 2, 2, 3])
            dilation = s.choose([1, 1, 1, 1, 2, 3]) if dilates else 1
        reach = (taps - 1) * dilation
        before, after = reach // 2, reach - reach // 2
        if isinstance(size, int) and s.chance(3):
            before, after = s.choose(range(taps)), s.choose(range(taps))
            require(size + before + after > reach)
        room = before + after - reach - 1 + ceil * (stride - 1)
        count = (
            size
            if (room, stride) == (-1, 1)
            else computed("({} + {}) // {} + 1", size, room, stride)
        )
        if ceil:  # The last window must start within the input.
            require(isinstance(size, int) and (count - 1) * stride < size + before)
        axes.append((taps, stride, dilation, before, after))
        counts.append(count)
    window, strides, dilations, before, after = zip(*axes, strict=True)
    attributes = {"kernel_shape": window, "strides": strides, "dilations": dilations}
    return {**attributes, "pads": before + after}, counts


def channels_of(s, shape):
    """The groups of a convolution, and the inputs and outputs of each."""
    require(3 <= len(shape) <= 5 and isinstance(shape[1], int))
    groups = s.choose([1, 1, 1, shape[1], *(n for n in (2, 4) if shape[1] % n == 0)])
    inputs = shape[1] // groups
    return groups, inputs, s.choose([inputs, inputs, 1, 2] + [5, 16, 24, 32, 50] * (groups <= 4))


def conv(s, x, shape):
    groups, inputs, outputs = channels_of(s, shape)
    attributes, space = slide(s, shape[2:], dilates=True)
    filter = [groups * outputs, inputs, *attributes["kernel_shape"]]
    is_fed, terms = s.chance(1), math.prod(filter[1:])
    w = s.scaled(s.input(filter), terms**-0.5) if is_fed else s.weight(filter, terms)
    bias = [s.weight(filter[:1])] if s.chance(5) else []
    return s.node("Conv", [x, w, *bias], [shape[0], filter[0], *space], group=groups, **attributes)


def layer(s, x, shape, taps=None, is_depthwise=False):
    """The kind of convolution that networks are made of, and kernels are tuned for."""
    require(3 <= len(shape) <= 5 and isinstance(shape[1], int))
    rank, taps = len(shape) - 2, taps or s.choose([3, 3, 3, 1])
    channels = shape[1] if is_depthwise else s.choose([shape[1], 16, 24, 32, 64])
    filter = [channels, 1 if is_depthwise else shape[1], *[taps] * rank]
    operands = [x, s.weight(filter, math.prod(filter[1:])), s.weight([channels])]
    attributes = {
        "group": shape[1] // filter[1],
        "kernel_shape": filter[2:],
        "strides": [1] * rank,
        "dilations": [1] * rank,
        "pads": [taps // 2] * 2 * rank,
    }
    y = s.node("Conv", operands, replaced(shape, 1, channels), **attributes)
    return s.node("Relu", [y], s.shapes[y]) if s.chance(4) else y


def separable(s, x, shape):
    return layer(s, layer(s, x, shape, s.choose([3, 5]), is_depthwise=True), shape, 1)


def conv_transpose(s, x, shape):
    groups, inputs, outputs = channels_of(s, shape)
    window, strides = ([s.choose(sizes) for _ in shape[2:]] for sizes in ([1, 2, 3, 4], [1, 2, 2]))
    pads = [s.choose(range((taps + 1) // 2)) for taps in window]
    axes = zip(shape[2:], strides, window, pads, strict=True)
    space = [computed("({} - 1) * {} + {} - 2 * {}", *axis) for axis in axes]
    w = s.weight([shape[1], outputs, *window], inputs * math.prod(window))
    result = [shape[0], groups * outputs, *space]
    return s.node("ConvTranspose", [x, w], result, group=groups, strides=strides, pads=pads * 2)


def pool(s, x, shape):
    require(3 <= len(shape) <= 5)
    if s.chance(1):
        kind = s.choose(["GlobalMaxPool", "GlobalAveragePool"])
        return s.node(kind, [x], [*shape[:2], *[1] * len(shape[2:])])
    kinds = [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})]
    kind, options = s.choose(kinds)
    ceil = not options and s.chance(2)
    attributes, space = slide(s, shape[2:], dilates=False, ceil=ceil)
    return s.node(kind, [x], [*shape[:2], *space], ceil_mode=int(ceil), **attributes, **options)


def padding_mask(rng, shape, kind):
    return np.arange(shape[-1]) < rng.integers(kind == "normal", shape[-1] + 1, [*shape[:-1], 1])


def causal_mask(rng, shape, kind):
    return np.tri(*shape, max(shape[1] - shape[0], 0), dtype=bool)


def scattered_mask(rng, shape, kind):
    """Only extreme inputs mask a row whole."""
    return flags(rng, shape, kind) | ((np.arange(shape[-1]) == 0) & (kind == "normal"))


def attention(s, x, shape):
    """Spelled out or as the operator, and over `x` itself, other keys or a cache."""
    require(len(shape) >= 2 and isinstance(shape[-1], int))
    *batch, queries, features = shape
    is_operator = len(shape) == 4 and isinstance(shape[1], int) and s.chance(5)
    if is_operator and shape[1] % 2 == 0 and s.chance(5):
        batch[1] //= 2
    keys = s.choose([queries, queries, "m", 5, 70])
    k, v = (s.operand([*batch, keys, size]) for size in (features, s.choose([features, 5, 24])))
    if s.chance(3):
        k, v = caches(s, [k, v], len(batch))
    keys, result = s.shapes[k][-2], replaced(shape, -1, s.shapes[v][-1])
    scores = replaced(shape, -1, keys)
    masks = [
        None,
        ([queries, keys], causal_mask),
        ([*scores[:-2][:1], *[1] * len(scores[:-2][1:]), 1, keys], padding_mask),
        (scores, scattered_mask),
    ]
    mask = s.choose(masks)
    mask = mask and s.input(mask[0], BOOL, mask[1])
    if is_operator:
        if mask:  # ONNX Runtime wants a row for each query.
            full = replaced(s.shapes[mask], -2, queries)
            mask = s.node("Or", [mask, s.input([queries, 1], BOOL, nothing)], full)
        options = s.choose([{}, {"is_causal": 1}, {"softcap": 2.0}])
        return s.node("Attention", [x, k, v, mask or ""], result, **options)
    order = [*range(len(batch)), len(batch) + 1, len(batch)]
    turned = s.node("Transpose", [k], [*batch, features, keys], perm=order)
    y = s.scaled(s.node("MatMul", [x, turned], scores), features**-0.5)
    if mask:
        fill = s.constant(np.float32(s.choose([-np.inf, np.finfo(np.float32).min, -1e9, -1e4])))
        if s.chance(5):
            bias = s.node("Where", [mask, s.constant(np.float32(0)), fill], s.shapes[mask])
            y = s.node("Add", [y, bias], scores)
        else:
            y = s.node("Where", [mask, y, fill], scores)
    return s.node("MatMul", [s.node("Softmax", [y], scores, axis=-1), v], result)


def nothing(rng, shape, kind):
    return np.zeros(shape, bool)


def caches(s, values, axis):
    """Each value after what earlier calls gave it. Within a stream `n` is fixed, and `m` is not."""
    shapes = [list(s.shapes[x]) for x in values]
    fixed = [size for shape in shapes for size in replaced(shape, axis, 1)]
    require(not s.depth and all(isinstance(size, int) or size == "n" for size in fixed))
    length = f"past{len(s.shapes)}"
    s.lengths[length] = None
    presents = []
    for x, shape in zip(values, shapes, strict=True):
        s.lengths[length] = (past := s.input(replaced(shape, axis, length)), axis)
        grown = replaced(shape, axis, computed("{} + {}", length, shape[axis]))
        presents.append(s.node("Concat", [past, x], grown, axis=axis))
        s.state[presents[-1]] = past
    return presents


def cache(s, x, shape):
    return caches(s, [x], any_axis(s, shape))[0]


def memory(s, x, shape):
    """State that each call replaces."""
    require(not s.depth and all(isinstance(size, int) or size == "n" for size in shape))
    before = s.input(shape)
    after = s.node(s.choose(["Add", "Max", "Sub"]), [before, x], shape)
    s.state[after] = before
    return s.choose([after, before])


def body(s, x, shape):
    """A few steps from `x` to a value of that `shape`."""
    for _ in range(s.choose(range(1, 5))):
        y = grow(s, x, s.steps)
        x = y if s.shapes[y] == tuple(shape) else x
    return s.node("Identity", [x], shape)


def branch(s, x, shape):
    require(s.depth < 2)
    with s.region() as nodes:
        y = grow(s, grow(s, x, s.steps), s.steps)
        result = s.shapes[y]
        one = s.graph(nodes, [], {s.node("Identity", [y], result): FLOAT})
    other = s.operand(result)
    with s.region() as nodes:
        two = s.graph(nodes, [], {body(s, other, result): FLOAT})
    return s.node("If", [s.input([], BOOL, flags)], result, then_branch=one, else_branch=two)


def loop(s, x, shape):
    require(s.depth < 2)
    trips = s.choose([1, 2, 3, None])
    count = s.constant(trips) if trips else s.input([], INT64, few)
    with s.region() as nodes:
        counter, going, carried = s.named("i", []), s.named("going", []), s.named("y", shape)
        inputs = [s.declare(counter, INT64), s.declare(going, BOOL), s.declare(carried)]
        s.values.append(carried)
        outputs = {s.node("Identity", [going], []): BOOL, body(s, carried, shape): FLOAT}
        stacks = [[trips, *shape]] if trips and len(shape) < 4 and s.chance(4) else []
        outputs |= {body(s, carried, shape): FLOAT for _ in stacks}
        graph = s.graph(nodes, inputs, outputs)
    results = s.node("Loop", [count, s.constant(True), x], shape, *stacks, body=graph)
    return s.choose(results) if stacks else results


def few(rng, shape, kind):
    return np.asarray(rng.integers(4), np.int64)


def scan(s, x, shape):
    require(s.depth < 2 and len(shape) >= 2 and s.volume(shape[:1]) <= 20)
    item = shape[1:]
    first = s.operand(item)
    with s.region() as nodes:
        carried, row = s.named("y", item), s.named("row", item)
        after = s.node("Add", [s.scaled(carried, 0.5), body(s, row, item)], item)
        outputs = {after: FLOAT, body(s, after, item): FLOAT}
        graph = s.graph(nodes, [s.declare(carried), s.declare(row)], outputs)
    for output in graph.output:  # ONNX Runtime wants their shapes.
        output.CopyFrom(s.declare(output.name))
    return s.choose(s.node("Scan", [first, x], item, shape, body=graph, num_scan_inputs=1))


def grow(s, x, steps):
    """One more step, or `x` itself if the one that is drawn does not apply."""
    state = dict(s.state)
    with suppress(Unsuitable):
        y = s.choose(steps)(s, x, list(s.shapes[x]))
        s.values.append(y)
        return y
    s.state = state
    return x


COMMON = (
    *(unary, binary, binary, where, matmul, transpose, reshape, reduce, softmax, layer_norm),
    *(sliced, concat, pad, gather, branch, loop, scan),
)


def tensor(s):
    shape = [s.choose(SIZES) for _ in range(s.choose(range(1, 5)))]
    while s.volume(shape) > 30_000:
        del shape[0]
    return shape, (*COMMON, matmul, matmul, dense, conv, pool, attention, cache, memory)


def image(s):
    sides = s.choose([[(1, 7, 18, 70, "m")], *[[(1, 4, 9, 14, 18, "m")] * 2] * 4, [(2, 5, 6)] * 3])
    shape = [
        s.choose([1, 1, 2, "n"]),
        s.choose([1, 3, 8, 16, 16, 24, 32, 40]),
        *map(s.choose, sides),
    ]
    if s.volume(shape) > 30_000:
        shape[0] = 1
    return shape, (*COMMON, *[conv] * 12, *[pool, unary] * 4, *[conv_transpose, binary] * 2, memory)


def tokens(s):
    heads = s.choose([[], [2], ["n"], [1, 2], [1, 4], ["n", 2]])
    shape = [*heads, s.choose([1, 5, 19, 40, "m", "m"]), s.choose([8, 16, 24, 32, 40])]
    return shape, (*COMMON, *[dense, attention] * 7, layer_norm, unary, cache, memory)


def convnet(s):
    sides = [s.choose([7, 12, 14, 18, "m"]) for _ in range(s.choose([1, 2, 2, 2]))]
    shape = [s.choose([1, 1, 2]), s.choose([3, 16, 24, 32, 32, 48]), *sides]
    return shape, (*[layer] * 5, separable, conv, conv_transpose, pool, binary, binary, concat)


def transformer(s):
    shape, _ = tokens(s)
    return shape, (*[dense] * 4, *[attention] * 3, layer_norm, unary, binary, binary)


THEMES = (tensor, tensor, image, tokens, convnet, transformer)
"""Each gives a first input's shape, and the steps as often as they suit it."""
