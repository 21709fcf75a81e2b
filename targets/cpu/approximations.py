"""float32 functions as vector arithmetic, each within 4e-7 of the true value, relatively.

The coefficients are minimax fits, lowest power first.
"""

import math
from collections.abc import Callable, Sequence

from onnxc.ir.arithmetic import smaller, where
from onnxc.ir.dtypes import FLOAT32, INT32
from onnxc.ir.expr import Expr, apply, const

_ROUNDER = 1.5 * 2**23  # adding it leaves no bits for a fraction
_LN2_HIGH = 0.693359375  # short enough to multiply exactly


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = const(coefficients[-1], FLOAT32)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def exp(x: Expr) -> Expr:
    # Arithmetic that underflows is very slow on some CPUs, and masked attention is full of it.
    vanishes = x < -104.0
    x = where(vanishes, 0.0, smaller(const(89.0, FLOAT32), x))
    power = (x * (1 / math.log(2)) + _ROUNDER) - _ROUNDER
    rest = x - power * _LN2_HIGH - power * (math.log(2) - _LN2_HIGH)
    series = [1.0, 1.0, 0.499999933, 0.166665191, 0.0416684057, 0.00836889877, 0.0013814222]
    return where(vanishes, 0.0, apply("scale", _polynomial(rest, series), power))


def scale(x: Expr, power: Expr) -> Expr:
    """Return x * 2**power, in two steps so that each factor is a normal number."""
    whole = (power + _ROUNDER).bitcast(INT32) - const(_ROUNDER, FLOAT32).bitcast(INT32)
    half = whole >> 1
    first, second = ((part + 127 << 23).bitcast(FLOAT32) for part in (half, whole - half))
    return x * first * second


def _sigmoidal(x: Expr, limit: float, top: Sequence[float], bottom: Sequence[float]) -> Expr:
    """An odd function that rounds to 1 from `limit` on."""
    size, square = abs(x), x * x
    ratio = size * _polynomial(square, top) / _polynomial(square, bottom)
    magnitude = where(size >= limit, 1.0, smaller(const(1.0, FLOAT32), ratio))
    return (magnitude.bitcast(INT32) | x.bitcast(INT32) & -(1 << 31)).bitcast(FLOAT32)


def erf(x: Expr) -> Expr:
    top = [1.12837915, 0.190407055, 0.0527488057, 0.0037656435, 0.000284883548, 2.05008568e-06]
    bottom = [1.0, 0.502076599, 0.114109359, 0.0149692695, 0.00116254237, 3.80917416e-05]
    return _sigmoidal(x, 3.92, top, bottom)


def tanh(x: Expr) -> Expr:
    top = [1.0, 0.133797191, 0.0034940359, 2.05835019e-05, 1.33190977e-08]
    bottom = [1.0, 0.467130343, 0.0258710784, 0.000328309497, 7.76203059e-07]
    return _sigmoidal(x, 9.02, top, bottom)


APPROXIMATIONS: dict[str, Callable[..., Expr]] = {
    function.__name__: function for function in (exp, scale, erf, tanh)
}
