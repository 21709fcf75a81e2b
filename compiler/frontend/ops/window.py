"""The geometry of a sliding window, shared by convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape, Size

_LONG_KERNEL = 16


@dataclass(frozen=True)
class Window:
    """Every field has one entry for each spatial axis."""

    source: Shape
    kernel: Shape
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Shape
    after: Shape
    shape: Shape

    def positions(self, output: Shape, tap: Shape) -> Shape:
        """Return where a tap of the kernel falls in the source. It may be in the padding."""
        axes = zip(output, tap, self.strides, self.dilations, self.before, strict=True)
        return tuple(i * stride + k * dilation - before for i, k, stride, dilation, before in axes)

    def near_source(self, output: Shape, tap: Shape) -> Shape:
        """Return the tap of the kernel that one of the `useful_taps` stands for."""
        starts = self.positions(output, (0,) * len(tap))
        axes = zip(tap, starts, self.dilations, self.kernel, self.useful_taps)
        return tuple(
            k + dims.clamp(dims.ceil_div(-start, dilation), 0, whole - count)
            for k, start, dilation, whole, count in axes
        )

    @cached_property
    def useful_taps(self) -> Shape:
        """As many taps as can meet the source at once. A short kernel keeps its fixed length."""
        axes = zip(self.kernel, self.source, self.dilations)
        return tuple(
            dims.minimum(k, dims.ceil_div(size, dilation)) if dims.at_most(_LONG_KERNEL, k) else k
            for k, size, dilation in axes
        )

    def room(self, axis: int) -> Size:
        """Return by how much the padded source is longer than the kernel's span."""
        span = (self.kernel[axis] - 1) * self.dilations[axis] + 1
        return self.source[axis] + self.before[axis] + self.after[axis] - span

    def fits(self, axis: int) -> bool:
        """Return whether a source that is not empty has whole windows only, when rounding down."""
        room = self.room(axis)
        is_roomy = dims.at_most(0, room) or dims.at_most(self.source[axis] - 1, room)
        return is_roomy or self.strides[axis] == 1


def sliding_window(
    source: Shape,
    kernel: Sequence[Size],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
    ceil_mode: int | None = None,
) -> Window:
    """Only pooling has a `ceil_mode`."""
    rank = len(source)
    strides, dilations, pads = _completed(rank, kernel, strides, dilations, pads, auto_pad)
    axes: list[tuple[Size, Size, Size]] = []
    for axis, (size, stride) in enumerate(zip(source, strides)):
        span = (kernel[axis] - 1) * dilations[axis] + 1
        if auto_pad.startswith("SAME"):
            count = dims.ceil_div(size, stride)
            total = dims.maximum((count - 1) * stride + span - size, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            axes.append((before, total - before, count))
            continue
        before, after = (0, 0) if auto_pad == "VALID" else (pads[axis], pads[axis + rank])
        axes.append((before, after, (size + before + after - span) // stride + 1))
    befores, afters, counts = (tuple(axis[field] for axis in axes) for field in range(3))
    window = Window(source, tuple(kernel), strides, dilations, befores, afters, counts)
    return (
        window if ceil_mode is None or auto_pad.startswith("SAME") else _pooled(window, ceil_mode)
    )


def _pooled(window: Window, ceil_mode: int) -> Window:
    """Unlike a convolution's, the last window may hang over the end of the padding."""

    def count(axis: int) -> Size:
        room, stride = window.room(axis), window.strides[axis]
        most = dims.ceil_div(room, stride) + 1
        if ceil_mode:  # it may not start in the padding there
            starts = window.source[axis] + window.before[axis]
            return dims.minimum(most, dims.ceil_div(starts, stride))
        if window.fits(axis):
            return window.shape[axis]
        return dims.maximum(window.shape[axis], dims.minimum(most, 1))  # rounded toward zero

    return replace(window, shape=tuple(map(count, range(len(window.source)))))


def transposed_window(
    shape: Shape,
    kernel: Sequence[Size],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] | None = None,
    source: Sequence[int] | None = None,
) -> Window:
    """Return the window that makes `shape`, for operators that go back to its source."""
    rank = len(shape)
    strides, dilations, pads = _completed(rank, kernel, strides, dilations, pads, auto_pad)
    axes: list[tuple[Size, Size, Size]] = []
    for axis, (count, extra) in enumerate(zip(shape, output_padding or [0] * rank, strict=True)):
        reach = (count - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1 + extra
        if source or auto_pad.startswith("SAME"):
            size = source[axis - rank] if source else count * strides[axis]
            before = (dims.maximum(reach - size, 0) + (auto_pad != "SAME_UPPER")) // 2
        else:
            before, after = (0, 0) if auto_pad == "VALID" else (pads[axis], pads[axis + rank])
            size = reach - before - after
        axes.append((size, before, reach - size - before))
    sizes, befores, afters = (tuple(axis[field] for axis in axes) for field in range(3))
    return Window(sizes, tuple(kernel), strides, dilations, befores, afters, shape)


def _completed(
    rank: int,
    kernel: Sequence[Size],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    if {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ValueError(f"the window's attributes do not describe {rank} spatial axes")
    if min(*strides, *dilations, 1) < 1:
        raise ValueError("strides and dilations must be positive")
    if auto_pad not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"unknown auto_pad {auto_pad!r}")
    return strides, dilations, pads
