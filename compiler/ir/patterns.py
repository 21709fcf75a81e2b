"""Forms of expressions that both passes and schedules look for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from onnxc.ir.dtypes import BOOL, DType
from onnxc.ir.evaluation.scalar_ops import SELECTIONS
from onnxc.ir.expr import Apply, Const, Expr, Load, apply, const, inside, lookups_in, subexpressions
from onnxc.ir.graph import Node
from onnxc.ir.primitives import Contract, Fused
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape, Size
from onnxc.ir.symbolic.indexing import offset_of, own_offset, ravel, stride_along
from onnxc.ir.symbolic.polynomial import Atom, as_atom, variables_of
from onnxc.ir.values import Value

_LONGEST_UNROLLED = 8


@dataclass(frozen=True)
class PaddedLoad:
    """A load where all the conditions hold, and `fill` elsewhere. No index depends on data."""

    access: Load
    conditions: tuple[Expr, ...]
    fill: Expr

    def box(self) -> tuple[Shape, Shape] | None:
        """Return where the loads start on each axis and how far they reach, padding included."""
        access = self.access
        if set(self.conditions) != set(conjuncts(inside(access.indices, access.source.shape))):
            return None
        lows, sizes = [], []
        for index in access.indices:
            reach: Size = 1
            for variable in variables_of(index):
                if isinstance(variable, dims.Index):
                    stride = stride_along(index, variable)
                    if not isinstance(stride, int) or stride < 0:
                        return None
                    index -= stride * variable.dim
                    reach += stride * (variable.extent - 1)
            lows.append(index)
            sizes.append(dims.maximum(reach, 0))
        return tuple(lows), tuple(sizes)


def as_filled_load(expr: Expr) -> PaddedLoad | None:
    conditions: list[Expr] = []
    fills: set[Expr] = set()
    while isinstance(expr, Apply) and expr.op == "guard":
        condition, expr, fill = expr.operands
        fills.add(fill)
        if condition.loads or fill.variables or len(fills) > 1:
            return None
        conditions += conjuncts(condition)
    if isinstance(expr, Load) and not lookups_in(*expr.indices):
        return PaddedLoad(expr, tuple(conditions), fills.pop() if fills else const(0, expr.dtype))
    return None


def as_padded_load(expr: Expr) -> PaddedLoad | None:
    """Like `as_filled_load`, for a fill of zero."""
    padded = as_filled_load(expr)
    return padded if padded and padded.fill is const(0, expr.dtype) else None


def stored_as(expr: Expr, dtype: DType) -> Expr | None:
    """Return an operand as it is before it is widened from this type."""
    if isinstance(expr, Const):
        return expr.cast(dtype) if expr.cast(dtype).cast(expr.dtype) is expr else None
    if isinstance(expr, Apply) and expr.op == "cast" and expr.operands[0].dtype == dtype:
        return expr.operands[0] if dtype.itemsize < expr.dtype.itemsize else None
    if isinstance(expr, Apply) and expr.op in SELECTIONS:
        chosen, otherwise = (stored_as(arm, dtype) for arm in expr.operands[1:])
        if chosen is not None and otherwise is not None:
            return apply(expr.op, expr.operands[0], chosen, otherwise)
    return None


def unwidened(expr: Expr) -> Expr:
    """Return an operand in the type that it is loaded as, if it is only widened from that."""
    candidates = (stored_as(expr, access.dtype) for access in expr.loads)
    return next((stored for stored in candidates if stored is not None), expr)


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, Apply) and condition.op == "and":
        return [part for operand in condition.operands for part in conjuncts(operand)]
    return [] if isinstance(condition, Const) and condition.value else [condition]


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(Expr.__and__, dict.fromkeys(conditions), const(True, BOOL))


def is_weight(expr: Expr) -> bool:
    """Return whether an expression reads constants, and only those."""
    return bool(expr.loads) and all(access.source.data is not None for access in expr.loads)


def is_aligned(access: Load, shape: Shape) -> bool:
    """Return whether a primitive of this shape reads the element at its own offset."""
    return access.source.size == dims.product(shape) and offset_of(access) == own_offset(shape)


def loads_of(node: Node, source: Value | None = None) -> list[Load]:
    loads = dict.fromkeys(access for expr in node.op.exprs() for access in expr.loads)
    return [access for access in loads if source in (None, access.source)]


def members(node: Node) -> list[Node]:
    """Return the primitives that a kernel is made of."""
    if isinstance(node.op, Fused):
        return [primitive for member in node.op.body for primitive in members(member)]
    return [node]


def row_axes(shape: Shape, rows: Size) -> int | None:
    """Return how many leading axes make this many rows."""
    return next((n for n in range(len(shape) + 1) if dims.product(shape[:n]) == rows), None)


def selectors(*exprs: Expr) -> set[Atom]:
    """Return the short loops that select among expressions. Written out, those share work."""
    selections = (e for e in subexpressions(*exprs) if isinstance(e, Apply) and e.op == "select")
    return {
        loop
        for selection in selections
        if not (test := selection.operands[0]).loads and len(test.variables) == 1
        for loop in test.variables
        if isinstance(loop, dims.Index) and loop.extent in range(2, _LONGEST_UNROLLED + 1)
    }


def can_cut(primitives: Sequence[Node], rows: Size) -> bool:
    """Return whether each row reads only the same row of the others, and shares no work."""
    made = {value for node in primitives for value in node.outputs}
    if any(row_axes(value.shape, rows) is None for value in made):
        return False
    for node in primitives:
        shape = node.outputs[0].shape
        own = row_axes(shape, rows)
        row = ravel(dims.indices(shape)[:own], shape[:own])
        if not variables_of(row).isdisjoint(selectors(*node.op.exprs())):
            return False
        for access in loads_of(node):
            if access.source in made:
                count = row_axes(access.source.shape, rows)
                if ravel(access.indices[:count], access.source.shape[:count]) != row:
                    return False
    return True


def sharing_rows(primitives: Sequence[Node], rows: Size) -> Size:
    """Return how many rows in a run have the same right operand, in every contraction."""
    runs = [rows]
    for node in primitives:
        if isinstance(node.op, Contract):
            leading = node.output.shape[: row_axes(node.output.shape, rows)]
            atoms = map(as_atom, dims.indices(leading))
            used = [axis for axis, atom in enumerate(atoms) if atom in node.op.right.variables]
            runs.append(dims.product(leading[max(used, default=-1) + 1 :]))
    return next((run for run in runs if all(other % run == 0 for other in runs)), 1)
