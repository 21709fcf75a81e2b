"""The discrete Fourier transform of any length, as a few maps or one product.

A signal's last axis holds its real part and, unless it has size 1, its imaginary part.

A fast transform is a series of Stockham stages, each a map of butterflies. Between stages, a signal
is [rows..., part, digit, bin, start, lane]: the spectra of the subsequences that begin at each
start. The lowest digit of their frequency is the lane, so every stage works on whole vectors, and
the last one leaves the spectrum in order. The stages of a short signal fuse by rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from onnxc.frontend.ops.interpolation import computed_size
from onnxc.frontend.ops.operands import shaped
from onnxc.ir.arithmetic import ceil, fma, larger, log, rint, smaller, where
from onnxc.ir.dtypes import FLOAT64, DType
from onnxc.ir.expr import Const, Expr, const, guard, scalar
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape, Size
from onnxc.ir.symbolic.indexing import unravel
from onnxc.ir.tracing.control import branch, loop
from onnxc.ir.tracing.tensor import Tensor, contract, listed, tabulate

_LONGEST_DIRECT = 64  # up to here, one dense product is about as fast
_LONGEST_UNROLLED = 4096  # past this, the stages repeat in a loop and compute their own twiddles
_LANES = 8
_RADICES = (7, 5, 3, 4, 2)


def transform(x: Tensor, sign: int, bins: Size) -> Tensor:
    """Return the first `bins` sums over n of x[n] * exp(sign * 2 pi i * bin * n / length)."""
    length = x.shape[-2]
    if isinstance(length, int):
        if length <= _LONGEST_DIRECT:
            return _direct(x, sign, bins)
        plan = _factored(length)
        return _stockham(x, sign, bins, plan) if plan else _bluestein(x, sign, bins)

    def fast() -> list[Tensor]:
        plan = _power_of_two(length)
        return branch(
            dims.is_equal(plan.length, length),
            lambda: [_stockham(x, sign, bins, plan)],
            lambda: [_bluestein(x, sign, bins)],
        )

    [y] = branch(dims.is_less(length, _LONGEST_DIRECT), lambda: [_direct(x, sign, bins)], fast)
    return shaped(y, [*x.shape[:-2], bins, 2], "the spectrum")


class _Complex(NamedTuple):
    real: Expr
    imag: Expr

    @staticmethod
    def at(x: Tensor, *position: Size) -> _Complex:
        return _Complex(x[*position, 0], guard(scalar(1) < x.shape[-1], x[*position, 1], 0))

    def conjugate(self) -> _Complex:
        return _Complex(self.real, -self.imag)

    def times(self, other: _Complex) -> _Complex:
        real = _dot([(self.real, other.real), (-self.imag, other.imag)])
        return _Complex(real, _dot([(self.real, other.imag), (self.imag, other.real)]))

    def only_if(self, condition: Expr, otherwise: Iterable[Expr | int] = (0, 0)) -> _Complex:
        return _Complex(*map(partial(guard, condition), self, otherwise))


def _dot(pairs: Sequence[tuple[Expr, Expr]]) -> Expr:
    """Return a sum of products, without the zeros that real signals and exact roots bring."""
    terms = [pair for pair in pairs if not any(isinstance(x, Const) and not x.value for x in pair)]
    total = terms[0][0] * terms[0][1] if terms else const(0, pairs[0][0].dtype)
    for left, right in terms[1:]:
        total = fma(left, right, total)
    return total


def _root(numerator: Size | Expr, denominator: Size, part: Size, dtype: DType) -> Expr:
    """Return a part of exp(2 pi i numerator / denominator), which is exact at quarter turns."""
    turns = scalar(numerator, FLOAT64) / denominator + scalar(1 - part, FLOAT64) * 0.25
    turns -= rint(turns)
    angle = larger(smaller(turns, 0.5 - turns), -0.5 - turns) * (2 * math.pi)
    if not isinstance(denominator, int):  # each call computes it, and float32 has vectors for that
        angle = angle.cast(dtype)
    return angle.apply("sin", angle).cast(dtype)


def _signal(shape: Shape, element: Callable[[Shape], _Complex]) -> Tensor:
    """Tabulate complex numbers, with the parts of each row stored apart."""
    *rows, length = shape
    planes = tabulate([*rows, 2, length], lambda i: listed(element((*i[:-2], i[-1])), i[-2]))
    return tabulate([*shape, 2], lambda i: planes[*i[:-2], i[-1], i[-2]])


def _direct(x: Tensor, sign: int, bins: Size) -> Tensor:
    *rows, length, parts = x.shape

    def entry(i: Shape) -> Expr:
        cos, sin = (_root(i[0] * i[2] % length, length, part, x.dtype) for part in (0, 1))
        return where(scalar(i[1]).equals(i[3]), cos, sin * (sign * (i[3] - i[1])))

    table = tabulate([length, parts, bins, 2], entry).reshape([length, parts, bins * 2])
    sums = contract(
        [*rows, bins * 2],
        [length, parts],
        lambda i, k: x[*i[:-1], *k],
        lambda i, k: table[*k, i[-1]],
    )
    return sums.reshape([*rows, bins, 2])


@dataclass(frozen=True)
class _Plan:
    """The first stage has the radix `lanes`. The later `stages` are each a radix and a count."""

    length: Size
    lanes: int
    stages: Sequence[tuple[int, Size]]


def _factored(length: int) -> _Plan | None:
    """Return the plan of a length that has only small factors."""
    lanes = max(n for n in range(1, _LANES + 1) if length % n == 0)
    rest, counts = length // lanes, dict.fromkeys(_RADICES, 0)
    for radix in _RADICES:
        while rest % radix == 0:
            rest //= radix
            counts[radix] += 1
    return _Plan(length, lanes, sorted(counts.items(), key=lambda x: x[1])) if rest == 1 else None


def _power_of_two(least: Size) -> _Plan:
    """Return the plan of the first power of two from `least` on, which is `_LANES` or more."""
    vectors = (scalar(least, FLOAT64) - 0.5) / _LANES
    bits = computed_size(ceil(log(vectors) / math.log(2)), "the stages of a transform")
    length = _LANES * computed_size(scalar(1) << bits, "the length of a transform")
    return _Plan(length, _LANES, [(2, bits % 2), (4, bits // 2)])


def _stockham(x: Tensor, sign: int, bins: Size, plan: _Plan) -> Tensor:
    def advanced(radix: int, _: Size, carried: list[Tensor]) -> list[Tensor]:
        return [_next_stage(carried[0], sign, radix, plan.lanes)]

    y = _first_stage(x, sign, plan)
    is_short = dims.at_most(plan.length, _LONGEST_UNROLLED)
    for radix, count in plan.stages:
        if isinstance(count, int) and (is_short or count < 2):
            for _ in range(count):
                y = _next_stage(y, sign, radix, plan.lanes)
        else:
            [y] = loop(count, [y], partial(advanced, radix))

    def element(i: Shape) -> Expr:
        *row, k, part = i
        return y[*row, part, *unravel(k // plan.lanes * _LANES + k % plan.lanes, y.shape[-4:])]

    return tabulate([*x.shape[:-2], bins, 2], element)


@cache
def _roots(step: int, radix: int, dtype: DType) -> list[_Complex]:
    return [
        _Complex(*(_root(step * n % radix, radix, part, dtype) for part in (0, 1)))
        for n in range(radix)
    ]


def _butterfly(xs: Sequence[_Complex], roots: Sequence[_Complex]) -> _Complex:
    """Return the sum of xs[n] * roots[n]. Terms n and -n have conjugate roots, so they pair up."""
    radix, one = len(xs), const(1, xs[0].real.dtype)
    real, imag = [(xs[0].real, one)], [(xs[0].imag, one)]
    if radix % 2 == 0:
        real.append((xs[radix // 2].real, roots[radix // 2].real))
        imag.append((xs[radix // 2].imag, roots[radix // 2].real))
    pairs = [(xs[n], xs[-n], roots[n]) for n in range(1, (radix + 1) // 2)]
    real += [(a.real + b.real, w.real) for a, b, w in pairs]
    imag += [(a.imag + b.imag, w.real) for a, b, w in pairs]
    real += [(b.imag - a.imag, w.imag) for a, b, w in pairs]
    imag += [(a.real - b.real, w.imag) for a, b, w in pairs]
    return _Complex(_dot(real), _dot(imag))


def _first_stage(x: Tensor, sign: int, plan: _Plan) -> Tensor:
    """Each lane computes one output of the same butterfly. Any spare lanes are never read out."""
    radix, starts = plan.lanes, plan.length // plan.lanes
    table = tabulate([radix, 2, _LANES], lambda i: _root(sign * i[0] * i[2], radix, i[1], x.dtype))

    def element(i: Shape) -> Expr:
        *row, part, _, _, start, lane = i
        xs = [_Complex.at(x, *row, n * starts + start) for n in range(radix)]
        roots = [_Complex(table[n, 0, lane], table[n, 1, lane]) for n in range(radix)]
        return listed(_butterfly(xs, roots), part)

    return tabulate([*x.shape[:-2], 2, 1, 1, starts, _LANES], element)


def _next_stage(y: Tensor, sign: int, radix: int, lanes: int) -> Tensor:
    """Join the spectra of `radix` subsequences into one."""
    *rows, _, digits, bins, earlier_starts, _ = y.shape
    starts, dtype = earlier_starts // radix, y.dtype

    def twiddle(i: Shape) -> Expr:
        k, n, part, lane = i
        frequency = scalar(k * lanes, FLOAT64) + scalar(lane, FLOAT64)
        return _root(frequency * (sign * (n + 1)), radix * digits * bins * lanes, part, dtype)

    twiddles = tabulate([digits * bins, radix - 1, 2, _LANES], twiddle)

    def element(i: Shape) -> Expr:
        *row, part, digit, k, start, lane = i

        def term(n: int) -> _Complex:
            at = (*unravel(k, (digits, bins)), n * starts + start, lane)
            z = _Complex(y[*row, 0, *at], y[*row, 1, *at])
            return z.times(_Complex(*(twiddles[k, n - 1, p, lane] for p in (0, 1)))) if n else z

        terms = list(map(term, range(radix)))
        outputs = [_butterfly(terms, _roots(sign * n, radix, dtype)) for n in range(radix)]
        return listed([listed(parts, digit) for parts in zip(*outputs)], part)

    return tabulate([*rows, 2, radix, digits * bins, starts, _LANES], element)


def _bluestein(x: Tensor, sign: int, bins: Size) -> Tensor:
    """Any transform is a convolution with a chirp, which may be padded to a power of two."""
    *rows, length, _ = x.shape
    plan, period = _power_of_two(length + bins - 1), 2 * length
    padded = plan.length
    chirps = tabulate(
        [2, length],
        lambda i: _root(sign * (i[1] * i[1] % period), period, i[0], x.dtype),
    )

    def chirp(n: Size) -> _Complex:
        return _Complex(chirps[0, n], chirps[1, n])

    def spectrum(shape: Shape, element: Callable[[Shape], _Complex]) -> Tensor:
        return _stockham(_signal((*shape, padded), element), -1, padded, plan)

    def tap(i: Shape) -> _Complex:
        wrapped = chirp(padded - i[0]).only_if(scalar(padded - i[0]) < length)
        real, imag = chirp(i[0]).only_if(scalar(i[0]) < bins, wrapped)
        return _Complex(real / padded, -imag / padded)

    def chirped(i: Shape) -> _Complex:
        return _Complex.at(x, *i).times(chirp(i[-1])).only_if(scalar(i[-1]) < length)

    response, forward = spectrum((), tap), spectrum(tuple(rows), chirped)
    # Conjugating before and after inverts a transform, so that all three share their kernels.
    back = spectrum(
        tuple(rows),
        lambda i: _Complex.at(forward, *i).times(_Complex.at(response, i[-1])).conjugate(),
    )
    return _signal((*rows, bins), lambda i: _Complex.at(back, *i).conjugate().times(chirp(i[-1])))
