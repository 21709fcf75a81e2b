"""Symbolic dimensions and loop indices: their functions, simplified.

Division rounds down, as in Python. Dividing by zero gives zero, and so does its remainder. But
simplifying takes a divisor to be other than zero, so `m * n // n` is `m`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache

from onnxc.ir.symbolic.atoms import (
    FUNCTIONS,
    LARGEST_SIZE,
    LONGEST_AXIS,
    Call,
    Index,
    Symbol,
    are_related,
    as_call,
    evaluate,
    format_call,
    index,
    is_intricate,
    nested_atoms,
    typical,
    unsimplified,
)
from onnxc.ir.symbolic.polynomial import (
    DIVISIONS,
    Dim,
    Monomial,
    Shape,
    Size,
    atoms_of,
    bounds,
    linear_in,
    natural_order,
    polynomial,
    terms_of,
)
from onnxc.ir.symbolic.proofs import at_most, in_range, may_divide, plainly_at_most

__all__ = ["FUNCTIONS", "LARGEST_SIZE", "LONGEST_AXIS", "Call", "Dim", "Index", "Shape", "Size"]
__all__ += ["Symbol", "are_related", "as_call", "at_most", "evaluate", "format_call", "in_range"]
__all__ += ["index", "is_intricate", "nested_atoms", "typical"]

_LONGEST_DIVISION = 1 << 10  # pairs of terms
_LARGEST_MERGED_DIVISOR = 1 << 40


def indices(extents: Iterable[Size], prefix: str = "i") -> Shape:
    """Return the loop variables of a nest: i0, i1, ... for outputs, and k0, ... for reductions."""
    return tuple(index(f"{prefix}{axis}", extent) for axis, extent in enumerate(extents))


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total *= size
    return total


def is_static(sizes: Iterable[Size]) -> bool:
    return not any(isinstance(size, Dim) for size in sizes)


@lru_cache(maxsize=1 << 14)
def _extreme(function: str, sizes: Shape, proves: Callable[[Size, Size], bool] = at_most) -> Size:
    def beats(winner: Size, loser: Size) -> bool:
        return proves(winner, loser) if function == "min" else proves(loser, winner)

    kept: list[Size] = []
    for size in _flattened(function, sizes):
        if not any(beats(other, size) for other in kept):
            kept = [*(other for other in kept if not beats(size, other)), size]
    if len(kept) == 1:
        return kept[0]
    pick = min if function == "min" else max
    lows, highs = zip(*map(bounds, kept))
    return unsimplified(function, tuple(sorted(kept, key=natural_order)), pick(lows), pick(highs))


def _flattened(function: str, sizes: Shape) -> list[Size]:
    nested = (call.arguments if (call := as_call(size, function)) else [size] for size in sizes)
    return list(dict.fromkeys(size for group in nested for size in group))


def minimum(*sizes: Size) -> Size:
    return _extreme("min", sizes)


def maximum(*sizes: Size) -> Size:
    return _extreme("max", sizes)


def quick_maximum(*sizes: Size) -> Size:
    """Like `maximum`, but it drops only the sizes whose bounds show that they lose."""
    return _extreme("max", sizes, plainly_at_most)


def clamp(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high)


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def round_up(size: Size, multiple: int) -> Size:
    return ceil_div(size, multiple) * multiple


def is_less(left: Size, right: Size) -> Size:
    """Return 1 where left < right, and 0 elsewhere."""
    return clamp(right - left, 0, 1)


def is_equal(left: Size, right: Size) -> Size:
    return 1 - is_less(left, right) - is_less(right, left)


def choose(condition: Size, chosen: Size, otherwise: Size) -> Size:
    """Select by a condition that is 0 or 1."""
    if isinstance(condition, int) or chosen == otherwise:
        return otherwise if condition == 0 else chosen
    lows, highs = zip(bounds(chosen), bounds(otherwise))
    return unsimplified("choose", (condition, chosen, otherwise), min(lows), max(highs))


@lru_cache(maxsize=1 << 12)
def broadcast(*sizes: Size) -> Size:
    """Return the size that is not 1, of sizes that are each 1 or the same."""
    kept = [size for size in _flattened("broadcast", sizes) if size != 1]
    for size in sorted(kept, key=lambda size: isinstance(size, Dim)):
        if len(kept) == 1 or not bounds(size)[0] <= 1 <= bounds(size)[1]:
            return size
    if not kept:
        return 1
    lows, highs = zip(*map(bounds, kept))
    return unsimplified(
        "broadcast", tuple(sorted(kept, key=natural_order)), max(min(lows), 0), max(highs)
    )


def stretch(position: Size, extent: Size) -> Size:
    """Return the index into an axis that is broadcast: 0 if its extent is 1."""
    if extent == 1 or position == 0:
        return 0
    if not bounds(extent)[0] <= 1 <= bounds(extent)[1] or at_most(position + 1, extent):
        return position
    if (inner := as_call(position, "stretch")) and set(_flattened("broadcast", (extent,))) <= set(
        _flattened("broadcast", inner.arguments[1:])
    ):
        return stretch(inner.arguments[0], extent)
    return unsimplified("stretch", (position, extent), 0, bounds(position)[1])


@lru_cache(maxsize=1 << 16)
def _floor_divide(dividend: Size, divisor: Size) -> Size:
    if divisor == 0 or dividend == 0:
        return 0
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if bounds(divisor)[1] < 0:
        return _floor_divide(-dividend, -divisor)
    if bounds(divisor)[0] < 0:
        return unsimplified("//", (dividend, divisor), -math.inf, math.inf)
    quotient, rest = _divide_terms(dividend, divisor)
    if rest == 0 or in_range(rest, divisor):
        return quotient
    if split := _common_factor(rest, divisor):
        _, coarse, _, smaller = split
        return quotient + coarse // smaller
    for atom in atoms_of(rest):
        inner, shift = as_call(atom, "//"), rest - atom.dim
        if inner and isinstance(shift, int) and bounds(inner.arguments[1])[0] >= 0:
            top, bottom = inner.arguments
            both = bottom * divisor
            is_small = all(abs(factor) < _LARGEST_MERGED_DIVISOR for _, factor in terms_of(both))
            if is_small and (shift == 0 or isinstance(bottom, int)):
                return quotient + (top + shift * bottom) // both
    low, high = bounds(rest)
    if isinstance(divisor, int):
        low, high = (b // divisor if isinstance(b, int) else b for b in (low, high))
    else:
        low, high = min(low, 0), max(high, 0)
    return quotient + unsimplified("//", (rest, divisor), low, high)


@lru_cache(maxsize=1 << 16)
def _modulo(dividend: Size, divisor: Size) -> Size:
    if divisor == 0 or dividend == 0:
        return 0
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend % divisor
    if bounds(divisor)[0] < 0:
        return unsimplified("%", (dividend, divisor), -math.inf, math.inf)
    _, rest = _divide_terms(dividend, divisor)
    if rest == 0 or in_range(rest, divisor):
        return rest
    if split := _common_factor(rest, divisor):
        factor, coarse, fine, smaller = split
        return coarse % smaller * factor + fine
    if (inner := as_call(rest, "%")) and _divide_terms(inner.arguments[1], divisor)[1] == 0:
        return inner.arguments[0] % divisor
    return unsimplified("%", (rest, divisor), 0, max(bounds(divisor)[1] - 1, 0))


def _divide_terms(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """Return a quotient and a rest, taking out of the dividend what divides exactly."""
    if len(terms_of(divisor)) > 1 and _pairs(dividend, divisor) > _LONGEST_DIVISION:
        return 0, dividend
    leading, leading_factor = terms_of(divisor)[0]
    quotient: Size = 0
    rest = dividend
    for monomial, factor in terms_of(dividend):
        if not monomial and not leading:
            whole: Size = factor // leading_factor
        elif factor % leading_factor == 0 and not Counter(leading) - Counter(monomial):
            whole = polynomial({_without(monomial, leading): factor // leading_factor})
        else:
            continue
        smaller = rest - whole * divisor
        if len(terms_of(smaller)) <= len(terms_of(rest)) + 1 - len(terms_of(divisor)):
            quotient, rest = quotient + whole, smaller
    return quotient, rest


def _pairs(first: Size, second: Size) -> int:
    return len(terms_of(first)) * len(terms_of(second))


def _without(monomial: Monomial, removed: Monomial) -> Monomial:
    return tuple((Counter(monomial) - Counter(removed)).elements())


def _common_factor(dividend: Size, divisor: Size) -> tuple[Size, Size, Size, Size] | None:
    """Find dividend == factor * coarse + fine, with fine < factor, and divisor / factor."""
    if len(terms_of(divisor)) > 1:
        return None
    [(atoms, scale)] = terms_of(divisor)
    for monomial, coefficient in terms_of(dividend):
        shared = _without(atoms, _without(atoms, monomial))
        factor = polynomial({shared: math.gcd(scale, coefficient)})
        if factor in (1, divisor) or bounds(factor)[0] < 0:
            continue
        coarse, fine = _divide_terms(dividend, factor)
        if fine == 0 or in_range(fine, factor):
            return factor, coarse, fine, _divide_terms(divisor, factor)[0]
    return None


@lru_cache(maxsize=1 << 14)
def recombined(size: Size) -> Size:
    """Return the size with each `x // n * n + x % n` in it turned back into `x`."""

    def divisions(size: Size) -> list[Call]:
        return [call for atom in atoms_of(size) if (call := as_call(atom, "//", "%"))]

    for call in divisions(size):
        if call.function == "%" and (parts := linear_in(size, call)):
            dividend, divisor = call.arguments
            if may_divide(divisor, dividend):
                expanded = parts[0] * (dividend - dividend // divisor * divisor) + parts[1]
                if _count_divisions(expanded) < _count_divisions(size):
                    return recombined(expanded)
    return size


def _count_divisions(size: Size) -> int:
    return sum(as_call(atom, "//", "%") is not None for atom in nested_atoms(size))


DIVISIONS.update({"//": _floor_divide, "%": _modulo})
FUNCTIONS.update(DIVISIONS, min=minimum, max=maximum)
FUNCTIONS.update(choose=choose, broadcast=broadcast, stretch=stretch)
