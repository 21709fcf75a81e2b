"""Convolutions, in any number of spatial dimensions."""

import math
from typing import NamedTuple

from onnxc.frontend.ops.activation import swish
from onnxc.frontend.ops.normalization import per_channel
from onnxc.frontend.ops.slicing import concat, narrowed
from onnxc.frontend.registry import operator
from onnxc.frontend.window import Window, sliding_window, transposed_window
from onnxc.ir import dims
from onnxc.ir.builder import current
from onnxc.ir.dims import Shape, Size
from onnxc.ir.expr import Expr, guard, inside
from onnxc.ir.indexing import ravel, unravel
from onnxc.ir.tensor import Tensor, contract, full, reduce, tabulate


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
    """One axis of a transposed convolution, as dense convolutions whose results interleave.

    Tap t takes input n to position n * stride + t * dilation. Only every `spacing`-th position
    is reached, and those fall into `phases` classes, which share out the taps. Phase p at
    step m is position m * stride + p * dilation, and reads input m - j * `back` with its tap j.
    """

    spacing: int
    phases: int
    back: int
    taps: Size
    first: Size
    steps: Size

    def locate(self, position: Size) -> tuple[Size, Size]:
        """Return the phase and the stored step of a position that taps can reach."""
        reached = position // self.spacing
        phase = reached % self.phases * pow(self.back, -1, self.phases) % self.phases
        return phase, reached // self.phases - phase * self.back // self.phases - self.first


def _phases(window: Window, axis: int) -> _Phases:
    stride, dilation, before = window.strides[axis], window.dilations[axis], window.before[axis]
    spacing = math.gcd(stride, dilation)
    count, back = stride // spacing, dilation // spacing
    first = before // stride - (count - 1) * back // count
    steps = (before + window.source[axis] - 1) // stride + 1 - first
    return _Phases(spacing, count, back, dims.ceil_div(window.kernel[axis], count), first, steps)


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
    """One convolution makes all phases as its features, so no zeros are put between inputs."""
    batch, channels, *space = x.shape
    _, width, *kernel = weights.shape
    channels = current().equal(channels, weights.shape[0], "the weights' channel count differs")
    current().equal(channels % group, 0, "the remainder of the channel count over the groups")
    window = transposed_window(
        tuple(space), kernel, strides, dilations, pads, auto_pad, output_padding, output_shape
    )
    depth, rank = channels // group, len(space)
    axes = [_phases(window, axis) for axis in range(rank)]
    counts, taps = tuple(a.phases for a in axes), [a.taps for a in axes]
    features = dims.product(counts) * width

    def weight(i: Shape) -> Expr:
        *phase, feature = unravel(i[1], (*counts, width))
        at = [p + (a.taps - 1 - j) * a.phases for a, p, j in zip(axes, phase, i[3:])]
        return guard(inside(at, kernel), weights[i[0] * depth + i[2], feature, *at], 0)

    def pixel(i: Shape, k: Shape) -> Expr:
        at = [a.first + m - (a.taps - 1 - j) * a.back for a, m, j in zip(axes, i[3:], k[1:])]
        return guard(inside(at, space), x[i[0], i[1] * depth + k[0], *at], 0)

    filters = tabulate([group, features, depth, *taps], weight)
    phased = contract(
        [batch, group, features, *(a.steps for a in axes)],
        [depth, *taps],
        pixel,
        lambda i, k: filters[i[1], i[2], *k],
    )

    def interleaved(i: Shape) -> Expr:
        positions = [n + before for n, before in zip(i[3:], window.before)]
        phase, step = zip(*map(_Phases.locate, axes, positions))
        is_reached = inside([n % a.spacing for a, n in zip(axes, positions)], [1] * rank)
        return guard(is_reached, phased[*i[:2], ravel((*phase, i[2]), (*counts, width)), *step], 0)

    y = tabulate([batch, group, width, *window.source], interleaved)
    y = y.reshape([batch, group * width, *window.source])
    return with_bias(y, bias)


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

    def share(i: Shape, k: Shape) -> Expr:
        starts = [n - tap for n, tap in zip(i[2:], window.positions((0,) * len(k), k))]
        at, misses = zip(*((n // s, n % s) for n, s in zip(starts, window.strides)))
        is_hit = inside([*at, *misses], [*window.shape, *[1] * len(k)])
        row = i[1] * area + ravel(k, block)
        return guard(is_hit, columns[i[0], row, ravel(at, window.shape)], 0)

    return reduce("add", [batch, rows // area, *image], block, share)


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
