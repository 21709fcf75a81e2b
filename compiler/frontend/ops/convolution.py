"""Convolutions, in any number of spatial dimensions."""

from onnxc.frontend.ops.normalization import per_channel
from onnxc.frontend.registry import operator
from onnxc.frontend.window import sliding_window
from onnxc.ir.builder import current
from onnxc.ir.dims import Shape
from onnxc.ir.expr import Expr, guard, inside
from onnxc.ir.tensor import Tensor, contract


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
    return y if bias is None else y + per_channel(bias, y)
