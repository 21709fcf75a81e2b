"""Pooling over windows, or over whole images."""

from collections.abc import Sequence

from onnxc.frontend.registry import operator
from onnxc.frontend.window import Window, sliding_window
from onnxc.ir.arithmetic import where
from onnxc.ir.dims import Shape
from onnxc.ir.dtypes import INT64, highest, lowest
from onnxc.ir.expr import Expr, guard, inside, scalar
from onnxc.ir.indexing import ravel
from onnxc.ir.tensor import Tensor, reduce, reduce_tuples


def _tap(x: Tensor, window: Window, i: Shape, k: Shape, padding: float) -> Expr:
    at = window.positions(i[2:], k)
    return guard(inside(at, window.source), x[*i[:2], *at], padding)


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
        x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, bool(ceil_mode)
    )
    shape, least = x.shape[:2] + window.shape, lowest(x.dtype)
    y = reduce("max", shape, kernel_shape, lambda i, k: _tap(x, window, i, k, least))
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


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.rank), keepdims=True)
