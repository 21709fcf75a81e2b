"""Give each thread a few neighbouring elements, so that it moves them with one instruction.

A loop becomes a loop over groups, and a lane within the group. There are no masks: the lanes of a
thread all exist, and all take the same branches.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxc.codegen.kernels.expressions import Emitter, Lanes
from onnxc.codegen.kernels.nests import Nest
from onnxc.codegen.kernels.source import Source
from onnxc.ir.expr import Apply, Expr, Parameter, Rewriter, subexpressions
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Size
from onnxc.ir.symbolic.indexing import loop_variables, stride_along
from onnxc.ir.symbolic.polynomial import variables_of

LANES = 4


@dataclass(frozen=True)
class Widening:
    """`loops` have the last one cut into groups, and `rewrite` puts expressions in their terms."""

    loops: tuple[Index, ...]
    rewrite: Rewriter
    lanes: Lanes

    @staticmethod
    def of(loops: Sequence[Index], count: int) -> Widening:
        *outer, last = loops
        group = dims.index(last.text, dims.ceil_div(last.extent, count))
        lane = Index("lane", count)
        rewrite = Rewriter({last: group * count + lane.dim})
        return Widening((*outer, *loop_variables([group])), rewrite, Lanes(lane, count))

    def allows(self, exprs: Sequence[Expr], stored: Sequence[Size] = ()) -> bool:
        """Return whether rewritten expressions and offsets can use the lanes."""
        lane, parts = self.lanes.variable, subexpressions(*exprs)
        for guard in (part for part in parts if isinstance(part, Apply) and part.op == "guard"):
            tested = subexpressions(guard.operands[0])
            if lane in guard.operands[0].variables or any(isinstance(e, Parameter) for e in tested):
                return False
        sizes = [*stored, *(size for part in parts for size in part.sizes)]
        return all(stride_along(size, lane) is not None for size in sizes)

    def suits(self, exprs: Sequence[Expr], stored: Sequence[Size] = ()) -> bool:
        """Return whether they can, and gain a wide load or store by it."""
        offsets = *stored, *offsets_of(exprs)
        return self.allows(exprs, stored) and any(is_aligned(x, self.lanes) for x in offsets)


def offsets_of(exprs: Sequence[Expr]) -> list[Size]:
    return [access.indices[0] for access in dict.fromkeys(a for e in exprs for a in e.loads)]


def is_aligned(offset: Size, lanes: Lanes) -> bool:
    first = offset - lanes.variable.dim
    return lanes.variable not in variables_of(first) and first % lanes.count == 0


def widened(nest: Nest, *, along_steps: bool = False) -> tuple[Nest, Lanes | None]:
    """Return the nest with lanes along its last axis or step, or as it is."""
    loops = nest.steps if along_steps else nest.axes
    if not loops or loops[-1].extent % LANES != 0:
        return nest, None
    widening = Widening.of(loops, LANES)
    wide = nest.rewritten(widening.rewrite)
    if along_steps:
        wide, suits = replace(wide, steps=widening.loops), widening.suits(wide.terms)
    else:
        wide = replace(wide, axes=widening.loops)
        suits = widening.suits((*wide.terms, *wide.values), [s.offset for s in wide.stores])
    return (wide, widening.lanes) if suits else (nest, None)


class ThreadEmitter(Emitter):
    """Its `load` and `store` are single instructions, which need an aligned offset."""

    def __init__(self, source: Source, lanes: Lanes | None = None) -> None:
        super().__init__(source, lanes)
        if lanes:
            source.remember(lanes.variable, "0")

    def _split_lanes(self, test: Apply) -> None:
        """A thread's lanes are separate registers, each with its own comparison."""

    def _is_run(self, expr: Expr) -> bool:
        return False

    def _addressing(self, offset: Size) -> tuple[str, str]:
        assert self.lanes
        lane = self.lanes.variable
        stride = stride_along(offset, lane)
        assert stride is not None
        first = self._integer(offset - stride * lane.dim)
        if is_aligned(offset, self.lanes):
            return "", first
        return "_strided", f"{first}, {self._integer(stride)}"

    def offset(self, offset: Size) -> str:
        """Return an offset, after checking any indices that it looks up."""
        return self._integer(offset)
