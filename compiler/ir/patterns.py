"""Forms of expressions that both passes and schedules look for."""

from dataclasses import dataclass

from onnxc.ir import dims
from onnxc.ir.dims import Shape
from onnxc.ir.expr import Apply, Const, Expr, Load, lookups_in
from onnxc.ir.graph import Node
from onnxc.ir.indexing import offset_of, own_offset
from onnxc.ir.primitives import Fused
from onnxc.ir.values import Value


@dataclass(frozen=True)
class PaddedLoad:
    """A load where all the conditions hold, and zero elsewhere. Nothing in it depends on data."""

    access: Load
    conditions: tuple[Expr, ...]


def as_padded_load(expr: Expr) -> PaddedLoad | None:
    conditions: list[Expr] = []
    while isinstance(expr, Apply) and expr.op == "guard":
        condition, expr, otherwise = expr.operands
        if condition.loads or not isinstance(otherwise, Const) or otherwise.value != 0:
            return None
        conditions += conjuncts(condition)
    if isinstance(expr, Load) and not lookups_in(*expr.indices):
        return PaddedLoad(expr, tuple(conditions))
    return None


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, Apply) and condition.op == "and":
        return [part for operand in condition.operands for part in conjuncts(operand)]
    return [] if isinstance(condition, Const) and condition.value else [condition]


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


def row_axes(shape: Shape, rows: dims.Size) -> int | None:
    """Return how many leading axes make this many rows."""
    return next((n for n in range(len(shape) + 1) if dims.product(shape[:n]) == rows), None)
