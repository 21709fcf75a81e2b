"""Fourier transforms, and the windows and filters that go with them.

A signal's last axis holds its real part and, unless it has size 1, its imaginary part.
"""

import math
from collections.abc import Sequence

from onnxc.frontend.files.protos import element_type
from onnxc.frontend.ops.fft import transform
from onnxc.frontend.ops.operands import shaped
from onnxc.frontend.ops.slicing import narrowed
from onnxc.frontend.registry import operator
from onnxc.ir.arithmetic import exp, floor, log, where
from onnxc.ir.dtypes import FLOAT64
from onnxc.ir.expr import Expr, guard, scalar
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape, Size
from onnxc.ir.tracing.builder import current
from onnxc.ir.tracing.tensor import Tensor, tabulate


def _resized(x: Tensor, length: Size) -> Tensor:
    """Cut the signal axis, or extend it with zeros."""
    shape = [*x.shape[:-2], length, x.shape[-1]]
    return tabulate(shape, lambda i: guard(scalar(i[-2]) < x.shape[-2], x[i], 0))


def _positive(size: Tensor, name: str) -> Size:
    [value] = size.reshape(()).sizes()
    current().require(1, "<=", value, f"{name} is not positive")
    return dims.maximum(value, 1)


def _require_signal(x: Tensor) -> None:
    current().require(1, "<=", x.shape[-1], "the signal's last axis is empty")
    current().require(x.shape[-1], "<=", 2, "the signal's last axis has more than two parts")


@operator("DFT", since=17, widen=True, limits="specializes on its axis")
def dft(
    x: Tensor,
    dft_length: Tensor | None,
    axis_input: Tensor | None,
    *,
    axis: int = -2,
    inverse: int,
    onesided: int,
) -> Tensor:
    [axis] = map(x.axis, [axis] if axis_input is None else axis_input.ints())
    if axis == x.rank - 1:
        raise ValueError("the last axis holds the parts of complex numbers")
    _require_signal(x)
    order = [*(other for other in range(x.rank - 1) if other != axis), axis, x.rank - 1]
    length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    length = length if dft_length is None else _positive(dft_length, "dft_length")
    signal = _resized(x.transpose(order), length)
    if not inverse:
        y = transform(signal, -1, length // 2 + 1 if onesided else length)
    elif onesided:  # each bin also stands for its mirror image, unless it is its own

        def counted(i: Shape) -> Expr:
            twice = scalar(2 * i[-2])
            doubled = where(twice.equals(0) | twice.equals(length), signal[i], 2 * signal[i])
            return where(twice <= length, doubled, 0)

        y = narrowed(transform(tabulate(signal.shape, counted), 1, length), x.rank - 1, 0, 1)
    else:
        y = transform(signal, 1, length)
    return (y / length if inverse else y).transpose([order.index(n) for n in range(x.rank)])


@operator("STFT", since=17, widen=True)
def stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None,
    frame_length: Tensor | None,
    *,
    onesided: int,
) -> Tensor:
    signal = signal.reshape([*signal.shape, 1]) if signal.rank == 2 else signal
    _require_signal(signal)
    batch, total, parts = signal.shape
    step, length = _positive(frame_step, "frame_step"), total if window is None else window.size
    length = length if frame_length is None else _positive(frame_length, "frame_length")
    current().require(length, "<=", total, "a frame is longer than the signal")
    frames = tabulate(
        [batch, (total - length) // step + 1, length, parts],
        lambda i: signal[i[0], i[1] * step + i[2], i[3]],
    )
    if window is not None:
        frames *= shaped(window, [length], "the window").reshape([length, 1])
    return transform(frames, -1, length // 2 + 1 if onesided else length)


def _cosine_sum(size: Tensor, periodic: int, datatype: int, factors: Sequence[float]) -> Tensor:
    [length] = size.reshape(()).sizes()

    def element(i: Shape) -> Expr:
        angle = scalar(i[0], FLOAT64) * (2 * math.pi) / (length if periodic else length - 1)
        terms = (factor * angle.apply("cos", angle * n) for n, factor in enumerate(factors) if n)
        return sum(terms, scalar(factors[0], FLOAT64)).cast(element_type(datatype))

    return tabulate([length], element)


@operator("HannWindow", since=17)
def hann_window(size: Tensor, *, output_datatype: int, periodic: int) -> Tensor:
    return _cosine_sum(size, periodic, output_datatype, [0.5, -0.5])


@operator("HammingWindow", since=17)
def hamming_window(
    size: Tensor,
    *,
    alpha: float = 25 / 46,
    beta: float = 21 / 46,
    output_datatype: int,
    periodic: int,
) -> Tensor:
    return _cosine_sum(size, periodic, output_datatype, [alpha, -beta])


@operator("BlackmanWindow", since=17)
def blackman_window(size: Tensor, *, output_datatype: int, periodic: int) -> Tensor:
    return _cosine_sum(size, periodic, output_datatype, [0.42, -0.5, 0.08])


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_hertz: Tensor,
    upper_hertz: Tensor,
    *,
    output_datatype: int,
) -> Tensor:
    """Triangles with their corners on whole bins, evenly spaced in log(1 + hertz / 700)."""
    bands, length = _positive(num_mel_bins, "num_mel_bins"), _positive(dft_length, "dft_length")
    rate, lower, upper = (
        x.reshape(()).cast(FLOAT64)[()] for x in (sample_rate, lower_hertz, upper_hertz)
    )

    def corner(i: Shape) -> Expr:
        growth = exp(log((700 + upper) / (700 + lower)) * i[0] / (bands + 2))
        return floor(((700 + lower) * growth - 700) * (length + 1) / rate)

    corners = tabulate([bands + 2], corner)

    def weight(i: Shape) -> Expr:
        at, (left, peak, right) = scalar(i[0], FLOAT64), (corners[i[1] + n] for n in range(3))
        slope = where(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
        return where(at.equals(peak), 1, where((at > left) & (at < right), slope, 0))

    return tabulate([length // 2 + 1, bands], weight).cast(element_type(output_datatype))
