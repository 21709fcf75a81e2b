"""Operators that order elements."""

from onnxc.frontend.kinds import Kind, Result, in_python, is_text, kind_of
from onnxc.frontend.ops.indexing import gather, true_positions
from onnxc.frontend.ops.rearranging import moved
from onnxc.frontend.registry import operator
from onnxc.ir.arithmetic import is_nan, where
from onnxc.ir.dtypes import FLOAT64, INT32, INT64, UINT64, highest, is_float, lowest
from onnxc.ir.expr import Expr, guard, lookup, scalar
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape, Size
from onnxc.ir.tracing.control import loop
from onnxc.ir.tracing.tensor import (
    Formula,
    Tensor,
    argsort,
    full,
    reduce,
    scan,
    scatter,
    tabulate,
)


def order_key(x: Expr) -> Expr:
    """Return an int32 or int64 that orders as `x` does, with NaN last. Its inverse descends."""
    x = x.widened()
    if is_float(x.dtype):
        dtype = INT64 if x.dtype == FLOAT64 else INT32
        magnitude = abs(x).bitcast(dtype)
        return where(is_nan(x), highest(dtype), where(x < 0, -magnitude, magnitude))
    if x.dtype == UINT64:
        return x.bitcast(INT64) ^ lowest(INT64)
    return x.cast(INT32 if x.dtype == INT32 or x.dtype.itemsize < 4 else INT64)


@operator("TopK")
def top_k(
    x: Tensor, wanted: Tensor | None, *, k: int, axis: int, largest: int = 1
) -> tuple[Tensor, Tensor]:
    [count] = [k] if wanted is None else wanted.reshape(()).sizes()
    rows = moved(x, axis, -1)
    *outer, length = rows.shape

    def key(i: Shape, position: Size) -> Expr:
        rising = order_key(rows[*i, position])
        return ~rising if largest else rising

    positions = argsort([*outer, count], length, key)
    values = tabulate(positions.shape, lambda i: rows[*i[:-1], lookup(positions[i], length)])
    return moved(values, -1, axis), moved(positions, -1, axis)


def _picked(x: Tensor, positions: Tensor) -> Tensor:
    """Return the rows of `x` at positions that are known to be in range."""
    return tabulate(
        [*positions.shape, *x.shape[1:]], lambda i: x[lookup(positions[i[0]], x.shape[0]), *i[1:]]
    )


def _placed(x: Tensor, permutation: Tensor) -> Tensor:
    """Undo `_picked`, for a vector."""
    [length] = x.shape
    blank = full(x.shape, 0, x.dtype)
    return scatter(blank, x.shape, lambda k: [lookup(permutation[k], length)], x.__getitem__)


def _lexical_order(keys: Tensor) -> Tensor:
    """Sort the rows by each column in turn, from the last."""
    length, width = keys.shape
    if width == 1:
        return argsort([length], length, lambda _, k: keys[k, 0])

    def step(done: Size, carried: list[Tensor]) -> list[Tensor]:
        [order], column = carried, width - 1 - done
        moves = argsort([length], length, lambda _, k: keys[lookup(order[k], length), column])
        return [_picked(order, moves)]

    return loop(width, [tabulate([length], lambda i: scalar(i[0]))], step)[0]


@operator("Unique", since=11, limits="Python, for strings")
def unique(x: Tensor, *, axis: int | None, sorted: int) -> list[Tensor]:
    if is_text(x):  # handles are in no order, so work on each string's place in the alphabet
        results: list[Result] = [(kind_of(x), [None]), (Kind(INT64), x.shape)]
        distinct, places = in_python("Unique", 11, [x], results)
        found, *others = unique(places, axis=axis, sorted=sorted)
        return [gather(distinct, found, axis=0), *others]
    items = x.reshape([x.size]) if axis is None else moved(x, axis, 0)
    length, width = items.shape[0], dims.product(items.shape[1:])
    rows = items.reshape([length, width])
    keys = Formula(rows.shape, lambda i: order_key(rows[i]))
    order = _lexical_order(keys)
    ranked = _picked(keys, order)

    def differs(i: Shape, k: Shape) -> Expr:
        return ranked[*i, *k].differs(ranked[dims.maximum(i[0] - 1, 0), *k])

    changes = reduce("or", [length], [width], differs)
    starts = true_positions(tabulate([length], lambda i: changes[i] | scalar(i[0]).equals(0)))
    [count] = starts.shape
    counts = tabulate(
        [count], lambda i: guard(scalar(i[0] + 1) < count, starts[i[0] + 1], length) - starts[i]
    )
    firsts, groups = _picked(order, starts), _placed(scan("add", changes.cast(INT64), 0), order)
    if not sorted:
        arrival = argsort([count], count, lambda _, k: firsts[k])
        groups = _picked(_placed(tabulate([count], lambda i: scalar(i[0])), arrival), groups)
        firsts, counts = _picked(firsts, arrival), _picked(counts, arrival)
    return [moved(_picked(items, firsts), 0, axis or 0), firsts, groups, counts]
