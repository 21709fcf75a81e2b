"""Convolutions, in any number of spatial dimensions."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnxc.frontend.ops.activation import swish
from onnxc.frontend.ops.normalization import per_channel
from onnxc.frontend.ops.operands import shaped
from onnxc.frontend.ops.slicing import concat, narrowed
from onnxc.frontend.ops.window import Window, sliding_window, transposed_window
from onnxc.frontend.registry import operator
from onnxc.ir.expr import Expr, guard, inside
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape, Size
from onnxc.ir.symbolic.indexing import ravel, unravel
from onnxc.ir.tracing.builder import current
from onnxc.ir.tracing.tensor import Tensor, contract, full, reduce, tabulate


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + per_channel(bias.cast(y.dtype), y)


@operator("Conv", widen=True)
def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    *,
    auto_pad: str,
    dilations: list[int] | None,
    group: int,
    pads: list[int] | None,
    strides: list[int] | None,
) -> Tensor:
    batch, channels, *source = x.shape
    features, depth, *kernel = weights.shape
    current().equal(channels, depth * group, "the channel count does not match the weights")
    current().equal(features % group, 0, "the remainder of the feature count over the groups")
    window = sliding_window(tuple(source), kernel, strides, dilations, pads, auto_pad)
    width = features // group

    def pixel(i: Shape, k: Shape) -> Expr:
        at = window.positions(i[3:], k[1:])
        return guard(inside(at, source), x[i[0], i[1] * depth + k[0], *at], 0)

    grouped = contract(
        [batch, group, width, *window.shape],
        [depth, *kernel],
        pixel,
        lambda i, k: weights[i[1] * width + i[2], *k],
    )
    y = grouped.reshape([batch, features, *window.shape])
    return with_bias(y, bias)


class _Phases(NamedTuple):
    """One axis of a transposed window, as dense convolutions whose results interleave.

    Tap t takes input n to position n * stride + t * dilation. Only every `spacing`-th position
    is reached, and those fall into `phases` classes. Phase p at step m is the position
    m * stride + p * dilation, which gets input m - j * `back` through tap p + j * `phases`.
    """

    spacing: int
    phases: int
    back: int
    taps: Size
    before: Size

    @staticmethod
    def of(window: Window) -> list["_Phases"]:
        axes = []
        for size, stride, dilation, before in zip(
            window.kernel, window.strides, window.dilations, window.before
        ):
            spacing = math.gcd(stride, dilation)
            phases, back = stride // spacing, dilation // spacing
            axes.append(_Phases(spacing, phases, back, dims.ceil_div(size, phases), before))
        return axes

    def locate(self, index: Size) -> tuple[Size, Size]:
        """Return the phase and the step of an element of the result."""
        reached = (index + self.before) // self.spacing
        phase = reached * pow(self.back, -1, self.phases) % self.phases
        return phase, reached // self.phases - phase * self.back // self.phases

    def steps(self, size: Size) -> tuple[Size, Size]:
        """Return the first step that a result of this size needs, and how many."""
        stride = self.phases * self.spacing
        first = self.before // stride - (self.phases - 1) * self.back // self.phases
        return first, (self.before + size - 1) // stride + 1 - first


def _is_reached(axes: list[_Phases], indices: Shape) -> Expr:
    return inside([(n + a.before) % a.spacing for a, n in zip(axes, indices)], [1] * len(axes))


def _overlapped(
    leading: Shape, window: Window, share: Callable[[Shape, Shape, Shape], Expr]
) -> Tensor:
    """Add share(leading indices, tap, place of the window) wherever that tap falls."""
    axes, start = _Phases.of(window), len(leading)

    def term(i: Shape, k: Shape) -> Expr:
        located = list(zip(axes, map(_Phases.locate, axes, i[start:]), k))
        tap = tuple(phase + j * a.phases for a, (phase, _), j in located)
        at = tuple(step - j * a.back for a, (_, step), j in located)
        exists = _is_reached(axes, i[start:]) & inside(tap + at, window.kernel + window.shape)
        return guard(exists, share(i[:start], tap, at), 0)

    return reduce("add", leading + window.source, [a.taps for a in axes], term)


def _by_overlapping(x: Tensor, weights: Tensor, group: int, window: Window) -> Tensor:
    """Multiply each pixel by the whole kernel, and add up the patches."""
    (batch, channels), depth = x.shape[:2], x.shape[1] // group
    taps_first = weights.transpose([0, *range(2, weights.rank), 1])
    patch = taps_first.shape[1:]
    filters = taps_first.reshape([channels, dims.product(patch)])
    patches = contract(
        [batch, group, filters.shape[1], *window.shape],
        [depth],
        lambda i, k: x[i[0], i[1] * depth + k[0], *i[3:]],
        lambda i, k: filters[i[1] * depth + k[0], i[2]],
    )
    return _overlapped(
        (batch, group, patch[-1]),
        window,
        lambda i, tap, at: patches[*i[:2], ravel((*tap, i[2]), patch), *at],
    )


def _by_phases(x: Tensor, weights: Tensor, group: int, window: Window) -> Tensor:
    """One convolution makes every phase as features of its own, if all have as many taps.

    It pads the input with zeros, so a weight that is not finite would put NaN at the edges.
    """
    batch, depth, width = x.shape[0], x.shape[1] // group, weights.shape[1]
    axes = _Phases.of(window)
    firsts, steps = zip(*map(_Phases.steps, axes, window.source))
    features, taps = (*(a.phases for a in axes), width), [a.taps for a in axes]

    def weight(i: Shape) -> Expr:
        *phase, feature = unravel(i[1], features)
        tap = (p + (a.taps - 1 - j) * a.phases for a, p, j in zip(axes, phase, i[3:]))
        return weights[i[0] * depth + i[2], feature, *tap]

    def pixel(i: Shape, k: Shape) -> Expr:
        at = [f + m - (a.taps - 1 - j) * a.back for a, f, m, j in zip(axes, firsts, i[3:], k[1:])]
        return guard(inside(at, window.shape), x[i[0], i[1] * depth + k[0], *at], 0)

    filters = tabulate([group, dims.product(features), depth, *taps], weight)
    phased = contract(
        [batch, *filters.shape[:2], *steps],
        [depth, *taps],
        pixel,
        lambda i, k: filters[*i[1:3], *k],
    )

    def interleaved(i: Shape) -> Expr:
        phase, step = zip(*map(_Phases.locate, axes, i[3:]))
        at = (m - first for m, first in zip(step, firsts))
        element = phased[*i[:2], ravel((*phase, i[2]), features), *at]
        return guard(_is_reached(axes, i[3:]), element, 0)

    return tabulate([batch, group, width, *window.source], interleaved)


def _is_known_finite(weights: Tensor) -> bool:
    known = weights.known()
    return known is not None and bool(np.isfinite(known).all())


@operator("ConvTranspose", widen=True)
def conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    *,
    auto_pad: str,
    dilations: list[int] | None,
    group: int,
    output_padding: list[int] | None,
    output_shape: list[int] | None,
    pads: list[int] | None,
    strides: list[int] | None,
) -> Tensor:
    """Neither way of computing this multiplies by zeros put between the inputs or the taps."""
    channels, width, *kernel = weights.shape
    x = shaped(x, [x.shape[0], channels, *x.shape[2:]], "the input")
    current().equal(channels % group, 0, "the remainder of the channel count over the groups")
    window = transposed_window(
        x.shape[2:], kernel, strides, dilations, pads, auto_pad, output_padding, output_shape
    )
    is_even = all(size % a.phases == 0 for size, a in zip(kernel, _Phases.of(window)))
    method = _by_phases if is_even and _is_known_finite(weights) else _by_overlapping
    y = method(x, weights, group, window)
    return with_bias(y.reshape([x.shape[0], group * width, *window.source]), bias)


@operator("Col2Im", widen=True)
def col2im(
    columns: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: list[int] | None,
    pads: list[int] | None,
    strides: list[int] | None,
) -> Tensor:
    image, block = tuple(image_shape.sizes()), tuple(block_shape.sizes())
    for size in block:
        current().require(1, "<=", size, "the block is empty")
    window = sliding_window(image, block, strides, dilations, pads, "NOTSET")
    batch, rows, count = columns.shape
    area = dims.product(block)
    current().require(rows % area, "==", 0, "the remainder of the row count over the block size")
    current().require(count, "==", dims.product(window.shape), "the number of blocks is wrong")
    return _overlapped(
        (batch, rows // area),
        window,
        lambda i, tap, at: columns[i[0], i[1] * area + ravel(tap, block), ravel(at, window.shape)],
    )


@operator("CausalConvWithState")
def causal_conv_with_state(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    past: Tensor | None,
    *,
    activation: str,
    dilation: int = 1,
) -> list[Tensor]:
    if activation not in ("none", "silu", "swish"):
        raise ValueError(f"unknown activation {activation!r}")
    if dilation < 1:
        raise ValueError("the dilation must be positive")
    batch, channels, length = x.shape
    taps = weights.shape[2]
    filters = weights.expand([channels, 1, taps])
    history = (taps - 1) * dilation
    past = full([batch, channels, history], 0, x.dtype) if past is None else past
    current().equal(past.shape[2], history, "the length of the past state")
    samples = concat(past, x, axis=2)
    y = contract(
        x.shape,
        [taps],
        lambda i, k: samples[*i[:2], i[2] + k[0] * dilation],
        lambda i, k: filters[i[1], 0, *k],
    )
    y = with_bias(y, bias)
    y = y if activation == "none" else swish(y)
    return [y.cast(x.dtype), narrowed(samples, 2, length, history)]
