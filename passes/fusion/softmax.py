"""Recognizes softmax weights among primitives, for the passes that stream attention.

The weights are exp(score - shift) * scale. The shift and the scale follow from the scores' peak and
the exponentials' total, in a way that differs from model to model.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial

from onnxc.ir.arithmetic import is_nan, where
from onnxc.ir.codes import operands_of
from onnxc.ir.dtypes import FLOAT32, is_float
from onnxc.ir.expr import Expr, Load, Rewriter, binding, const, load
from onnxc.ir.graph import Graph
from onnxc.ir.primitives import Map, Reduce, accumulator, incoming
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape, Size
from onnxc.ir.symbolic.polynomial import as_atom, variables_of
from onnxc.ir.values import Value

_TOTAL, _NEXT = accumulator(0, FLOAT32), incoming(0, FLOAT32)
SUM, _PEAK = (_TOTAL + _NEXT,), (_TOTAL.apply("max", _TOTAL, _NEXT),)


@dataclass(frozen=True)
class Softmax:
    """The weight of the `key`. `peak` and `total` read the reductions over its row.

    If it `zeroes_nans`, then a row of NaNs becomes zeros, as in PyTorch's exports. `rounded` is
    the weight with its conversions.
    """

    key: Size
    score: Expr
    shift: Expr
    scale: Expr
    peak: Load
    total: Load
    zeroes_nans: bool
    rounded: Expr

    def varies(self, expr: Expr) -> bool:
        return as_atom(self.key) in expr.variables

    @staticmethod
    def of(weight: Expr, length: Size, graph: Graph, inner: Container[Value]) -> Softmax | None:
        """Match an expression of k0, looking through the maps that make the `inner` values."""
        key = dims.index("k0", length)
        if (atom := as_atom(key)) is None:
            return None
        by_key = partial(
            expanded, graph=graph, enters=lambda x, at: x in inner and atom in variables_of(*at)
        )
        weight = uncast(rounded := by_key(weight))
        guarded = operands_of(weight, "select")[-1:]
        zeroes_nans = any(weight is where(is_nan(x), 0, x) for x in guarded)
        exponential, scale = _factored(guarded[0] if zeroes_nans else weight, key)
        exponents = operands_of(exponential, "exp")
        if not exponents or not (difference := operands_of(exponents[0], "sub")):
            return None
        score, shift = difference
        if atom in shift.variables or score.dtype != FLOAT32:
            return None

        def reduction(result: Expr, combine: tuple[Expr, ...], term: Expr) -> Load | None:
            for access in expanded(result, graph, lambda *_: True).loads:
                op = maker.op if (maker := graph.producers.get(access.source)) else None
                if isinstance(op, Reduce) and op.combine == combine and len(op.extents) == 1:
                    own = (*dims.indices(access.source.shape), *dims.indices(op.extents, "k"))
                    here = Rewriter(binding(own, (*access.indices, key)))
                    if _are_equal(*op.extents, length, graph) and by_key(here(*op.terms)) is term:
                        return access
            return None

        peak, total = reduction(shift, _PEAK, score), reduction(scale, SUM, exponential)
        if peak is None or total is None:
            return None
        return Softmax(key, score, shift, scale, peak, total, zeroes_nans, rounded)


def uncast(expr: Expr) -> Expr:
    while (operands := operands_of(expr, "cast")) and is_float(operands[0].dtype):
        [expr] = operands
    return expr


def expanded(expr: Expr, graph: Graph, enters: Callable[[Value, Shape], bool]) -> Expr:
    """Return an expression with the bodies of maps in place of the loads that it `enters`."""

    def on_load(source: Value, at: Shape) -> Expr:
        maker = graph.producers.get(source)
        if maker and isinstance(maker.op, Map) and enters(source, at):
            return Rewriter(binding(dims.indices(source.shape), at), on_load)(maker.op.body)
        return load(source, at)

    return Rewriter(on_load=on_load)(expr)


def _factored(weight: Expr, key: Size) -> tuple[Expr, Expr]:
    """Return the factor that varies with the key, and the product of the others."""
    weight = uncast(weight)
    factors, quotient = operands_of(weight, "mul"), operands_of(weight, "div")
    for operands in (x for x in (factors, factors[::-1], quotient) if x):
        if weight.dtype == FLOAT32 and as_atom(key) not in operands[1].variables:
            varying, scale = _factored(operands[0], key)
            return varying, scale / operands[1] if quotient else scale * operands[1]
    return weight, const(1, FLOAT32)


def _are_equal(first: Size, second: Size, graph: Graph) -> bool:
    """A mask's own length makes that of the scores differ in name from that of the values."""
    checked = ({check.left, check.right} for check in graph.checks if check.relation == "==")
    return first == second or {first, second} in checked
