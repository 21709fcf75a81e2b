"""Winograd's minimal filtering, F(2x2, 3x3) and F(4x4, 3x3), after Lavin and Gray (2015).

A tile of the input and the filter are each transformed, multiplied place by place, and transformed
back. That takes 2.25 or 4 times fewer multiplications. The rounding error grows to about 1e-6 or
1e-5 of the tile's largest output. So an outlier, a NaN or an infinity would spoil outputs whose
windows do not hold it. Each call looks for such a tile, and then also convolves directly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxc.ir.arithmetic import fma, larger, smaller
from onnxc.ir.constants import Derived
from onnxc.ir.dtypes import FLOAT16, FLOAT32, INT32, INT64, Array, highest
from onnxc.ir.evaluation.deferred import DeferredMap
from onnxc.ir.expr import Expr, Load, Rewriter, binding, guard, inside, load, scalar, subexpressions
from onnxc.ir.graph import Graph, Node
from onnxc.ir.machine import Machine
from onnxc.ir.patterns import PaddedLoad, all_of, as_padded_load, conjuncts, is_weight, stored_as
from onnxc.ir.primitives import Bind, Contract
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Shape, Size, typical
from onnxc.ir.symbolic.indexing import loop_variables, stride_along
from onnxc.ir.symbolic.polynomial import Atom
from onnxc.ir.tracing.builder import Builder, current
from onnxc.ir.tracing.tensor import (
    Tensor,
    constant,
    contract,
    listed,
    reduce,
    reduce_tuples,
    tabulate,
)
from onnxc.ir.values import Value

_BYTES_PER_CYCLE = 5  # at which weights arrive from memory
_LEAST_GAIN = 1.25
_FILTERS_AT_ONCE = 512  # few enough for the cache, and for BLAS not to start its threads
# Magnitudes are compared as the bits of floats, which puts NaN above all and makes ratios sums.
_WIDEST_RATIO = 6 << 23  # 2**6, between the pixels of one tile
_LEAST_SHARE = 2.0**-24
_LARGEST_MAGNITUDE = 127 + 76 << 23  # 2**100 at the least share: the transforms might overflow
Transform = Callable[[Sequence[Expr]], list[Expr]]


@dataclass(frozen=True)
class _Method:
    """`size` outputs from `size + 2` inputs, along each axis."""

    size: int
    forward: Transform
    filters: Sequence[Sequence[float]]
    backward: Transform
    coefficients: Sequence[Sequence[float]]


def _forward_2(d: Sequence[Expr]) -> list[Expr]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _backward_2(m: Sequence[Expr]) -> list[Expr]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _forward_4(d: Sequence[Expr]) -> list[Expr]:
    even, odd = fma(d[2], -4, d[4]), fma(d[1], -4, d[3])
    wide_even, wide_odd = d[4] - d[2], d[3] - d[1]
    middle = [even + odd, even - odd, fma(wide_odd, 2, wide_even), fma(wide_odd, -2, wide_even)]
    return [fma(d[0] - d[2], 4, wide_even), *middle, fma(wide_odd, -4, d[5] - d[3])]


def _backward_4(m: Sequence[Expr]) -> list[Expr]:
    even, odd, wide_even, wide_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    last = fma(wide_odd, 8, odd) + m[5]
    return [m[0] + even + wide_even, fma(wide_odd, 2, odd), fma(wide_even, 4, even), last]


_METHODS = (
    _Method(
        2,
        _forward_2,
        [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]],
        _backward_2,
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
    _Method(
        4,
        _forward_4,
        np.divide(
            [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], 24
        ).tolist(),
        _backward_4,
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ),
)


@dataclass(frozen=True)
class _Axis:
    """An axis of the result. A tile's pixels are as far apart as the taps, so tiles interleave."""

    loop: Index
    dilation: int

    @property
    def reach(self) -> Size:
        """How much of the padded image the windows read."""
        return self.loop.extent + 2 * self.dilation

    def tiles(self, size: int) -> Size:
        return dims.ceil_div(self.loop.extent, size * self.dilation) * self.dilation

    def pixel(self, size: int, tile: Size, member: Size) -> Size:
        """Return where an input of a tile lies in the padded image."""
        return (tile // self.dilation * size + member) * self.dilation + tile % self.dilation

    def located(self, size: int) -> tuple[Size, Size]:
        """Return the tile of the current output, and which of its members that is."""
        step, phase = self.loop.dim // self.dilation, self.loop.dim % self.dilation
        return step // size * self.dilation + phase, step % size


@dataclass(frozen=True)
class _Convolution:
    """A 3x3 convolution of stride 1 and one group, with its channels last.

    The image that it slides over may be a view of its input, such as an enlarged or a mirrored one.
    """

    input: PaddedLoad
    weights: Expr
    outer: Sequence[Index]
    y: _Axis
    x: _Axis
    feature: Index
    steps: Shape
    channels: int
    features: int

    def pixel(self, image: Shape, row: Size, column: Size, channel: Size) -> tuple[Expr, Expr]:
        """Return whether some window reads the input at a place of the padded image, and what."""
        at: dict[Atom, Size] = dict(
            zip((*self.outer, self.y.loop, self.x.loop), (*image, row, column))
        )
        access, place = self.input.access, Rewriter(at | binding(self.steps, (0, 0, channel)))
        read = place.shape(access.indices)
        cropped = [axis for axis in (self.y, self.x) if not _reaches_end(self, axis)]
        is_wanted = inside([at[axis.loop] for axis in cropped], [axis.reach for axis in cropped])
        tests = inside(read, access.source.shape), *map(place, self.input.conditions), is_wanted
        return all_of(part for test in tests for part in conjuncts(test)), load(access.source, read)


def use_winograd(graph: Graph, machine: Machine) -> Graph:
    """Compute 3x3 convolutions with fewer multiplications, and slightly more rounding error."""

    def rewrite(node: Node) -> list[Node]:
        convolution = _as_convolution(node) if machine.has_microkernels else None
        method = convolution and _fastest_method(convolution, machine)
        if not convolution or not method:
            return [node]
        with Builder().active() as builder:
            _compute(convolution, method, node.output.shape)
        *nodes, last = (replace(new, origins=node.origins) for new in builder.nodes)
        return [*nodes, replace(last, outputs=node.outputs)]

    return graph.rewritten(rewrite)


def _as_convolution(node: Node) -> _Convolution | None:
    op = node.op
    if not isinstance(op, Contract) or op.extents[:-1] != (3, 3) or op.left.dtype != FLOAT32:
        return None
    padded, axes = as_padded_load(op.left), loop_variables(dims.indices(node.output.shape))
    stored = op.right if (halves := stored_as(op.right, FLOAT16)) is None else halves
    if padded is None or len(axes) < 3 or not (isinstance(stored, Load) and is_weight(stored)):
        return None
    *outer, y, x, feature = axes
    steps = dims.indices(op.extents, "k")
    channels, features = op.extents[-1], feature.extent
    if not (isinstance(channels, int) and isinstance(features, int)):
        return None
    if feature in op.left.variables or op.right.variables & {*outer, y, x}:
        return None
    down, along = (_as_axis(padded, *pair) for pair in zip((y, x), loop_variables(steps[:2])))
    if down is None or along is None:
        return None
    return _Convolution(padded, op.right, outer, down, along, feature, steps, channels, features)


def _as_axis(padded: PaddedLoad, loop: Index, tap: Index) -> _Axis | None:
    """The next tap must read what this one reads for some later output."""
    parts = padded.access, *padded.conditions
    sizes = [size for part in subexpressions(*parts) for size in part.sizes]
    for size in *sizes, *(x for atom in dims.nested_atoms(*sizes) for x in atom.arguments):
        stride, distance = stride_along(size, loop), stride_along(size, tap)
        if not (isinstance(stride, int) and isinstance(distance, int)):
            continue
        if stride and distance // stride > 0:
            axis = _Axis(loop, distance // stride)
            by_pixel = Rewriter({loop: dims.index("pixel", axis.reach) - tap.dim * axis.dilation})
            return None if any(tap in by_pixel(part).variables for part in parts) else axis
    return None


def _fastest_method(convolution: _Convolution, machine: Machine) -> _Method | None:
    """Estimate the cycles for one image. Transformed weights are larger, and must be fetched."""
    y, x, lanes = convolution.y, convolution.x, machine.lanes(FLOAT32)
    inputs, outputs = (-(-n // lanes) for n in (convolution.channels, convolution.features))

    def products(places: int, tiles: int) -> float:
        vectors = places * convolution.channels * outputs
        return max(vectors * tiles / 2, vectors * machine.vector_bytes / _BYTES_PER_CYCLE)

    def cycles(method: _Method) -> float:
        places, tiles = (method.size + 2) ** 2, typical(y.tiles(method.size) * x.tiles(method.size))
        return products(places, tiles) + places * tiles * 8 * (inputs + outputs)

    best = min(_METHODS, key=cycles)
    direct = products(9, typical(y.loop.extent * x.loop.extent))
    return best if cycles(best) * _LEAST_GAIN < direct else None


def _reaches_end(convolution: _Convolution, axis: _Axis) -> bool:
    """Return whether nothing lies beyond the last window. After a Slice or a Reshape, it may."""
    access = convolution.input.access
    beyond = Rewriter({axis.loop: axis.reach, **binding(convolution.steps, (0, 0, 0))})
    return any(
        stride_along(index, axis.loop) == 1 and dims.at_most(extent, beyond.size(index))
        for index, extent in zip(access.indices, access.source.shape)
    )


def _compute(convolution: _Convolution, method: _Method, shape: Shape) -> Tensor:
    y, x, size, span = convolution.y, convolution.x, method.size, method.size + 2
    outer = [axis.extent for axis in convolution.outer]
    tiles = [*outer, y.tiles(size), x.tiles(size)]

    def pixel(i: Shape, row: int) -> Expr:
        """The last tiles overhang, and must not take in what lies there."""
        *image, tile_y, tile_x, _, column, channel = i
        place = y.pixel(size, tile_y, row), x.pixel(size, tile_x, column)
        return guard(*convolution.pixel(tuple(image), *place, channel), 0)

    def along(axis: int, transform: Transform, tensor: Tensor, count: int) -> Tensor:
        def element(i: Shape) -> Expr:
            line = [tensor[*i[:axis], n, *i[axis + 1 :]] for n in range(span)]
            return listed(transform(line), i[axis])

        return tabulate([*tensor.shape[:axis], count, *tensor.shape[axis + 1 :]], element)

    is_rough = _has_outliers(convolution, size, tiles)
    direct = _direct(convolution, is_rough)
    half = tabulate(
        [*tiles, span, span, convolution.channels],
        lambda i: listed(method.forward([pixel(i, row) for row in range(span)]), i[-3]),
    )
    inputs, filters = along(-2, method.forward, half, span), _filters(convolution, method)
    sums = contract(
        [*tiles, span, span, convolution.features],
        [convolution.channels],
        lambda i, k: inputs[*i[:-1], *k],
        lambda i, k: filters[*i[-3:-1], *k, i[-1]],
    )
    rows, table = along(-3, method.backward, sums, size), constant(method.coefficients, FLOAT32)

    def output(_: Shape) -> Expr:
        """This last step goes pixel by pixel, so that any epilogue can follow it."""
        (tile_y, row), (tile_x, column) = y.located(size), x.located(size)
        image, feature = [axis.dim for axis in convolution.outer], convolution.feature.dim
        place = [*image, tile_y, tile_x, row]
        total = rows[*place, 0, feature] * table[column, 0]
        for n in range(1, span):
            total = fma(rows[*place, n, feature], table[column, n], total)
        plain = direct[0, *image, y.loop.dim, x.loop.dim, feature]
        return guard(scalar(is_rough) > 0, plain, total)

    return tabulate(shape, output)


def _has_outliers(convolution: _Convolution, size: int, tiles: Sequence[Size]) -> Size:
    """Return 1 if the pixels of some tile differ widely in their largest channel, and else 0."""
    y, x, images, unread = convolution.y, convolution.x, tiles[:-2], -1
    weights = _weights(convolution)
    shares = Tensor(Value.constant(Derived(_shares, FLOAT32, [convolution.channels], weights)))

    def magnitude(i: Shape, k: Shape) -> Expr:
        is_read, value = convolution.pixel(i[:-2], *i[-2:], *k)
        return guard(is_read, (value * shares[k]).bitcast(INT32) & highest(INT32), unread)

    padded = [*images, *(axis.tiles(size) * size + 2 * axis.dilation for axis in (y, x))]
    magnitudes = reduce("max", padded, [convolution.channels], magnitude)

    def extremes(i: Shape, k: Shape) -> tuple[Expr, Expr]:
        found = magnitudes[*i[:-2], y.pixel(size, i[-2], k[0]), x.pixel(size, i[-1], k[1])]
        return found, found & highest(INT32)  # which makes an unread pixel the largest

    most, least = reduce_tuples(
        tiles,
        [size + 2] * 2,
        extremes,
        [0, highest(INT32)],
        lambda a, b: [larger(a[0], b[0]), smaller(a[1], b[1])],
    )

    def is_rough(_: Shape, k: Shape) -> Expr:
        return (most[k] - least[k] > _WIDEST_RATIO) | (most[k] > _LARGEST_MAGNITUDE)

    found = reduce("or", [], tiles, lambda i, k: is_rough(i, k).cast(INT64))
    symbol = current().symbol("whether a convolution has outliers", 0, 1)
    current().emit(Bind(found.value, 0, symbol))
    return symbol.dim


def _shares(weights: Array) -> Array:
    """A channel counts as much as its weights do, or one in large units would hide the rest."""
    gains = np.abs(weights).max((0, 1, 3))
    return np.asarray(np.fmax(gains / (gains.max() or 1), _LEAST_SHARE))


def _direct(convolution: _Convolution, count: Size) -> Tensor:
    """Return `count` copies of the plain convolution. None cost neither time nor memory."""
    axes = *convolution.outer, convolution.y.loop, convolution.x.loop, convolution.feature
    padded = convolution.input
    left = guard(all_of(padded.conditions), padded.access, 0)
    return contract(
        [count, *(axis.extent for axis in axes)],
        [3, 3, convolution.channels],
        lambda i, _: Rewriter(dict(zip(axes, i[1:])))(left),
        lambda i, _: Rewriter(dict(zip(axes, i[1:])))(convolution.weights),
    )


def _weights(convolution: _Convolution) -> DeferredMap:
    shape = 3, 3, convolution.channels, convolution.features
    variables = [*convolution.steps, convolution.feature.dim]
    return DeferredMap(
        Rewriter(binding(variables, dims.indices(shape)))(convolution.weights), shape
    )


def _filters(convolution: _Convolution, method: _Method) -> Tensor:
    """They are transformed in float64, so that each is rounded only once."""
    transform, span = np.kron(method.filters, method.filters), method.size + 2
    shape = span, span, convolution.channels, convolution.features

    def transformed(weights: Array) -> Array:
        taps, filters = weights.reshape(9, -1), np.empty(shape, FLOAT32)
        for start in range(0, taps.shape[1], _FILTERS_AT_ONCE):
            part = np.s_[:, start : start + _FILTERS_AT_ONCE]
            filters.reshape(span**2, -1)[part] = transform @ taps[part]
        return filters

    return Tensor(Value.constant(Derived(transformed, FLOAT32, shape, _weights(convolution))))
