"""A sparse matrix as runs of columns, in ELLPACK form, and what can be computed from those."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import cast

import numpy as np

from onnxc.ir.arithmetic import larger, where
from onnxc.ir.dtypes import FLOAT64, INT32, Array
from onnxc.ir.expr import Expr, apply, guard, lookup, scalar
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape, Size
from onnxc.ir.symbolic.indexing import ravel, unravel
from onnxc.ir.tracing.tensor import Formula, Tensor, constant, contract, reduce, scatter, tabulate

_MOST_PARTS = 16  # in one expression
# A product adds the background's terms and takes some away again, which must lose few bits.
_LARGEST_BACKGROUND, _WIDEST_SPREAD = 64, 1024


@dataclass(frozen=True)
class Dense:
    values: Tensor

    @property
    def width(self) -> int:
        return cast(int, self.values.shape[1])


@dataclass(frozen=True)
class Sparse:
    """Each row has slots for some of its `values`. Their `keys` are distinct columns, or else -1.

    All other elements are the `background`, which broadcasts. It is a constant vector, or else a
    *blank* column: each element of that is a zero or NaN, as a zero is once divided by a norm.
    """

    width: int
    keys: Tensor
    values: Tensor
    background: Tensor

    @property
    def slots(self) -> Size:
        return self.keys.shape[1]

    @property
    def fill(self) -> Array | None:
        """The background, unless it is blank."""
        return cast(Array | None, self.background.value.data)

    def column(self, row: Size, slot: Size) -> Size:
        """Return a slot's column, or any for a slot that is not in use."""
        return lookup(larger(self.keys[row, slot], 0), self.width)

    def background_or(self, otherwise: Expr) -> Tensor:
        """Return each row's uniform background, or `otherwise` if its slots cover all of it."""
        rows, slots = self.keys.shape
        if dims.at_most(slots + 1, self.width):
            return Formula([rows], lambda i: self.background.broadcast_at((*i, 0)))
        used = reduce("add", [rows], [slots], lambda i, k: (self.keys[*i, *k] >= 0).cast(INT32))
        return Formula(
            [rows],
            lambda i: where(used[i] < self.width, self.background.broadcast_at((*i, 0)), otherwise),
        )


Segment = Dense | Sparse


def constant_background(fill: Array) -> Tensor:
    """One element stands for all, if they have the same bits."""
    return constant(fill[:1] if fill.tobytes() == fill[:1].tobytes() * len(fill) else fill)


def _placed(segments: Sequence[Segment]) -> Iterator[tuple[int, Segment]]:
    return zip(accumulate((x.width for x in segments), initial=0), segments)


def product(segments: Sequence[Segment], weights: Array) -> Tensor | None:
    """Return the product with a constant matrix, unless what it would skip could matter."""
    parts = [(x, weights[start : start + x.width]) for start, x in _placed(segments)]
    fills = [(x.fill, own) for x, own in parts if isinstance(x, Sparse) and x.fill is not None]
    if not np.isfinite(weights).all() or not all(_cancels_cleanly(*pair) for pair in fills):
        return None
    shape = (segments[0].values.shape[0], weights.shape[1])
    sums = [y for x, own in parts if isinstance(x, Sparse) for y in _sparse_sums(x, own, shape)]
    if dense := [(x.values, own) for x, own in parts if isinstance(x, Dense)]:
        left = _joined([values for values, _ in dense]).copy()
        right = constant(np.concatenate([own for _, own in dense]))
        sums.append(
            contract(
                shape, right.shape[:1], lambda i, k: left[i[0], *k], lambda i, k: right[*k, i[1]]
            )
        )
    return _combined("add", sums)


def _cancels_cleanly(fill: Array, weights: Array) -> bool:
    """A term far above the rest would swamp them in their total, even once it is taken back."""
    if not fill.any():
        return True
    if not (abs(fill) <= _LARGEST_BACKGROUND).all():
        return False
    terms = abs(fill[:, None].astype(FLOAT64) * weights)
    return not terms.any() or bool(terms.max() <= _WIDEST_SPREAD * np.median(terms[terms > 0]))


def _sparse_sums(x: Sparse, weights: Array, shape: Shape) -> Iterator[Tensor]:
    """A background that is not zero has a constant product, which each slot then corrects."""
    table, is_shifted = constant(weights), x.fill is not None and x.fill.any()

    def term(i: Shape, k: Shape) -> Expr:
        column, value = x.column(i[0], *k), x.values[i[0], *k]
        excess = value - x.background.broadcast_at((column,)) if is_shifted else value
        return where(x.keys[i[0], *k] >= 0, excess, 0) * table[column, i[1]]

    yield _reduced("add", shape, x.slots, term)
    if x.fill is None:
        blank = x.background_or(scalar(0, weights.dtype))
        yield Formula(shape, lambda i: blank[i[0]])
    elif is_shifted:
        total = constant((x.fill[:, None].astype(FLOAT64) * weights).sum(0), weights.dtype)
        yield Formula(shape, lambda i: total[i[1]])


def reduction(segments: Sequence[Segment], op: str, identity: Expr) -> Tensor | None:
    """Combine each row's elements, if it makes no difference how many are the background."""
    for fill in (x.fill for x in segments if isinstance(x, Sparse) and x.fill is not None):
        if len(fill) > 1 or (op == "add" and fill.any()):
            return None

    def totals(x: Segment) -> Iterator[Tensor]:
        def term(i: Shape, k: Shape) -> Expr:
            value = x.values[*i, *k]
            return value if isinstance(x, Dense) else where(x.keys[*i, *k] >= 0, value, identity)

        yield reduce(op, x.values.shape[:1], x.values.shape[1:], term)
        if isinstance(x, Sparse) and (op != "add" or x.fill is None):
            yield x.background_or(identity)

    return _combined(op, [total for x in segments for total in totals(x)])


def _reduced(op: str, shape: Shape, extent: Size, term: Callable[[Shape, Shape], Expr]) -> Tensor:
    if extent == 1:
        return tabulate(shape, lambda i: term(i, (0,)))
    return reduce(op, shape, [extent], term)


def _combined(op: str, parts: Sequence[Tensor]) -> Tensor:
    """In pairs, so that a sum's error does not grow with their number."""
    if len(parts) == 1:
        return parts[0]
    left, right = _combined(op, parts[: len(parts) // 2]), _combined(op, parts[len(parts) // 2 :])
    return tabulate(left.shape, lambda i: apply(op, left[i], right[i]))


def densified(segments: Sequence[Segment], shape: Shape) -> Tensor:
    """Return the whole matrix, with these leading axes, by scattering over the background."""
    sparse = [_as_sparse(x) for x in segments]
    leading, rest = shape[:-1], _joined(list(_backgrounds(sparse)))
    starts = (start for start, _ in _placed(sparse))
    keys = _joined([_shifted(x.keys, start) for x, start in zip(sparse, starts)])
    values = _joined([x.values for x in sparse])
    return scatter(
        Formula(shape, lambda i: rest[ravel(i[:-1], leading), i[-1]]),
        keys.shape,
        lambda k: [*unravel(k[0], leading), lookup(keys[k], shape[-1])],
        values.__getitem__,
        when=lambda k: keys[k] >= 0,
    )


def _as_sparse(x: Segment) -> Sparse:
    if isinstance(x, Sparse):
        return x
    keys = Formula(x.values.shape, lambda i: scalar(i[1], INT32))
    return Sparse(x.width, keys, x.values, constant([0], x.values.dtype))


def _backgrounds(segments: Sequence[Sparse]) -> Iterator[Tensor]:
    """Neighbours that are constant become one part, which is most often a single number."""
    rows = segments[0].values.shape[0]
    for is_blank, run in groupby(segments, lambda x: x.fill is None):
        if is_blank:
            yield from (Formula([rows, x.width], x.background.broadcast_at) for x in run)
        else:
            fill = np.concatenate([np.broadcast_to(x.background.array(), x.width) for x in run])
            yield Formula([rows, len(fill)], constant_background(fill).broadcast_at)


def _shifted(keys: Tensor, start: int) -> Tensor:
    return Formula(keys.shape, lambda i: where(keys[i] < 0, -1, keys[i] + start)) if start else keys


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Return matrices side by side."""
    if len(parts) == 1:
        return parts[0]
    left, right = _joined(parts[: len(parts) // 2]), _joined(parts[len(parts) // 2 :])
    if len(parts) > _MOST_PARTS:
        left, right = left.copy(), right.copy()
    rows, width = left.shape
    return Formula(
        [rows, width + right.shape[1]],
        lambda i: guard(scalar(i[1]) < width, left[i], right[i[0], i[1] - width]),
    )
