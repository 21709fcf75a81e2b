"""Normalization by given or computed statistics."""

from onnxc.frontend.protos import element_type
from onnxc.frontend.registry import operator
from onnxc.ir.arithmetic import sqrt
from onnxc.ir.builder import current
from onnxc.ir.dtypes import FLOAT64
from onnxc.ir.tensor import Tensor


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Return values for axis 1 of `x`, and perhaps the axes after it, shaped to broadcast."""
    for size, expected in zip(values.shape, x.shape[1:] or (1,)):
        current().equal(size, expected, "a parameter's size differs from the channel count")
    return values.reshape(values.shape + (1,) * (x.rank - 1 - values.rank))


@operator("BatchNormalization", widen=True)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    output_count: int,
    training_mode: int = 0,
) -> list[Tensor]:
    statistics = []
    used_mean, used_variance = mean.cast(x.dtype), variance.cast(x.dtype)
    if training_mode or output_count > 1:
        axes = [0, *range(2, x.rank)]
        used_mean = x.mean(axes)
        centred = x - per_channel(used_mean, x)
        used_variance = (centred * centred).mean(axes)
        statistics = [
            old * momentum + new.cast(old.dtype) * (1 - momentum)
            for old, new in ((mean, used_mean), (variance, used_variance))
        ] + [used_mean, used_variance]
    factor = scale.cast(x.dtype) / sqrt(used_variance + epsilon)
    shift = bias.cast(x.dtype) - used_mean * factor
    return [x * per_channel(factor, x) + per_channel(shift, x), *statistics]


@operator("LayerNormalization", widen=True)
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None, *, axis: int, epsilon: float, stash_type: int
) -> list[Tensor]:
    axes, stash = range(x.axis(axis), x.rank), element_type(stash_type)
    wide = x.cast(stash) if stash == FLOAT64 else x
    mean = wide.mean(axes, keepdims=True)
    centred = wide - mean
    inverse_deviation = 1 / sqrt((centred * centred).mean(axes, keepdims=True) + epsilon)
    y = (centred * inverse_deviation).cast(x.dtype) * scale.expand(x.shape)
    if bias is not None:
        y += bias.expand(x.shape)
    return [y, mean.cast(stash), inverse_deviation.cast(stash)]
