"""The unknowns in a size: symbols, loop indices, and calls of functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

from onnxc.ir.symbolic.polynomial import (
    DIVISIONS,
    Atom,
    Bound,
    Dim,
    Shape,
    Size,
    as_atom,
    atoms_of,
    bounds,
    terms_of,
    variables_of,
)

LONGEST_AXIS = 2**31 - 1
LARGEST_SIZE = 2**62  # so that the difference of two sizes is an int64 too
FUNCTIONS: dict[str, Callable[..., Size]] = {}  # `dims` fills this in
_USUAL_SIZE = 64
_MOST_FACTORS = 128
_interned: WeakValueDictionary[tuple[Any, ...], Atom] = WeakValueDictionary()


class Symbol(Atom):
    """An integer that is bound at run time. `meaning` describes it in error messages.

    A loop's counter stays below its `limit`. Input axes that the model gives one name share a
    `label`, which proves nothing. `typical` is a guess at its value, and only affects speed.
    """

    def __init__(
        self,
        name: str,
        meaning: str = "",
        low: Bound = 0,
        high: Bound = LONGEST_AXIS,
        *,
        limit: Size | None = None,
        label: str | None = None,
    ) -> None:
        self.meaning, self.limit, self.label = meaning or name, limit, label
        self.typical = int(min(max(_USUAL_SIZE, low), high))
        super().__init__(name, low, high, [self])


class Index(Atom):
    """A loop variable that runs over `range(extent)`. Make one with `index`."""

    def __init__(self, name: str, extent: Size) -> None:
        self.extent, self.arguments = extent, (extent,)
        super().__init__(name, 0, max(bounds(extent)[1] - 1, 0), [self, *variables_of(extent)])

    def rebuilt(self, arguments: tuple[Size, ...]) -> Size:
        return index(self.text, *arguments)


class Call(Atom):
    """A function of polynomials that could not be simplified away."""

    def __init__(self, function: str, arguments: Shape, low: Bound, high: Bound) -> None:
        self.function, self.arguments = function, arguments
        text = format_call(function, [str(argument) for argument in arguments])
        super().__init__(text, low, high, variables_of(*arguments))

    def rebuilt(self, arguments: tuple[Size, ...]) -> Size:
        return FUNCTIONS[self.function](*arguments)


def format_call(function: str, arguments: list[str]) -> str:
    if function in DIVISIONS:
        left, right = (
            text if text.isidentifier() or text.isdigit() else f"({text})" for text in arguments
        )
        return f"({left} {function} {right})"
    return f"{function}({', '.join(arguments)})"


def index(name: str, extent: Size) -> Size:
    if extent == 1:
        return 0
    if (atom := _interned.get((name, extent))) is None:
        atom = _interned[name, extent] = Index(name, extent)
    return atom.dim


def unsimplified(function: str, arguments: Shape, low: Bound, high: Bound) -> Size:
    """Return a call whose result is known to lie within bounds."""
    if low == high and isinstance(low, int):
        return low
    if (atom := _interned.get((function, *arguments))) is None:
        atom = _interned[function, *arguments] = Call(function, arguments, low, high)
    return atom.dim


def as_call(size: Size | Atom, *functions: str) -> Call | None:
    atom = size if isinstance(size, Atom) else as_atom(size)
    return atom if isinstance(atom, Call) and atom.function in functions else None


def nested_atoms(*sizes: Size) -> Iterator[Atom]:
    """Yield every atom in the sizes once, and each after those in its arguments."""
    seen: set[Atom] = set()

    def visit(size: Size) -> Iterator[Atom]:
        for atom in atoms_of(size):
            if atom not in seen:
                seen.add(atom)
                for argument in atom.arguments:
                    yield from visit(argument)
                yield atom

    for size in sizes:
        yield from visit(size)


def evaluate(size: Size, values: Mapping[Atom, int] | Callable[[Atom], int]) -> int:
    """Return the value of a size, given those of its symbols and other variables."""
    if not isinstance(size, Dim):
        return size
    value_of = values if callable(values) else values.__getitem__
    known: dict[Atom, int] = {}

    def total(size: Size) -> int:
        return sum(factor * math.prod(map(known.__getitem__, m)) for m, factor in terms_of(size))

    for atom in nested_atoms(size):
        arguments = tuple(map(total, atom.arguments))
        result = atom.rebuilt(arguments) if arguments else atom.dim
        known[atom] = int(value_of(atom) if isinstance(result, Dim) else result)
    return total(size)


def typical(size: Size) -> int:
    """Return a guess at a size, for choices that only affect speed."""
    return evaluate(size, lambda atom: atom.typical)


@lru_cache(maxsize=1 << 14)
def is_intricate(size: Size) -> bool:
    """Return whether a size is so long that further arithmetic on it is better left to the call."""
    parts = [size, *(argument for atom in nested_atoms(size) for argument in atom.arguments)]
    return sum(len(monomial) for part in parts for monomial, _ in terms_of(part)) > _MOST_FACTORS


def are_related(first: Size, second: Size) -> bool:
    """Return whether two sizes share a symbol, or follow from axes of one name."""

    def sources(size: Size) -> set[object]:
        return {v.label or v for v in variables_of(size) if isinstance(v, Symbol)}

    return not sources(first).isdisjoint(sources(second))
