"""Operators that move data."""

import numpy as np
from onnx import numpy_helper

from fuzz.graphs import F32, I32, I64, U8, smallest
from fuzz.recipes.book import ANY, AXES, WIDE, fixed, flag, recipe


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
