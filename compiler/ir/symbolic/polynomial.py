"""Integer polynomials over atoms: the representation of dimensions and of indices.

Equal polynomials are the same object, so comparing and hashing them is free. A polynomial
without atoms is a plain `int`.
"""

from __future__ import annotations

import itertools
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import TypeAlias
from weakref import WeakValueDictionary

from onnxc.errors import UnsupportedError

Bound: TypeAlias = int | float  # a float only when infinite
Monomial: TypeAlias = tuple["Atom", ...]
Size: TypeAlias = "int | Dim"
Shape: TypeAlias = "tuple[Size, ...]"

_LONGEST_TEXT = 200
_MOST_PAIRS = 2048  # of terms, in a product
_HIGHEST_DEGREE = 256
_NUMBER = re.compile(r"\d+")
_NO_VARIABLES: frozenset[Atom] = frozenset()
_serials = itertools.count()


class TooIntricateError(UnsupportedError):
    """A product of sizes is too long to multiply out."""


def natural_order(named: object) -> str:
    """Sort n9 before n10, so that the sums of repeated layers come out in one order."""
    return _NUMBER.sub(lambda number: number[0].zfill(6), str(named))


class Atom:
    """An integer unknown with bounds: a variable, or a function of other polynomials."""

    arguments: tuple[Size, ...] = ()
    typical = 0  # a guess at the value; for a loop's variable, this is the first step

    def __init__(self, text: str, low: Bound, high: Bound, variables: Iterable[Atom]) -> None:
        if len(text) > _LONGEST_TEXT:  # nested functions would grow exponentially
            text = f"{text[:40]}...{zlib.crc32(text.encode()):08x})"
        self.text, self.low, self.high = text, low, high
        self.order = (natural_order(text), next(_serials))
        self.variables = frozenset(variables)
        self.dim = Dim((((self,), 1),))

    def rebuilt(self, arguments: tuple[Size, ...]) -> Size:
        """Return the same function of other arguments, simplified."""
        return self.dim

    def __repr__(self) -> str:
        return self.text


class Dim:
    """A sum of integer multiples of products of atoms."""

    __slots__ = ("__weakref__", "_atoms", "high", "low", "terms", "variables")
    __array_ufunc__ = None  # so that NumPy integers defer to the reflected operators

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._atoms = tuple({atom: None for monomial, _ in terms for atom in monomial})
        self.variables: frozenset[Atom] = frozenset().union(*(a.variables for a in self._atoms))
        intervals = [_term_bounds(monomial, factor) for monomial, factor in terms]
        self.low: Bound = sum(low for low, _ in intervals)
        self.high: Bound = sum(high for _, high in intervals)

    def atoms(self) -> Iterator[Atom]:
        return iter(self._atoms)

    def __add__(self, other: Size) -> Size:
        if type(other) in _PLAIN:
            return _add(self, other)
        return _add(self, _checked(other)) if _is_size(other) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        if type(other) in _PLAIN:
            return _multiply(self, other)
        return _multiply(self, _checked(other)) if _is_size(other) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if _is_size(other) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return DIVISIONS["//"](self, _checked(other))

    def __rfloordiv__(self, other: Size) -> Size:
        return DIVISIONS["//"](_checked(other), self)

    def __mod__(self, other: Size) -> Size:
        return DIVISIONS["%"](self, _checked(other))

    def __rmod__(self, other: Size) -> Size:
        return DIVISIONS["%"](_checked(other), self)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is not known at compile time")

    def __repr__(self) -> str:
        return format_size(self, lambda atom: atom.text)


_PLAIN = (int, Dim)
# Division makes atoms and needs proofs, which build on this module: `dims` fills this in.
DIVISIONS: dict[str, Callable[[Size, Size], Size]] = {}
_interned: WeakValueDictionary[tuple[tuple[Monomial, int], ...], Dim] = WeakValueDictionary()


def polynomial(terms: Mapping[Monomial, int]) -> Size:
    """Return the sum of the terms, whose monomials are sorted."""
    ordered = tuple(sorted(((m, f) for m, f in terms.items() if f), key=_term_order))
    if not ordered:
        return 0
    monomial, factor = ordered[0]
    if not monomial:
        return factor
    if len(ordered) == len(monomial) == factor == 1:
        return monomial[0].dim
    if (dim := _interned.get(ordered)) is None:
        dim = _interned[ordered] = Dim(ordered)
    return dim


def terms_of(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Dim):
        return size.terms
    return (((), size),) if size else ()


def atoms_of(size: Size) -> Iterator[Atom]:
    return size.atoms() if isinstance(size, Dim) else iter(())


def as_atom(size: Size) -> Atom | None:
    """Return the atom that a size consists of, if it is nothing more."""
    atom = next(atoms_of(size), None)
    return atom if atom is not None and atom.dim is size else None


def variables_of(*sizes: Size) -> frozenset[Atom]:
    found = _NO_VARIABLES
    for size in sizes:
        if isinstance(size, Dim):
            found = found | size.variables if found else size.variables
    return found


def bounds(size: Size) -> tuple[Bound, Bound]:
    return (size.low, size.high) if isinstance(size, Dim) else (size, size)


def replace_atoms(size: Size, replacement: Callable[[Atom], Size]) -> Size:
    """Return the polynomial with each of its own atoms replaced, without looking inside them."""
    replaced = {atom: replacement(atom) for atom in atoms_of(size)}
    if all(new is atom.dim for atom, new in replaced.items()):
        return size
    total: Size = 0
    for monomial, factor in terms_of(size):
        term: Size = factor
        for atom in monomial:
            term *= replaced[atom]
        total += term
    return total


def linear_in(size: Size, atom: Atom) -> tuple[Size, Size] | None:
    """Return (slope, rest) with size == slope * atom + rest, unless the atom occurs squared."""
    slope: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    for monomial, factor in terms_of(size):
        others = tuple(other for other in monomial if other is not atom)
        if len(others) < len(monomial) - 1:
            return None
        (rest if len(others) == len(monomial) else slope)[others] = factor
    return polynomial(slope), polynomial(rest)


def format_size(size: Size, name: Callable[[Atom], str]) -> str:
    """Return a size as a Python expression."""
    text = ""
    for monomial, factor in terms_of(size):
        factors = [name(atom) for atom in monomial]
        if abs(factor) != 1 or not factors:
            factors.append(str(abs(factor)))
        sign = (" - " if factor < 0 else " + ") if text else ("-" if factor < 0 else "")
        text += sign + " * ".join(factors)
    return text or "0"


def _is_size(value: object) -> bool:
    return isinstance(value, Dim) or hasattr(value, "__index__")


def _checked(size: Size) -> Size:
    return size if isinstance(size, Dim) else size.__index__()


@lru_cache(maxsize=1 << 16)
def _add(left: Dim, right: Size) -> Size:
    terms = dict(left.terms)
    for monomial, factor in terms_of(right):
        terms[monomial] = terms.get(monomial, 0) + factor
    return polynomial(terms)


@lru_cache(maxsize=1 << 16)
def _multiply(left: Dim, right: Size) -> Size:
    counts = len(left.terms), len(terms_of(right))
    if min(counts) > 1 and math.prod(counts) > _MOST_PAIRS:
        raise TooIntricateError("a product of dynamic sizes has too many terms")
    terms: dict[Monomial, int] = {}
    for (first, a), (second, b) in itertools.product(left.terms, terms_of(right)):
        if len(first) + len(second) > _HIGHEST_DEGREE:
            raise TooIntricateError("a product of dynamic sizes has too many factors")
        monomial = tuple(sorted(first + second, key=lambda atom: atom.order))
        terms[monomial] = terms.get(monomial, 0) + a * b
    return polynomial(terms)


def _term_order(term: tuple[Monomial, int]) -> tuple[bool, list[tuple[str, int]]]:
    return not term[0], [atom.order for atom in term[0]]


@lru_cache(maxsize=1 << 14)
def _term_bounds(monomial: Monomial, factor: int) -> tuple[Bound, Bound]:
    low: Bound = factor
    high: Bound = factor
    for atom in monomial:
        corners = [a * b if a and b else 0 for a in (low, high) for b in (atom.low, atom.high)]
        low, high = min(corners), max(corners)
    # Bounds past any machine integer say nothing, and would grow without limit.
    return (
        -math.inf if low < -(1 << 126) else min(low, 1 << 126),
        math.inf if high > 1 << 126 else max(high, -(1 << 126)),
    )
