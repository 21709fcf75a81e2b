"""Proofs that one size is at most another. They remove bounds checks, so they must be sound."""

from __future__ import annotations

import math
from functools import lru_cache

from onnxc.ir.symbolic.atoms import Call, Index, Symbol, as_call
from onnxc.ir.symbolic.polynomial import (
    Atom,
    Size,
    TooIntricateError,
    atoms_of,
    bounds,
    linear_in,
    terms_of,
    variables_of,
)

_MOST_CASES = 96


def at_most(left: Size, right: Size) -> bool:
    """Return whether left <= right can be proved."""
    try:
        return _nonnegative(right - left, _MOST_CASES)
    except TooIntricateError:
        return False


def plainly_at_most(left: Size, right: Size) -> bool:
    """Like `at_most`, but by the bounds alone."""
    return bounds(right - left)[0] >= 0


def in_range(position: Size, extent: Size) -> bool:
    return at_most(0, position) and at_most(position + 1, extent)


def differ(left: Size, right: Size) -> bool:
    """Return whether left != right can be proved."""
    factors = dict(terms_of(left - right))
    offset = factors.pop((), 0)
    step = math.gcd(*factors.values())
    return bool(step and offset % step) or at_most(left + 1, right) or at_most(right + 1, left)


def may_divide(divisor: Size, dividend: Size) -> bool:
    """Loops that divide their indices by a size are taken not to run when that size is zero."""
    return bounds(divisor)[0] > 0 or any(isinstance(v, Index) for v in variables_of(dividend))


def is_positive(divisor: Size, dividend: Size) -> bool:
    return bounds(divisor)[0] >= 0 and may_divide(divisor, dividend)


@lru_cache(maxsize=1 << 16)
def _nonnegative(size: Size, budget: int) -> bool:
    """A proof by cases shares its budget out among them."""
    low, high = bounds(size)
    if low >= 0 or high < 0 or budget < 2:
        return low >= 0
    # Replace one atom by its worst case. Those that mention others go first.
    for atom in sorted(atoms_of(size), key=lambda atom: -len(atom.variables)):
        limit = _limit(atom)
        if (limit is None and not atom.arguments) or not (parts := linear_in(size, atom)):
            continue
        slope, rest = parts
        rising, falling = bounds(slope)[0] >= 0, bounds(slope)[1] <= 0
        if not (rising or falling):
            continue
        if call := as_call(atom, "min", "max"):
            share = budget // len(call.arguments)
            cases = (_nonnegative(slope * a + rest, share) for a in call.arguments)
            return (all if rising == (call.function == "min") else any)(cases)
        if as_call(atom, "//") and slope == -1 and is_positive(*atom.arguments[::-1]):
            dividend, divisor = atom.arguments
            return _nonnegative((rest + 1) * divisor - 1 - dividend, budget // 2)
        if rising and isinstance(atom.low, int) and _may_be_least(atom):
            return _nonnegative(slope * atom.low + rest, budget)
        if falling and limit is not None:
            return _nonnegative(slope * (limit - 1) + rest, budget)
    return False


def _may_be_least(atom: Atom) -> bool:
    """A symbol or a broadcast is likely to cancel against another atom's limit, so it stays."""
    return bool(atom.arguments) and not as_call(atom, "broadcast")


def _limit(atom: Atom) -> Size | None:
    """Return a size that the atom is known to stay below."""
    if isinstance(atom, Symbol):
        return atom.limit
    if not isinstance(atom, Call):
        return atom.arguments[-1] if atom.arguments else None  # the extent of an index
    if atom.function == "stretch" or (atom.function == "%" and is_positive(*atom.arguments[::-1])):
        return atom.arguments[1]
    return None
