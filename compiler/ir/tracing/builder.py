"""The graph under construction, which operator definitions add to as they are traced."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

from onnxc.errors import ModelError
from onnxc.ir.dtypes import INT64, DType
from onnxc.ir.expr import Rewriter, scalar
from onnxc.ir.graph import Check, Graph, Node, Op
from onnxc.ir.primitives import Bind, Map
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape, Size, Symbol
from onnxc.ir.symbolic.polynomial import (
    Atom,
    Bound,
    atoms_of,
    bounds,
    linear_in,
    terms_of,
    variables_of,
)
from onnxc.ir.tracing.known import KnownValues
from onnxc.ir.values import Origin, Value

_MOST_TERMS = 32  # in the number of a tensor's elements
_current: ContextVar[Builder] = ContextVar("builder")


def current() -> Builder:
    return _current.get()


def _constants(merges: Mapping[Atom, Size]) -> dict[Atom, Size]:
    return {atom: size for atom, size in merges.items() if isinstance(size, int)}


class Builder:
    """Collects nodes and checks.

    `merges` maps sizes to simpler ones that checks have shown to be equal. It only grows in the
    outermost graph, since a check in a branch says nothing about the calls that avoid it.
    `strings` has the handle of each string constant, and `shapes` those of the tensors so far.
    """

    def __init__(
        self,
        parameters: Sequence[Symbol] = (),
        merges: dict[Atom, Size] | None = None,
        parent: Builder | None = None,
    ) -> None:
        self.parameters = tuple(parameters)
        self.nodes: list[Node] = []
        self.checks: dict[Check, None] = {}
        self.parent = parent
        self.outermost: Builder = parent.outermost if parent else self
        self.origin: Origin | None = parent.origin if parent else None
        self.merges: dict[Atom, Size] = parent.merges if parent else dict(merges or {})
        # Only what an earlier trace has found, so that all the tensors spell a size in one way.
        self._settle: Rewriter = parent._settle if parent else Rewriter(_constants(self.merges))
        self.known: KnownValues = parent.known if parent else KnownValues()
        self.strings: dict[str, int] = parent.strings if parent else {"": 0}
        self.shapes: dict[Shape, None] = parent.shapes if parent else {}
        self._names: dict[Size, Symbol] = dict(parent._names) if parent else {}
        self._numbers: Iterator[int] = parent._numbers if parent else itertools.count()

    @contextmanager
    def active(self) -> Iterator[Builder]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def checkpoint(self) -> Callable[[], None]:
        """Return a function that takes back all that is added from now on."""
        start, checks, names = len(self.nodes), self.checks.copy(), self._names.copy()

        def restore() -> None:
            del self.nodes[start:]
            self.checks, self._names = checks.copy(), names.copy()

        return restore

    def emit(self, op: Op, *results: tuple[DType, Shape]) -> tuple[Value, ...]:
        for size in dict.fromkeys(size for _, shape in results for size in shape):
            if bounds(size)[0] < 0:
                self.require(0, "<=", size, "a size of the result is negative")
        for _, shape in results:
            if any(abs(factor) > dims.LARGEST_SIZE for _, factor in terms_of(dims.product(shape))):
                raise OverflowError("the result would have more elements than memory can address")
        outputs = tuple(Value(dtype, tuple(shape)) for dtype, shape in results)
        self.nodes.append(Node(op, outputs, (self.origin,) if self.origin else ()))
        self.known.add(self.nodes[-1])
        return outputs

    def symbol(
        self,
        meaning: str,
        low: Bound = 0,
        high: Bound = dims.LARGEST_SIZE,
        limit: Size | None = None,
    ) -> Symbol:
        where = f" in {self.origin}" if self.origin else ""
        return Symbol(f"d{next(self._numbers)}", meaning + where, low, high, limit=limit)

    def simple_shape(self, sizes: Iterable[Size]) -> Shape:
        """Return a shape with symbols in place of sizes that would make its offsets too long."""
        shape = self._settle.shape(sizes)
        counts = [len(terms_of(size)) for size in shape]
        has_many_terms = math.prod(filter(None, counts)) > _MOST_TERMS
        return tuple(
            self._named(size) if (has_many_terms and count > 1) or dims.is_intricate(size) else size
            for size, count in zip(shape, counts)
        )

    def _named(self, size: Size) -> Size:
        if size not in self._names:
            symbol = self.symbol("a computed size", high=min(bounds(size)[1], dims.LARGEST_SIZE))
            self.require(0, "<=", size, "a size of the result is negative")
            self.require(size, "<=", dims.LARGEST_SIZE, "a size of the result is too large")
            [computed] = self.emit(Map(scalar(size)), (INT64, ()))
            self.emit(Bind(computed, 0, symbol))
            self.require(symbol.dim, "==", size, "a size of the result overflows")
            self._names[size] = symbol
        return self._names[size].dim

    def require(
        self, left: Size, relation: Literal["==", "<=", "broadcasts to"], right: Size, message: str
    ) -> None:
        """Add a check unless it can be proved. One that can never hold is the model's fault."""
        if left == right or (relation == "<=" and dims.at_most(left, right)):
            return
        check = Check(left, relation, right, message, self.origin)
        if check.always_fails():
            raise ModelError(check.explanation.format(left, right))
        if not dims.is_static((left, right)):
            self.checks[check] = None

    def equal(self, actual: Size, expected: Size, message: str) -> Size:
        """Require two sizes to be equal, and return the simpler."""
        self.require(actual, "==", expected, message)
        if (
            actual != expected
            and not self.parent
            and variables_of(actual, expected) <= set(self.parameters)
        ):
            self._merge(actual, expected)
        return min(expected, actual, key=lambda size: len(list(dims.nested_atoms(size))))

    def broadcast(self, *sizes: Size) -> Size:
        result = self.merged(dims.broadcast(*sizes))
        for size in sizes:
            if size != 1:
                self.require(size, "broadcasts to", result, "the operands' sizes do not broadcast")
        return result

    def merged(self, size: Size) -> Size:
        while not isinstance(size, int) and not self.merges.keys().isdisjoint(
            dims.nested_atoms(size)
        ):
            size = Rewriter(self.merges).size(size)
        return size

    def _merge(self, first: Size, second: Size) -> None:
        """Solve for the latest input symbol, or failing that for a broadcast or a lone function."""
        difference = self.merged(first) - self.merged(second)
        atoms = list(atoms_of(difference))
        symbols = [symbol for symbol in reversed(self.parameters) if symbol in atoms]
        broadcasts = [atom for atom in atoms if dims.as_call(atom, "broadcast")]
        # Such as a pooled length, which a product's weights decide.
        alone = atoms if len(atoms) == 1 and any(bounds(x)[0] > 1 for x in (first, second)) else []
        broadcasts.sort(key=lambda atom: -len(atom.arguments))
        for unknown in (*symbols, *broadcasts, *alone):
            slope, rest = linear_in(difference, unknown) or (0, 0)
            if isinstance(slope, int) and slope and all(n % slope == 0 for _, n in terms_of(rest)):
                solution = -rest // slope
                if dims.at_most(0, solution) and unknown not in dims.nested_atoms(solution):
                    self.merges[unknown] = solution
                    return

    def graph(self, inputs: Iterable[Value], outputs: Iterable[Value]) -> Graph:
        return Graph(
            tuple(inputs), tuple(self.nodes), tuple(outputs), tuple(self.checks), self.parameters
        )
