"""Pooling over windows, or over whole images."""

from collections.abc import Sequence

import numpy as np

from onnxc.frontend.ops.window import Window, sliding_window, transposed_window
from onnxc.frontend.registry import operator
from onnxc.ir.arithmetic import power, sqrt, where
from onnxc.ir.dtypes import INT64, highest, is_float, lowest
from onnxc.ir.expr import Expr, guard, inside, scalar
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape, Size
from onnxc.ir.symbolic.indexing import ravel
from onnxc.ir.tracing.builder import current
from onnxc.ir.tracing.tensor import (
    Tensor,
    checked_index,
    full,
    reduce,
    reduce_tuples,
    scatter,
    tabulate,
)


def _tap(x: Tensor, window: Window, i: Shape, k: Shape, padding: float) -> Expr:
    at = window.positions(i[2:], k)
    return guard(inside(at, window.source), x[*i[:2], *at], padding)


def _pooled(op: str, x: Tensor, window: Window, padding: float) -> Tensor:
    """A window may be far larger than the image, as a way to pool all of it."""

    def term(i: Shape, k: Shape) -> Expr:
        return _tap(x, window, i, window.near_source(i[2:], k), padding)

    return reduce(op, x.shape[:2] + window.shape, window.useful_taps, term)


def _meets_source(window: Window) -> Tensor:
    def is_inside(i: Shape, k: Shape) -> Expr:
        return inside(window.positions(i, k), window.source)

    return reduce("or", window.shape, window.kernel, is_inside)


@operator("MaxPool", widen=True)
def max_pool(
    x: Tensor,
    *,
    auto_pad: str,
    dilations: list[int] | None,
    kernel_shape: list[int],
    pads: list[int] | None,
    strides: list[int] | None,
    output_count: int,
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> list[Tensor]:
    window = sliding_window(
        x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode
    )
    shape, least = x.shape[:2] + window.shape, lowest(x.dtype)
    y = _pooled("max", x, window, least)
    if is_float(x.dtype) and max(window.dilations) > 1:  # the taps may straddle the whole image
        y = where(_meets_source(window), y, float(np.finfo(x.dtype).min))
    if output_count == 1:
        return [y]

    def candidate(i: Shape, k: Shape) -> list[Expr]:
        at, order = window.positions(i[2:], k), -1 if storage_order else 1
        place = ravel(i[:2] + at[::order], x.shape[:2] + window.source[::order])
        rank = where(inside(at, window.source), scalar(ravel(k, window.kernel)), highest(INT64))
        return [_tap(x, window, i, k, least), rank, scalar(place)]

    def first_largest(best: Sequence[Expr], other: Sequence[Expr]) -> list[Expr]:
        wins = (other[0] > best[0]) | (~(other[0] < best[0]) & (other[1] < best[1]))
        return [where(wins, new, old) for old, new in zip(best, other)]

    identity = [least, highest(INT64), -1]
    return [y, reduce_tuples(shape, kernel_shape, candidate, identity, first_largest)[2]]


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None,
    *,
    kernel_shape: list[int],
    pads: list[int] | None,
    strides: list[int] | None,
) -> Tensor:
    for size, expected in zip(indices.shape, x.shape, strict=True):
        current().equal(size, expected, "the indices and the values differ in shape")
    window = transposed_window(x.shape[2:], kernel_shape, strides, None, pads)
    shape = x.shape[:2] + window.source if output_shape is None else output_shape.sizes()
    size = dims.product(shape)
    flat = scatter(
        full([size], 0, x.dtype),
        x.shape,
        lambda k: [checked_index(indices[k], size)],
        x.__getitem__,
    )
    return flat.reshape(shape)


@operator("AveragePool", widen=True)
def average_pool(
    x: Tensor,
    *,
    auto_pad: str,
    dilations: list[int] | None,
    kernel_shape: list[int],
    pads: list[int] | None,
    strides: list[int] | None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    opset: int,
) -> Tensor:
    window = sliding_window(
        x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode
    )

    def taps(axis: int, start: Size) -> Size:
        """Padding may count, but what hangs over it only does in ONNX Runtime's older kernel."""
        before, after = window.before[axis], window.after[axis]
        is_whole = window.fits(axis) or auto_pad.startswith("SAME")
        counts_all = count_include_pad and (is_whole or opset < 19)
        if not ceil_mode and (counts_all or (is_whole and before == after == 0)):
            return kernel_shape[axis]
        size, dilation = window.source[axis], window.dilations[axis]
        first, stop = (
            dims.clamp(dims.ceil_div(edge - start, dilation), 0, kernel_shape[axis])
            for edge in ((-before, size + after) if count_include_pad else (0, size))
        )
        return stop - first

    def divisor(i: Shape) -> Expr:
        starts = window.positions(i, (0,) * len(i))
        return scalar(dims.maximum(dims.product(map(taps, range(len(i)), starts)), 1), x.dtype)

    return _pooled("add", x, window, 0) / tabulate(window.shape, divisor)


def _raised(x: Tensor, p: float) -> Tensor:
    return abs(x) if p == 1 else x * x if p == 2 else power(abs(x), p)


def _root(x: Tensor, p: float) -> Tensor:
    return x if p == 1 else sqrt(x) if p == 2 else power(x, 1 / p)


@operator("LpPool", widen=True)
def lp_pool(
    x: Tensor,
    *,
    auto_pad: str,
    dilations: list[int] | None,
    kernel_shape: list[int],
    p: float,
    pads: list[int] | None,
    strides: list[int] | None,
    ceil_mode: int = 0,
) -> Tensor:
    window = sliding_window(
        x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode
    )
    return _root(_pooled("add", _raised(x, p), window, 0), p)


@operator("GlobalLpPool", widen=True)
def global_lp_pool(x: Tensor, *, p: float) -> Tensor:
    return _root(_raised(x, p).sum(range(2, x.rank), keepdims=True), p)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.max(range(2, x.rank), keepdims=True)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.rank), keepdims=True)
