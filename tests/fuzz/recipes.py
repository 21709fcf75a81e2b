"""How to add each operator to a random graph.

A recipe need not always be right, since what ONNX Runtime refuses is left out. But it must avoid
what ONNX Runtime accepts although the specification does not define it.
"""

from functools import partial

import numpy as np
import onnx.parser
from onnx import helper, numpy_helper

from fuzz.graphs import BOOL, F32, FLOATS, I8, I32, I64, INTEGERS, U8, RefusedError, smallest

NUMBERS = (*FLOATS, *INTEGERS)
WIDE = (*FLOATS, I64, I32)
ANY = (*NUMBERS, BOOL)
AXES = range(1, 6)
RECIPES = []


def recipe(op_types, weight=1, exact=False):
    """The function gets the graph, and a function that adds the node."""

    def register(function):
        for op_type in op_types.split():

            def apply(g, op_type=op_type):
                function(g, partial(g.add, op_type, exact=exact))

            RECIPES.extend([apply] * weight)
        return function

    return register


def fixed(size):
    if isinstance(size, tuple):
        raise RefusedError
    return size


def flag(g):
    return g.one_of(0, 1)


@recipe("Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Mish Reciprocal Sin Sinh Sqrt Tan")
@recipe("Celu Elu HardSigmoid HardSwish LeakyRelu Selu Sigmoid Softplus Softsign Tanh")
@recipe("Ceil Floor IsInf IsNaN Round ThresholdedRelu Dropout", exact=True)
@recipe("Relu", 4, exact=True)
def _on_floats(g, add):
    add(g.pick())


@recipe("Abs Neg Sign", exact=True)
def _on_numbers(g, add):
    add(g.pick(NUMBERS))


@recipe("Identity Shape Size Flatten", exact=True)
def _on_anything(g, add):
    add(g.pick(ANY, AXES))


@recipe("Gelu")
def _gelu(g, add):
    add(g.pick(), approximate=g.one_of("none", "tanh"))


@recipe("Shrink")
def _shrink(g, add):
    add(g.pick(), bias=0.25, lambd=g.one_of(0.5, 1.0))


@recipe("Add Mul", 6)
@recipe("Sub", 2)
@recipe("Equal Greater GreaterOrEqual Less LessOrEqual", exact=True)
def _binary(g, add):
    x = g.pick(NUMBERS)
    add(*g.random.sample([x, g.partner(x)], 2))


@recipe("Max Min", exact=True)
@recipe("Sum Mean")
def _variadic(g, add):
    x = g.pick(WIDE)
    add(x, *(g.partner(x) for _ in range(g.one_of(1, 2, 0))))


@recipe("Div", 2)
def _divide(g, add):
    x = g.pick(WIDE)
    add(x, g.partner(x, None, *g.one_of((1, 5), (-4, -1))))


@recipe("Mod")
def _mod(g, add):
    x = g.pick((I64, I32, F32))
    add(x, g.partner(x, None, *g.one_of((1, 5), (-4, -1))), fmod=int(x.dtype == F32) or flag(g))


@recipe("Pow")
def _power(g, add):
    x = g.pick()
    add(x, g.constant(g.one_of(2, 3, 0.5, -1, 1.5, 0), x.dtype))


@recipe("PRelu")
def _prelu(g, add):
    x = g.pick()
    add(x, g.new(x.shape[-1:], x.dtype))


def _logic(dtypes, operands, g, add):
    x = g.pick(dtypes)
    add(x, *(g.partner(x) for _ in range(operands - 1)))


recipe("And Or Xor")(partial(_logic, [BOOL], 2))
recipe("Not")(partial(_logic, [BOOL], 1))
recipe("BitwiseAnd BitwiseOr BitwiseXor")(partial(_logic, INTEGERS, 2))
recipe("BitwiseNot")(partial(_logic, INTEGERS, 1))


@recipe("BitShift")
def _shift(g, add):
    x = g.pick([U8])
    add(x, g.partner(x, None, 0, 8), direction=g.one_of("LEFT", "RIGHT"))


@recipe("Where", 3, exact=True)
def _where(g, add):
    x = g.pick(NUMBERS)
    add(g.partner(x, BOOL), *g.random.sample([x, g.partner(x)], 2))


@recipe("Clip", exact=True)
def _clip(g, add):
    x = g.pick(NUMBERS)
    add(x, g.one_of(g.new([], x.dtype), None), g.one_of(g.new([], x.dtype), None))


@recipe("Cast", 4, exact=True)
def _cast(g, add):
    x = g.pick(ANY)
    choices = (*WIDE, BOOL) if x.dtype in FLOATS else ANY  # a float must be in the type's range
    add(x, to=helper.np_dtype_to_tensor_dtype(g.one_of(F32, *choices)))


@recipe("CastLike", exact=True)
def _cast_like(g, add):
    add(g.pick(ANY), g.pick())


@recipe("ReduceL1 ReduceL2 ReduceLogSumExp ReduceProd ReduceSumSquare")
@recipe("ReduceMean", 2)
def _reduce_floats(g, add):
    x = g.pick(FLOATS, AXES, empty=False)
    add(x, g.ints(g.axes(x)), keepdims=flag(g))


@recipe("ReduceLogSum")
def _log_sum(g, add):
    x = g.pick(FLOATS, AXES, empty=False)
    add(g.add("Abs", x, exact=True), g.ints(g.axes(x)))  # shadows miss a sum that cancels inside


@recipe("ReduceSum", 2)
@recipe("ReduceMax ReduceMin", exact=True)
def _reduce(g, add):
    x = g.pick(WIDE, AXES)
    axes = [axis % x.rank if x.is_empty else axis for axis in g.axes(x)]  # ORT ignores the others
    add(x, None if g.chance(0.1) else g.ints(axes), keepdims=flag(g))


@recipe("ArgMax ArgMin")
def _arg(g, add):
    x = g.pick(NUMBERS, AXES, empty=False)
    add(x, axis=g.axis(x), keepdims=flag(g), select_last_index=flag(g))


@recipe("Softmax", 3)
@recipe("LogSoftmax Hardmax LpNormalization")
def _along_axis(g, add):
    x = g.pick(FLOATS, AXES)
    add(x, axis=g.one_of(-1, g.axis(x)))


@recipe("CumSum")
def _cumulative(g, add):
    x = g.pick(WIDE, AXES)
    add(x, g.ints(g.axis(x)), exclusive=flag(g), reverse=flag(g))


@recipe("TopK", exact=True)
def _top(g, add):
    x = g.pick(WIDE, AXES, empty=False)
    axis = g.axis(x)
    count = g.random.randint(1, smallest(x.shape[axis]))
    add(x, g.ints([count]), outputs=2, axis=axis, largest=flag(g))


@recipe("Unique", exact=True)
def _unique(g, add):
    add(g.pick((I64, I8), AXES, empty=False), outputs=4, sorted=flag(g))


@recipe("NonZero")
def _non_zero(g, add):
    add(g.pick(ANY, AXES))


@recipe("Compress", exact=True)
def _compress(g, add):
    x = g.pick(ANY, AXES)
    axis = g.axis(x)
    add(x, g.new([x.shape[axis]], BOOL), axis=axis)


@recipe("Transpose", 6, exact=True)
def _transpose(g, add):
    x = g.pick(ANY, range(2, 6))
    add(x, perm=g.random.sample(range(x.rank), x.rank))


@recipe("Reshape", 6, exact=True)
def _reshape(g, add):
    """Merge two axes or split one, and spell the rest as exporters do."""
    x = g.pick(ANY, AXES)
    axis = g.axis(x) % x.rank
    middle, stop = g.one_of(
        ([-1], axis + 2), ([g.one_of(2, 3, 4), -1], axis + 1), ([-1, 2], axis + 1)
    )
    if x.is_empty:
        add(x, g.add("Shape", x))
    elif g.chance(0.3):
        parts = g.add("Shape", x, end=axis), g.ints(middle), g.add("Shape", x, start=stop)
        add(x, g.add("Concat", *parts, axis=0))
    else:
        add(x, g.ints([*[0] * axis, *middle, *map(fixed, x.shape[stop:])]))


@recipe("Unsqueeze", 2, exact=True)
def _unsqueeze(g, add):
    x = g.pick(ANY)
    add(x, g.ints([g.axis(x, extra=1)]))


@recipe("Squeeze", 2, exact=True)
def _squeeze(g, add):
    x = g.pick(ANY, AXES)
    add(x, g.ints([g.axis(x)]))


@recipe("Expand", 2, exact=True)
def _expand(g, add):
    x = g.pick(ANY)
    sizes = [g.size() if size == 1 else 1 for size in [1, *x.shape]]
    add(x, g.add("Shape", g.partner(x)) if g.chance(0.4) else g.ints(sizes[flag(g) :]))


@recipe("Tile", exact=True)
def _tile(g, add):
    x = g.pick(ANY, AXES)
    add(x, g.ints([g.one_of(1, 1, 2, 3) for _ in x.shape]))


@recipe("Concat", 4, exact=True)
def _concat(g, add):
    x = g.pick(ANY, AXES)
    axis, shape = g.axis(x), x.shape
    shape[axis] = g.size(may_vary=True)
    others = [g.one_of(x, g.new(shape, x.dtype)) for _ in range(g.one_of(1, 2))]
    add(*g.random.sample([x, *others], len(others) + 1), axis=axis)


@recipe("Split", 2, exact=True)
def _split(g, add):
    x = g.pick(ANY, AXES, empty=False)
    axis = g.axis(x)
    if g.chance(0.5):
        add(x, outputs=2, num_outputs=2, axis=axis)
    else:
        first = g.random.randint(0, fixed(x.shape[axis]))
        add(x, g.ints([first, x.shape[axis] - first]), outputs=2, axis=axis)


@recipe("Slice", 4, exact=True)
def _slice(g, add):
    x = g.pick(ANY, AXES)
    axes = g.axes(x)[:2]
    forward = [(0, 2**63 - 1, 2), (1, 99, 1), (0, -1, 1), (-3, 99, 1), (0, 4, 1), (1, -1, 3)]
    runs = [g.one_of(*forward, (-1, -99, -1), (5, 0, -2)) for _ in axes]
    starts, ends, steps = map(g.ints, zip(*runs))
    add(x, g.new([len(axes)], I64, -2, 3) if g.chance(0.15) else starts, ends, g.ints(axes), steps)


@recipe("Pad", 2, exact=True)
def _pad(g, add):
    x = g.pick((*WIDE, U8), AXES, empty=False)
    mode = g.one_of("constant", "constant", "edge", "reflect", "wrap")
    pads = [min(g.one_of(0, 0, 1, 2), smallest(size) - 1) for size in x.shape * 2]
    add(x, g.ints(pads), g.one_of(None, g.new([], x.dtype)), mode=mode)


def _indices(g, shape, size):
    return g.new(shape, g.one_of(I64, I32), -smallest(size), smallest(size))


@recipe("Gather", 3, exact=True)
def _gather(g, add):
    x = g.pick(ANY, AXES, empty=False)
    axis = g.axis(x)
    shape = [g.size(may_vary=True) for _ in range(g.one_of(0, 1, 1, 2))]
    add(x, _indices(g, shape, x.shape[axis]), axis=axis)


@recipe("GatherElements", exact=True)
def _gather_elements(g, add):
    x = g.pick(ANY, AXES, empty=False)
    axis, shape = g.axis(x), x.shape
    shape[axis] = g.size()
    add(x, _indices(g, shape, x.shape[axis]), axis=axis)


@recipe("ScatterElements")
def _scatter_elements(g, add):
    x = g.pick((F32, I64), AXES, empty=False)
    axis, reduction = g.axis(x), g.one_of("add", "max", "min")
    updates = g.one_of(x, g.new(x.shape, x.dtype))
    add(x, _indices(g, x.shape, x.shape[axis]), updates, axis=axis, reduction=reduction)


@recipe("GatherND", exact=True)
def _gather_nd(g, add):
    x = g.pick(ANY, AXES, empty=False)
    depth = g.random.randint(1, x.rank)
    add(x, g.new([g.size(), depth], I64, 0, min(map(smallest, x.shape[:depth]))))


@recipe("ScatterND", exact=True)
def _scatter_nd(g, add):
    x = g.pick(WIDE, AXES, empty=False)
    rows = g.random.sample(range(smallest(x.shape[0])), min(smallest(x.shape[0]), 2))
    add(x, g.ints([[row] for row in rows]), g.new([len(rows), *x.shape[1:]], x.dtype))


@recipe("Trilu", exact=True)
def _triangle(g, add):
    add(g.pick(ANY, range(2, 6)), g.new([], I64, -2, 3), upper=flag(g))


@recipe("OneHot", exact=True)
def _one_hot(g, add):
    x = g.pick([I64], range(4), empty=False)
    add(x, g.ints(g.size()), g.new([2], F32), axis=g.axis(x, extra=1))


@recipe("EyeLike", exact=True)
def _eye(g, add):
    add(g.pick(WIDE, [2], empty=False), k=g.one_of(0, 1, -1))


@recipe("ConstantOfShape", exact=True)
def _filled(g, add):
    add(g.add("Shape", g.pick(ANY, AXES)), value=numpy_helper.from_array(np.float32([g.size()])))


@recipe("Range")
def _range(g, add):
    x = g.pick(ANY, AXES)
    add(g.ints(flag(g)), g.add("Gather", g.add("Shape", x), g.ints(g.axis(x))), g.ints(1 + flag(g)))


@recipe("ReverseSequence", exact=True)
def _reverse(g, add):
    x = g.pick(WIDE, range(2, 6), empty=False)
    add(x, g.new(x.shape[:1], I64, 1, smallest(x.shape[1]) + 1), batch_axis=0, time_axis=1)


@recipe("DepthToSpace SpaceToDepth", exact=True)
def _blocks(g, add):
    add(g.pick([F32], [4], empty=False), blocksize=2)


def _weights(g, shape, dtype):
    return g.new(shape, dtype, -0.5, 0.5)


@recipe("MatMul", 10)
def _matmul(g, add):
    x = g.pick(WIDE, AXES)
    kind = g.one_of("weights", "weights", "batched", "left", "self", "vector")
    if kind == "self" and x.rank > 1:
        order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        add(x, g.add("Transpose", x, perm=order, exact=True))
    elif kind == "left" and x.rank > 1:
        add(g.new([g.size(), x.shape[-2]], x.dtype), x)
    elif not x.is_empty or kind == "weights":  # ONNX Runtime leaves some empty sums unwritten
        batch = [g.one_of(size, 1) for size in x.shape[:-2]] if kind == "batched" else []
        add(x, g.new([*batch, x.shape[-1], g.size()][: 1 if kind == "vector" else 6], x.dtype))


@recipe("Gemm", 3)
def _gemm(g, add):
    x, turns, width = g.pick(FLOATS, [2], empty=False), (flag(g), flag(g)), g.size()
    shape = [x.shape[1 - turns[0]], width][:: -1 if turns[1] else 1]
    bias = g.one_of(None, g.new(g.one_of([width], [], [x.shape[turns[0]], 1]), x.dtype))
    scales = {"alpha": g.one_of(1.0, 0.5), "beta": g.one_of(1.0, -2.0)}
    add(x, g.new(shape, x.dtype), bias, transA=turns[0], transB=turns[1], **scales)


@recipe("Einsum", 2)
def _einsum(g, add):
    x = g.pick([F32], range(1, 5), empty=False)
    sizes = dict(zip("abcd", x.shape)) | {"z": g.size()}
    right = g.random.sample(list(sizes), g.random.randint(1, min(len(sizes), 3)))
    letters = sorted({*"abcd"[: x.rank], *right})
    result = g.random.sample(letters, g.random.randint(0, len(letters)))
    equation = f"{'abcd'[: x.rank]},{''.join(right)}->{''.join(result)}"
    add(x, g.new([sizes[letter] for letter in right], F32), equation=equation)


def _window(g, x):
    """Return a window that fits, whatever the padding."""
    window = {"kernel_shape": [], "strides": [], "dilations": [], "pads": []}
    for size in map(smallest, x.shape[2:]):
        width = min(g.one_of(3, 3, 1, 2, 5), size)
        window["kernel_shape"].append(width)
        window["strides"].append(g.one_of(1, 1, 1, 2, 3))
        window["dilations"].append(2 if 2 * width <= size and g.chance(0.2) else 1)
    if g.chance(0.5):
        return window | {"pads": [width // 2 for width in window["kernel_shape"]] * 2}
    return window | {"pads": [g.random.randrange(width) for width in window["kernel_shape"] * 2]}


def _groups(g, x):
    channels = fixed(x.shape[1])
    return g.one_of(1, 1, channels, 2 - channels % 2)


@recipe("Conv", 14)
def _convolution(g, add):
    x = g.pick([F32], [3, 4, 5], empty=False)
    groups, window = _groups(g, x), _window(g, x)
    filters = groups * (g.size() if groups < 3 else g.one_of(1, 1, 2))
    weights = _weights(g, [filters, x.shape[1] // groups, *window["kernel_shape"]], F32)
    add(x, weights, g.one_of(None, g.new([filters], F32)), group=groups, **window)


@recipe("ConvTranspose", 3)
def _transposed_convolution(g, add):
    x = g.pick([F32], [3, 4], empty=False)
    groups, window = _groups(g, x), _window(g, x)
    weights = _weights(g, [x.shape[1], g.one_of(1, 2, 5), *window["kernel_shape"]], F32)
    add(x, weights, group=groups, **window)


@recipe("MaxPool", 2, exact=True)
@recipe("AveragePool", 2)
@recipe("LpPool")
def _pool(g, add):
    x = g.pick([F32], [3, 4, 5], empty=False)
    add(x, **_window(g, x))


@recipe("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def _global_pool(g, add):
    add(g.pick([F32], [3, 4, 5], empty=False))


@recipe("LRN")
def _local_response(g, add):
    add(g.pick([F32], [4], empty=False), size=g.one_of(1, 3, 5), alpha=0.1)


@recipe("BatchNormalization", 3)
def _batch_norm(g, add):
    x = g.pick([F32], range(2, 6), empty=False)
    add(x, *(g.new(x.shape[1:2], F32, 0.5, 2) for _ in range(4)))


@recipe("InstanceNormalization")
def _instance_norm(g, add):
    x = g.pick([F32], [3, 4], empty=False)
    add(x, g.new(x.shape[1:2], F32), g.new(x.shape[1:2], F32), epsilon=0.01)


@recipe("GroupNormalization")
def _group_norm(g, add):
    x = g.pick([F32], [3, 4], empty=False)
    add(
        x,
        g.new(x.shape[1:2], F32),
        g.new(x.shape[1:2], F32),
        num_groups=_groups(g, x),
        epsilon=0.01,
    )


@recipe("LayerNormalization RMSNormalization", 2)
def _layer_norm(g, add):
    x = g.pick(FLOATS, AXES, empty=False)
    axis = g.one_of(-1, g.axis(x))
    add(x, g.new(x.shape[axis:], x.dtype), axis=axis, epsilon=0.01)


@recipe("Attention", 2)
def _attention(g, add):
    x = g.pick([F32], [4], empty=False)
    length = g.one_of(g.size(), x.shape[2])
    keys, values = (g.new([*x.shape[:2], length, width], F32) for width in (x.shape[3], g.size()))
    mask = g.one_of(None, g.new([x.shape[2], length], F32))
    add(x, keys, values, mask, is_causal=flag(g) if length == x.shape[2] else 0)


@recipe("Resize", 2)
def _resize(g, add):
    """Sizes such as 1.5 times 5 would put positions on ties that depend on rounding."""
    x = g.pick([F32], [4], empty=False)
    scales = g.constant([1, 1, g.one_of(2, 1, 4), g.one_of(2, 1)], F32)
    corners = g.one_of("half_pixel", "asymmetric")
    mode = g.one_of("nearest", "linear", "cubic")
    add(x, None, scales, mode=mode, coordinate_transformation_mode=corners)


@recipe("GridSample")
def _sample(g, add):
    x = g.pick([F32], [4], empty=False)
    grid = g.new([x.shape[0], g.size(), 3, 2], F32, -1.2, 1.2)
    add(x, grid, padding_mode=g.one_of("zeros", "border"), align_corners=flag(g))


def _recurrent(gates, g, add):
    x, hidden = g.pick([F32], [3], empty=False), g.size()
    direction, count = g.one_of(("forward", 1), ("reverse", 1), ("bidirectional", 2))
    weights = [g.new([count, gates * hidden, n], F32, -0.2, 0.2) for n in (x.shape[2], hidden)]
    add(x, *weights, outputs=2, hidden_size=hidden, direction=direction)


for _op_type, _gates in ("RNN", 1), ("GRU", 3), ("LSTM", 4):
    recipe(_op_type)(partial(_recurrent, _gates))


@recipe("QuantizeLinear", 2)
def _quantize(g, add):
    x = g.pick([F32])
    add(x, g.new([], F32, 0.05, 0.5), g.new([], g.one_of(U8, I8)))


@recipe("DequantizeLinear", 3)
def _dequantize(g, add):
    x = g.pick((U8, I8), AXES, empty=False)
    axis = g.axis(x)
    shape = g.one_of([], [x.shape[axis]])
    add(x, g.new(shape, F32, 0.05, 0.5), g.new(shape, x.dtype), axis=axis)


@recipe("MatMulInteger", 3)
def _integer_product(g, add):
    x = g.pick([U8], range(2, 5), empty=False)
    dtype = g.one_of(U8, I8)
    add(x, g.new([x.shape[-1], g.size()], dtype), g.new([], U8), g.one_of(None, g.new([], dtype)))


@recipe("ConvInteger", 2)
def _integer_convolution(g, add):
    x = g.pick([U8], [4], empty=False)
    window = _window(g, x)
    add(x, g.new([g.size(), x.shape[1], *window["kernel_shape"]], U8), g.new([], U8), **window)


@recipe("MatMul", 3)
def _spelled_attention(g, add):
    x, length = g.pick([F32], [3, 4]), g.size(may_vary=True)
    scores = add(x, _weights(g, [*x.shape[:-2], x.shape[-1], length], F32))
    if g.chance(0.5):
        scores = g.add(g.one_of("Add", "Mul"), scores, g.partner(scores))
    if not scores.is_empty:
        add(g.add("Softmax", scores), g.new([*x.shape[:-2], length, g.size()], F32))


@recipe("Div", 2)
def _spelled_normalization(g, add):
    x = g.pick(FLOATS, AXES, empty=False)
    centred = g.add("Sub", x, g.add("ReduceMean", x, axes := g.ints(g.axes(x))))
    add(centred, g.add("Add", g.add("ReduceL2", centred, axes), g.constant(0.1, x.dtype)))


@recipe("DequantizeLinear", 3)
def _quantized_layer(g, add):
    x = g.pick([F32], [2, 3, 4], empty=False)
    coding = g.constant(0.11, F32), g.constant(g.one_of(0, 100), g.one_of(U8, I8))
    x, width = add(g.add("QuantizeLinear", x, *coding), *coding), g.size()
    scales = g.new(g.one_of([], [width]), F32, 0.01, 0.05)
    if x.rank == 4:
        window = _window(g, x)
        codes = g.new([width, x.shape[1], *window["kernel_shape"]], I8)
        g.add("Conv", x, add(codes, scales, axis=0), **window)
    else:
        g.add("MatMul", x, add(g.new([x.shape[-1], width], I8), scales, axis=1))


def _statement(g, result, x, other):
    """Return the text of a node of a nested graph. A Concat or a Slice changes the shape."""
    return result + g.one_of(
        f" = Tanh({x})",
        f" = Add({x}, {other})",
        f" = Mul({other}, {x})",
        f" = Identity({other})",
        f" = Softmax({x})",
        f" = Concat<axis = -1>({x}, {other})",
    )


@recipe("If", 2)
def _if(g, add):
    x = g.pick([F32], AXES)
    other = g.one_of(x, g.new(x.shape, F32))
    results = {side: f"{side}_{len(g.nodes)}" for side in ("then_branch", "else_branch")}
    branches = {
        side: onnx.parser.parse_graph(f"g () => ({y}) {{ {_statement(g, y, x.name, other.name)} }}")
        for side, y in results.items()
    }
    add(g.new([], BOOL, is_input=True), captures=[x, other], **branches)


@recipe("Loop", 2)
def _loop(g, add):
    x = g.pick([F32], AXES)
    other = g.one_of(x, g.new(x.shape, F32))
    body = f"""g (int64 i, bool go, float[] old) => (bool on, new, row) {{
        on = Identity(go)
        {_statement(g, "new", "old", other.name)}
        row = ReduceSumSquare<keepdims = 0>(old)
    }}"""
    trips = g.new([], I64, 1, 4)
    add(trips, None, x, outputs=2, captures=[other], body=onnx.parser.parse_graph(body))


@recipe("Scan")
def _scan(g, add):
    x = g.pick([F32], range(2, 5), empty=False)
    body = "g (float[] old, float[] row) => (new, y) { new = Add(old, row)  y = Tanh(new) }"
    attributes = {"num_scan_inputs": 1, "scan_input_directions": [flag(g)]}
    add(g.new(x.shape[1:], F32), x, outputs=2, body=onnx.parser.parse_graph(body), **attributes)
