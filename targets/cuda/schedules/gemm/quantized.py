"""Put products with quantized weights on tensor cores, without rounding any operand.

A weight is a code times a scale, and 16 bits hold the code exactly. So tensor cores multiply the
codes, and the sum of each span of steps that share a scale is scaled in float32. The other operand
may be narrow or quantized too. If it is float32, it is the exact sum of three bfloat16 numbers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnxc.ir.arithmetic import where
from onnxc.ir.codes import operands_of
from onnxc.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, highest, is_integer, lowest
from onnxc.ir.expr import Apply, Const, Expr, Rewriter, subexpressions
from onnxc.ir.patterns import stored_as
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index
from onnxc.ir.symbolic.indexing import loop_variables, unravel

_SPANS = 32, 16
_UINT16, _UINT32 = np.dtype(np.uint16), np.dtype(np.uint32)


@dataclass(frozen=True)
class Quantized:
    """The product is that of the sum of `left`, of `right`, and of the `scales` of both sides.

    The scales are written over the loop in `spans`, which counts runs of `span` steps.
    """

    left: tuple[Expr, ...]
    right: Expr
    scales: tuple[Expr | None, Expr | None]
    spans: tuple[Index, ...]
    span: int


def as_quantized(left: Expr, right: Expr, steps: Sequence[Index]) -> Quantized | None:
    extents = tuple(step.extent for step in steps)
    for span in _SPANS if left.dtype == FLOAT32 else ():
        number = dims.index("span", dims.ceil_div(dims.product(extents), span))
        member = Index("member", span)
        in_spans = Rewriter(dict(zip(steps, unravel(number * span + member.dim, extents))))
        dtype = FLOAT16 if stored_as(left, FLOAT16) is not None else BFLOAT16
        if (weights := _as_codes(right, dtype, in_spans, member)) is None:
            continue
        parts, scale = _thirds(left), None
        if (narrow := stored_as(left, dtype)) is not None:
            parts = (narrow,)
        elif inputs := _as_codes(left, dtype, in_spans, member):
            parts, scale = inputs[:1], inputs[1]
        spans = tuple(loop_variables([number]))
        return Quantized(parts, weights[0], (scale, weights[1]), spans, span)
    return None


def _as_codes(
    operand: Expr, dtype: DType, in_spans: Rewriter, member: Index
) -> tuple[Expr, Expr | None] | None:
    """Return a factor that the type holds exactly, and any other, which is fixed within a span."""
    factors = operands_of(operand, "mul")
    for code, scale in [*zip(factors, factors[::-1]), (operand, None)]:
        scale = None if scale is None else in_spans(scale)
        is_fixed = scale is None or member not in scale.variables
        if is_fixed and code.loads and _grid(code).fits(dtype):
            return code.cast(FLOAT16) if dtype == FLOAT16 else _upper_half(code), scale
    return None


def _thirds(x: Expr) -> tuple[Expr, ...]:
    """Return three bfloat16 numbers that add up to a float32, the smallest first."""
    high = _upper_half(x)
    rest = where(abs(x).equals(math.inf), 0, x - high.cast(FLOAT32))
    middle = _upper_half(rest)
    return _upper_half(rest - middle.cast(FLOAT32)), middle, high


def _upper_half(x: Expr) -> Expr:
    """Return a float32 as a bfloat16, rounded towards zero."""
    return (x.bitcast(_UINT32) >> 16).cast(_UINT16).bitcast(BFLOAT16)


class _Grid(NamedTuple):
    """The multiples of a `unit`, which is a power of two, from `low` to `high`."""

    low: float
    high: float
    unit: float = 1

    def fits(self, dtype: DType) -> bool:
        if is_integer(dtype):
            return self.unit >= 1 and lowest(dtype) <= self.low and self.high <= highest(dtype)
        limits = ml_dtypes.finfo(dtype)
        largest = min(self.unit * 2 ** (limits.nmant + 1), float(limits.max))
        return self.unit >= float(limits.tiny) and max(-self.low, self.high) <= largest


_ANY = _Grid(-math.inf, math.inf, 0)


def _grid(root: Expr) -> _Grid:
    """Return numbers among which an expression's value is, whatever it loads."""
    grids: dict[Expr, _Grid] = {}
    for expr in subexpressions(root):
        dtype, exact = expr.dtype, _ANY
        grids[expr] = _Grid(lowest(dtype), highest(dtype)) if is_integer(dtype) else _ANY
        if isinstance(expr, Const) and math.isfinite(number := float(expr.value)):
            exact = _Grid(number, number, 1 / number.as_integer_ratio()[1])
        elif isinstance(expr, Apply) and all(grids[x] is not _ANY for x in expr.operands):
            exact = _exact_result(expr, grids[expr.operands[0]], grids[expr.operands[-1]])
        if (is_integer(dtype) or dtype == FLOAT32) and exact.fits(dtype):
            grids[expr] = exact
    return grids[root]


def _exact_result(expr: Apply, a: _Grid, b: _Grid) -> _Grid:
    match expr.op:
        case "cast":
            return a
        case "add":
            return _Grid(a.low + b.low, a.high + b.high, min(a.unit, b.unit))
        case "sub":
            return _Grid(a.low - b.high, a.high - b.low, min(a.unit, b.unit))
        case "mul":
            corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
            return _Grid(min(corners), max(corners), a.unit * b.unit)
        case "and" if b.low >= 0:
            return _Grid(0, b.high)
        case "shr" if 0 <= b.low == b.high < 8 * expr.dtype.itemsize:
            return _Grid(a.low // 2**b.low, a.high // 2**b.low)
    return _ANY
