"""What each scalar operation means, in NumPy. Every target must agree with this table.

Operands have one type, which is also the result's, except for comparisons and selections.
Integers wrap. Integer `div` rounds toward zero, `rem` takes the dividend's sign, and both give
zero for a zero divisor. `min` and `max` propagate NaN. Shifts by the type's width or more shift
everything out. Every operation rounds on its own: only `fma` fuses a multiply with an add.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxc.ir.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Array,
    DType,
    is_float,
    is_integer,
)


def _divide(left: Array, right: Array) -> Any:
    if is_float(left.dtype):
        return left / right
    return (left - np.fmod(left, right)) // right


def _fma(left: Array, right: Array, addend: Array) -> Any:
    """A target rounds a * b + c once if it can, and else twice."""
    return (left.astype(FLOAT64) if is_float(left.dtype) else left) * right + addend


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _rounded_to_odd(x: Array) -> Array:
    """Return float32s that round to a narrower float as `x` would. ml_dtypes may round twice."""
    if is_integer(x.dtype) and x.dtype.itemsize == 8:  # first to the 53 bits of a float64
        sticky = x >> 11 << 11 | np.minimum(x & 0x7FF, 1) << 11
        x = np.where(np.abs(x.astype(FLOAT64)) < 2.0**53, x, sticky)
    wide = x.astype(FLOAT64)
    nearest = wide.astype(FLOAT32)
    truncated = nearest.view(INT32) - (np.abs(nearest) > np.abs(wide))
    return np.asarray(truncated | (nearest != wide), INT32).view(FLOAT32)


def _to_signed(x: Array, dtype: DType) -> Array:
    limit = 2.0 ** (8 * dtype.itemsize - 1)
    fits = np.abs(x) < limit
    return (x if fits.all() else np.where(fits, x, x.dtype.type(-limit))).astype(dtype)


def _to_integer(x: Array, dtype: DType) -> Array:
    """Return int32 or int64, whose low bits are the result."""
    x = x.astype(FLOAT32) if x.dtype.itemsize < 4 else x
    if dtype.name == "uint64":
        is_high = x >= 2.0**63
        low = _to_signed(np.where(is_high, x - x.dtype.type(2.0**63), x), INT64)
        return np.where(is_high, low ^ np.iinfo(INT64).min, low)
    is_short = dtype.name in ("int8", "uint8", "int16", "uint16", "int32")
    return _to_signed(x, INT32 if is_short else INT64)


def cast(x: Array, dtype: DType) -> Array:
    """Convert as C does on x86, which is what ONNX Runtime's users have seen.

    A float becomes an int32 or an int64, and then wraps to a narrower type. If it is NaN or beyond
    that int32 or int64, it becomes their lowest.
    """
    if is_float(x.dtype) and is_integer(dtype):
        x = _to_integer(x, dtype)
    elif x.dtype == FLOAT64 and dtype == FLOAT16:
        x = x.astype(FLOAT32)  # kernels round twice, as ONNX Runtime does
    elif is_float(dtype) and dtype.itemsize < 4 and dtype != FLOAT16 and x.dtype.itemsize >= 4:
        x = _rounded_to_odd(x)
    elif x.dtype != dtype and not (np.can_cast(x.dtype, dtype, "unsafe")):
        x = x.astype(FLOAT32)  # ml_dtypes has no direct casts between some narrow types
    return x.astype(dtype)


COMPARISONS = ("eq", "ne", "lt", "le")
SELECTIONS = ("select", "guard")  # a guard also keeps the arm that it rejects from loading
TRANSCENDENTAL: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "log": np.log,
    "pow": np.power,
    "erf": _erf,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "expm1": np.expm1,
    "log1p": np.log1p,
}
FLOAT_ONLY = (*TRANSCENDENTAL, "sqrt", "floor", "ceil", "rint")
BITWISE = ("and", "or", "xor", "not", "shl", "shr")
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **TRANSCENDENTAL,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": _fma,
    "div": _divide,
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "select": np.where,
    "guard": np.where,
}


def compute(op: str, operands: list[Array], dtype: DType) -> Array:
    """Apply an operation elementwise, with broadcasting. `dtype` is the result's."""
    with np.errstate(all="ignore"):
        if op == "cast":
            return cast(operands[0], dtype)
        if op == "bitcast":
            return operands[0].view(dtype)
        return np.asarray(_OPERATIONS[op](*operands), BOOL if op in COMPARISONS else dtype)
