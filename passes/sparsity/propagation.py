"""Follow sparse matrices through the maps that scale, select and join their columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import cast

import numpy as np

from onnxc.errors import InputError
from onnxc.ir.dtypes import INT32, Array, is_float
from onnxc.ir.evaluation.deferred import evaluated
from onnxc.ir.evaluation.scalar_ops import SELECTIONS
from onnxc.ir.expr import (
    Apply,
    Const,
    Expr,
    Load,
    Rewriter,
    binding,
    const,
    lookup,
    lookups_in,
    parameter,
    scalar,
    subexpressions,
)
from onnxc.ir.primitives import Map
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Size
from onnxc.ir.symbolic.indexing import ravel
from onnxc.ir.symbolic.polynomial import variables_of
from onnxc.ir.tracing.tensor import Tensor, constant, tabulate
from onnxc.ir.values import Value
from onnxc.passes.sparsity.segments import Dense, Segment, Sparse, constant_background

Known = Mapping[Value, Sequence[Segment]]


@dataclass(frozen=True)
class Matrix:
    """A matrix whose `element` is an expression of `row` and `column`."""

    element: Expr
    rows: Size
    width: int

    @property
    def row(self) -> Size:
        return dims.index("row", self.rows)

    @property
    def column(self) -> Size:
        return dims.index("column", self.width)

    def at(self, row: Size, column: Size) -> Expr:
        return Rewriter(binding([self.row, self.column], [row, column]))(self.element)

    def columns(self, start: int, stop: int) -> Matrix:
        element = self.at(self.row, start + dims.index("column", stop - start))
        return Matrix(element, self.rows, stop - start)

    def replacing(self, parts: Mapping[Expr, Expr]) -> Matrix:
        return replace(self, element=Rewriter(replaced=parts)(self.element))

    def dense(self) -> Dense:
        return Dense(tabulate([self.rows, self.width], lambda i: self.at(*i)))

    def constant_row(self) -> Array | None:
        """Return the row, if all are the same and known."""
        is_constant = all(access.source.data is not None for access in self.element.loads)
        variables = self.element.variables.difference(lookups_in(*_sizes(self.element)))
        if is_constant and variables <= variables_of(self.column):
            with suppress(InputError):  # a bad index is an error of the calls
                return evaluated(Map(self.at(0, *dims.indices([self.width]))), (self.width,))
        return None


def _sizes(expr: Expr) -> list[Size]:
    return [size for part in subexpressions(expr) for size in part.sizes]


def segments_of(matrix: Matrix, known: Known) -> list[Segment]:
    """Describe a matrix that is made from `known` ones. What is not surely sparse is dense."""
    accesses = [access for access in matrix.element.loads if access.source in known]
    if not accesses:
        return [matrix.dense()]
    if sides := _sides(matrix):
        return [segment for side in sides for segment in segments_of(side, known)]
    sources = [known[access.source] for access in accesses]
    places, *others = (_places(matrix, access) for access in accesses)
    if places is None or len({*map(_layout, sources)}) > 1:
        return [matrix.dense()]
    if any(other is None or (other != places).any() for other in others):
        return [matrix.dense()]
    starts = np.cumsum([0, *(segment.width for segment in sources[0])])
    owners = np.searchsorted(starts, places, "right") - 1
    cuts = (np.flatnonzero(np.diff(owners)) + 1).tolist()
    if len(cuts) >= len(sources[0]):
        return [matrix.dense()]
    template, operands = with_operands(matrix, accesses)

    def segment(start: int, stop: int) -> Segment:
        parts = {name: source[owners[start]] for name, source in zip(operands, sources)}
        picks = places[start:stop] - starts[owners[start]]
        result = mapped(template.columns(start, stop), parts, picks)
        return result or matrix.columns(start, stop).dense()

    return [segment(*run) for run in pairwise([0, *cuts, matrix.width])]


def _sides(matrix: Matrix) -> list[Matrix]:
    """Cut a concatenation where it goes from one side to the other."""
    if not (isinstance(matrix.element, Apply) and matrix.element.op == "guard"):
        return []
    test, *arms = (replace(matrix, element=operand) for operand in matrix.element.operands)
    is_left = test.constant_row()
    if is_left is None or not is_left[: (seam := int(is_left.sum()))].all():
        return []
    spans = zip(arms, pairwise([0, seam, matrix.width]))
    return [arm.columns(start, stop) for arm, (start, stop) in spans if start < stop]


def _layout(segments: Sequence[Segment]) -> tuple[object, ...]:
    return tuple(x.keys if isinstance(x, Sparse) else x.width for x in segments)


def _places(matrix: Matrix, access: Load) -> Array | None:
    """Return the column that each column reads, if every row reads those of its own."""
    *leading, width = access.source.shape
    row = ravel(access.indices[:-1], tuple(leading))
    if row != matrix.row or dims.product(leading) != matrix.rows:
        return None
    places = replace(matrix, element=scalar(access.indices[-1])).constant_row()
    return places if places is not None and 0 <= places.min() <= places.max() < width else None


def with_operands(matrix: Matrix, parts: Sequence[Expr]) -> tuple[Matrix, list[Expr]]:
    """Put a parameter in place of each of these parts of the element."""
    operands = [parameter(f"operand{n}", part.dtype) for n, part in enumerate(parts)]
    return matrix.replacing(dict(zip(parts, operands))), operands


def mapped(template: Matrix, operands: Mapping[Expr, Segment], picks: Array) -> Segment | None:
    """Apply a function of parameters to some columns of segments, which have the same layout."""
    first, row = next(iter(operands.values())), template.row
    if isinstance(first, Dense):
        column = _picked(picks, template.column, first.width)
        return template.replacing({p: x.values[row, column] for p, x in operands.items()}).dense()
    # An unused slot computes nonsense, which must not become an index or fail a check.
    if lookups_in(*_sizes(template.element)) or len(np.unique(picks)) < len(picks):
        return None
    sparse = cast(Mapping[Expr, Sparse], operands)
    backgrounds = {
        p: x.background.broadcast_at((row, _picked(picks, template.column, x.width)))
        for p, x in sparse.items()
    }
    blanks = {backgrounds[p]: x.background for p, x in sparse.items() if x.fill is None}
    if (background := _background(template.replacing(backgrounds), blanks)) is None:
        return None
    result = Sparse(template.width, _picked_keys(first, picks), first.values, background)

    def value(row: Size, slot: Size) -> Expr:
        element = template.at(row, result.column(row, slot))
        return Rewriter(replaced={p: x.values[row, slot] for p, x in sparse.items()})(element)

    return replace(result, values=tabulate(first.keys.shape, lambda i: value(*i)))


def _picked(picks: Array, column: Size, width: int) -> Size:
    is_run = bool((np.diff(picks) == 1).all())
    return int(picks[0]) + column if is_run else lookup(constant(picks, INT32)[column], width)


def _picked_keys(x: Sparse, picks: Array) -> Tensor:
    if np.array_equal(picks, np.arange(x.width)):
        return x.keys
    renumbered = np.full(x.width + 1, -1, INT32)
    renumbered[picks + 1] = np.arange(len(picks))
    table = constant(renumbered)
    return tabulate(x.keys.shape, lambda i: table[lookup(x.keys[i] + 1, x.width + 1)])


def _background(matrix: Matrix, blanks: Mapping[Expr, Tensor]) -> Tensor | None:
    """Return a matrix as a constant row or a blank column, given the loads that are blank."""
    if (fill := matrix.constant_row()) is not None:
        return constant_background(fill)
    is_column = variables_of(matrix.column).isdisjoint(matrix.element.variables)
    if is_column and _is_blank(matrix.element, blanks):
        return matrix.columns(0, 1).dense().values
    if len(blanks) != 1:
        return None
    [(access, blank)] = blanks.items()
    probes = np.array([0.0, -0.0, np.nan], access.dtype)
    rows = (matrix.replacing({access: const(x, access.dtype)}).constant_row() for x in probes)
    results = [row for row in rows if row is not None]
    if len(results) < len(probes):
        return None
    if len({row.tobytes() for row in results}) == 1:
        return constant_background(results[0])
    zeros = probes[:2].repeat(matrix.width)
    keeps_zeros = (
        results[0].dtype == zeros.dtype and np.stack(results[:2]).tobytes() == zeros.tobytes()
    )
    return blank if keeps_zeros and np.isnan(results[2]).all() else None


def _is_blank(expr: Expr, blanks: Mapping[Expr, Tensor]) -> bool:
    """Return whether a float is sure to be a zero or NaN."""
    if not is_float(expr.dtype):
        return False
    if not isinstance(expr, Apply):
        return expr in blanks or (isinstance(expr, Const) and bool(expr.value == 0))
    operands = expr.operands[1:] if expr.op in SELECTIONS else expr.operands
    verdicts = (_is_blank(operand, blanks) for operand in operands)
    if expr.op == "mul":
        return any(verdicts)
    if expr.op in ("abs", "cast", "div", "neg", "sqrt"):
        return next(verdicts)
    return expr.op in ("add", "sub", *SELECTIONS) and all(verdicts)
