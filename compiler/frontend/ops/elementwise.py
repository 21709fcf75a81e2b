"""Arithmetic, comparison and logic on each element."""

from collections.abc import Callable
from functools import reduce

from onnxc.frontend.registry import operator
from onnxc.ir.arithmetic import is_nan, larger, power, smaller, sqrt, where
from onnxc.ir.dtypes import FLOAT64, INT64, is_float
from onnxc.ir.expr import Expr, scalar
from onnxc.ir.tensor import Tensor, elementwise

_UNARY = {
    "Abs": "abs",
    "Ceil": "ceil",
    "Erf": "erf",
    "Exp": "exp",
    "Floor": "floor",
    "Log": "log",
    "Neg": "neg",
    "Not": "not",
    "Sqrt": "sqrt",
    "Tanh": "tanh",
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: a / b,
    "And": lambda a, b: a & b,
    "Or": lambda a, b: a | b,
    "Xor": lambda a, b: a ^ b,
    "Equal": lambda a, b: a.equals(b),
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
}
_LARGEST_UNROLLED_POWER = 8


def _define_unary(op_type: str, op: str) -> None:
    @operator(op_type)
    def unary(x: Tensor) -> Tensor:
        return x.apply(op, x)


def _define_binary(op_type: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @operator(op_type)
    def binary(a: Tensor, b: Tensor, *, axis: int | None) -> Tensor:
        return function(a, _aligned(b, a, axis))


def _aligned(b: Tensor, a: Tensor, axis: int | None) -> Tensor:
    """Before opset 7, `axis` said where the second operand's shape starts in the first's."""
    return b if axis is None else b.reshape(b.shape + (1,) * (a.rank - a.axis(axis) - b.rank))


for _op_type, _op in _UNARY.items():
    _define_unary(_op_type, _op)
for _op_type, _function in _BINARY.items():
    _define_binary(_op_type, _function)


@operator("Pow")
def pow_(x: Tensor, y: Tensor, *, axis: int | None) -> Tensor:
    y = _aligned(y, x, axis)
    known = y.known() if y.size == 1 else None
    exponent = float("nan") if known is None else float(known.flat[0])

    def body(base: Expr, other: Expr) -> Expr:
        base = base.widened()
        if exponent in range(1, _LARGEST_UNROLLED_POWER + 1):
            return reduce(lambda total, _: total * base, range(1, int(exponent)), base)
        if is_float(base.dtype) and exponent == 0.5:
            return where(base.equals(-float("inf")), -base, sqrt(base) + 0.0)
        if is_float(base.dtype):
            return power(base, other.cast(base.dtype))
        if is_float(other.dtype):
            return power(base.cast(FLOAT64), other.cast(FLOAT64))
        return _integer_power(base, other.cast(INT64))

    return elementwise(lambda base, other: body(base, other).cast(x.dtype), x, y)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """Square and multiply. A larger exponent than 63 overflows unless the base is -1, 0 or 1."""
    result, square = scalar(1, base.dtype), base
    bits = where(abs(exponent) > 63, 62 + (exponent & 1), abs(exponent))
    for bit in range(6):
        result = where((bits & (1 << bit)).differs(0), result * square, result)
        square = square * square
    return where((exponent < 0) & abs(base).differs(1), 0, result)


@operator("Max")
def max_(*operands: Tensor) -> Tensor:
    return reduce(larger, operands)


@operator("Min")
def min_(*operands: Tensor) -> Tensor:
    return reduce(smaller, operands)


@operator("IsNaN")
def is_nan_(x: Tensor) -> Tensor:
    return is_nan(x)


@operator("Where")
def where_(condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    return where(condition, chosen, otherwise)
