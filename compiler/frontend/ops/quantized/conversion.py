"""Conversions between real numbers and their quantized codes."""

from collections.abc import Callable

from onnxc.frontend.files.protos import element_type
from onnxc.frontend.ops.cast import converted
from onnxc.frontend.ops.indexing import require_shape
from onnxc.frontend.ops.slicing import with_axis
from onnxc.frontend.registry import OWN_DOMAIN, operator
from onnxc.ir.arithmetic import larger, rint, smaller, where
from onnxc.ir.dtypes import FLOAT32, FLOAT64, INT32, UINT8, DType, highest, is_float, lowest
from onnxc.ir.expr import Expr, const
from onnxc.ir.narrow import FLOAT8_E8M0
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape
from onnxc.ir.tracing.builder import current
from onnxc.ir.tracing.tensor import Formula, Tensor, constant, elementwise, reduce_tuples, tabulate


def spread(parameter: Tensor, x: Tensor, axis: int | None, block_size: int = 0) -> Tensor:
    """Return the scale or zero point of each element of `x`: one for all, or by slice or block."""
    if axis is None or parameter.size == 1 or (x.rank < 2 and axis == 1):
        current().equal(parameter.size, 1, "the number of scales or zero points")
        return Formula(x.shape, lambda _: parameter[(0,) * parameter.rank])
    along = x.axis(axis)
    if block_size > 0:
        blocks = with_axis(x.shape, along, dims.ceil_div(x.shape[along], block_size))
        require_shape(parameter, blocks, "the scales or zero points")
        return Formula(x.shape, lambda i: parameter[with_axis(i, along, i[along] // block_size)])
    if parameter.rank != 1:
        raise ValueError("without a block size, scales and zero points have at most one axis")
    current().require(parameter.size, "broadcasts to", x.shape[along], "the number of scales")
    return Formula(x.shape, lambda i: parameter[dims.stretch(i[along], parameter.size)])


def encoded(steps: Expr, zero: Expr, saturate: int = 1) -> Expr:
    """Return the nearest code, of the zero point's type, to a distance from that point."""
    steps, dtype = steps.widened(), zero.dtype
    if is_float(dtype):
        offset = zero.cast(steps.dtype)
        return converted(where(offset.equals(0), steps, steps + offset), dtype, saturate)
    if dtype.itemsize >= 4:  # float32 cannot hold this type's limits
        steps = steps.cast(FLOAT64)
    code = rint(steps) + zero.cast(steps.dtype)
    return smaller(larger(code, lowest(dtype)), highest(dtype)).cast(dtype)


def centered(x: Tensor, zero: Tensor | None, axis: int | None, block_size: int = 0) -> Tensor:
    """Return each code's exact distance from its zero point."""
    wide = FLOAT32 if is_float(x.dtype) else INT32
    if zero is None:
        return Formula(x.shape, lambda i: x[i].cast(wide))
    zeros = spread(zero, x, axis, block_size)
    return Formula(x.shape, lambda i: x[i].cast(wide) - zeros[i].cast(wide))


@operator("QuantizeLinear", since=10)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    *,
    axis: int | None = None,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int | None = None,
    saturate: int = 1,
) -> Tensor:
    if zero is None:
        zero = constant(0, element_type(output_dtype) if output_dtype else UINT8)
    elif output_dtype and element_type(output_dtype) != zero.dtype:
        raise ValueError("output_dtype is not the zero point's type")
    working = _division_type(scale.dtype, precision)
    scales, zeros = (spread(parameter, x, axis, block_size) for parameter in (scale, zero))
    return tabulate(
        x.shape, lambda i: encoded(x[i].cast(working) / scales[i].cast(working), zeros[i], saturate)
    )


def _division_type(scale: DType, precision: int | None) -> DType:
    """Only the opsets that have a `precision` attribute divide in a narrow type."""
    if precision:
        return element_type(precision)
    return scale if precision == 0 and is_float(scale) and scale != FLOAT8_E8M0 else FLOAT32


@operator("DequantizeLinear", since=10)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    *,
    axis: int | None = None,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    steps, scales = centered(x, zero, axis, block_size), spread(scale, x, axis, block_size)
    return tabulate(
        x.shape, lambda i: (steps[i].cast(FLOAT32) * scales[i].cast(FLOAT32)).cast(dtype)
    )


@operator("QuantizeLinear", domain="com.microsoft")
def microsoft_quantize(x: Tensor, scale: Tensor, zero: Tensor | None, *, axis: int = 1) -> Tensor:
    return quantize(x, scale, zero, axis=axis)


@operator("DequantizeLinear", domain="com.microsoft")
def microsoft_dequantize(x: Tensor, scale: Tensor, zero: Tensor | None, *, axis: int = 1) -> Tensor:
    return dequantize(x, scale, zero, axis=axis)


@operator("DynamicQuantizeLinear", since=11)
def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scale, zero = _grid((), x.shape, lambda _, k: x[k])
    return quantize(x, scale, zero), scale, zero


@operator("DynamicQuantizeRows", domain=OWN_DOMAIN)
def quantize_rows_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """DynamicQuantizeLinear, as if each row came in a call of its own."""
    scale, zero = _grid((*x.shape[:-1], 1), x.shape[-1:], lambda i, k: x[(*i[:-1], *k)])
    return elementwise(lambda a, step, at: encoded(a / step, at), x, scale, zero), scale, zero


def _grid(
    shape: Shape, extents: Shape, element: Callable[[Shape, Shape], Expr]
) -> tuple[Tensor, Tensor]:
    """Return the scales and zero points of bytes that span some elements, and zero."""
    least, most = reduce_tuples(
        shape,
        extents,
        lambda i, k: [element(i, k)] * 2,
        (0, 0),
        lambda a, b: (smaller(a[0], b[0]), larger(a[1], b[1])),
    )
    scale = elementwise(lambda a, b: where(a.equals(b), 1, (b - a) / highest(UINT8)), least, most)
    return scale, elementwise(lambda a, step: encoded(-a / step, const(0, UINT8)), least, scale)
