"""How an operand of a GEMM lies in memory, and so how a block can best read it."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from onnxc.codegen.kernels.expressions import Lanes
from onnxc.ir.codes import operands_of
from onnxc.ir.dtypes import BOOL, DType
from onnxc.ir.expr import Expr, Load, Rewriter, const, lookups_in
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Size, typical
from onnxc.ir.symbolic.indexing import Loops, loop_variables, stride_along
from onnxc.ir.symbolic.polynomial import Atom, variables_of
from onnxc.ir.values import Value
from onnxc.targets.cuda.arch import WIDEST_ACCESS
from onnxc.targets.cuda.schedules.lanes import Widening, is_aligned

WORD = 4  # bytes, of a register and of the narrowest asynchronous copy
_MOST_FETCHED = 3


@dataclass(frozen=True)
class Operand:
    """A matrix that is the sum of its `parts`. Its rows or columns are its `lines`.

    A thread reads a run of `lanes`, which goes `along_steps` or else along the lines. The last of
    those loops counts such runs. If the operand is just a load where a condition holds, and zero
    elsewhere, then `copy` has both, and it can go to shared memory asynchronously.
    """

    parts: tuple[Expr, ...]
    lines: tuple[Index, ...]
    steps: tuple[Index, ...]
    along_steps: bool
    lanes: Lanes | None
    copy: tuple[Load, Expr] | None

    @cached_property
    def dtype(self) -> DType:
        return self.parts[0].dtype

    @cached_property
    def run(self) -> int:
        return self.lanes.count if self.lanes else 1

    def lanes_of(self, expr: Expr) -> int:
        return self.run if self.lanes and self.lanes.variable in expr.variables else 1

    @cached_property
    def fetched(self) -> tuple[Expr, ...]:
        """What waits in registers while a slab is multiplied. Arithmetic would wait for it."""
        loads = tuple(dict.fromkeys(x for part in self.parts for x in _loading(part)))
        return () if self.copy else loads if len(loads) <= _MOST_FETCHED else self.parts


def _loading(expr: Expr) -> Iterator[Expr]:
    if isinstance(expr, Load) or (expr.loads and (expr.sizes or operands_of(expr, "guard"))):
        yield expr
    elif expr.loads:
        for operand in dict.fromkeys(expr.operands):
            yield from _loading(operand)


def as_operand(
    parts: Sequence[Expr],
    lines: tuple[Index, ...],
    steps: tuple[Index, ...],
    copyable: Container[Value],
) -> Operand:
    loops = Loops((lines, steps), tuple(parts)).merged()
    (lines, steps), parts = loops.groups, loops.exprs
    is_nearer = _stride(parts[0], steps[-1]) < max(_stride(parts[0], lines[-1]), 2)
    along_steps = is_nearer or parts[0].dtype.itemsize == 1  # `ldmatrix` cannot transpose bytes
    lanes = None
    if widening := _widening(parts, steps if along_steps else lines, along_steps):
        lanes, parts = widening.lanes, tuple(map(widening.rewrite, parts))
        lines, steps = (lines, widening.loops) if along_steps else (widening.loops, steps)
    copy = _as_copy(parts[0], lanes, copyable) if len(parts) == 1 else None
    return Operand(parts, lines, steps, along_steps, lanes, copy)


def as_scales(
    scale: Expr, lines: tuple[Index, ...], spans: tuple[Index, ...], copyable: Container[Value]
) -> Operand:
    """They get loops of their own, since a thread moves the codes of other lines."""
    own: dict[Atom, Size] = {line: dims.index(f"{line}_scaled", line.extent) for line in lines}
    groups = tuple(loop_variables(own.values())), spans
    loops = Loops(groups, (Rewriter(own)(scale),)).merged()
    return Operand(
        loops.exprs, loops.groups[0], spans, False, None, _as_copy(loops.exprs[0], None, copyable)
    )


def _stride(expr: Expr, loop: Index) -> int:
    """Guess how far apart in memory the first steps of a loop are, in the largest source."""
    if not expr.loads:
        return 0
    [offset] = max(expr.loads, key=lambda access: typical(access.source.size)).indices
    pairs = Widening.of([loop], 2)
    stride = stride_along(pairs.rewrite.size(offset), pairs.lanes.variable)
    if stride is None or loop not in variables_of(offset):
        return dims.LONGEST_AXIS
    return abs(typical(stride))


def _widening(parts: Sequence[Expr], loops: Sequence[Index], is_summed: bool) -> Widening | None:
    """Prefer the longest run that one instruction loads, and then the longest of any kind."""
    itemsize, possible = parts[0].dtype.itemsize, []
    sizes = (size for size in (WIDEST_ACCESS, 2 * WORD, WORD) if size > itemsize)
    for widening in (Widening.of(loops, size // itemsize) for size in sizes):
        wide = list(map(widening.rewrite, parts))
        loads = [access for part in wide for access in part.loads]
        # Packed weights are padded, and what is computed past the last column is dropped.
        is_padded = len(loops) == 1 and not is_summed and all(map(_stays_inside, loads))
        if (loops[-1].extent % widening.lanes.count == 0 or is_padded) and widening.allows(wide):
            if widening.suits(wide):
                return widening
            # Runs of narrow elements, or of codes that share a word, pay without a wide load.
            if itemsize < WORD or any(widening.lanes.variable not in x.variables for x in loads):
                possible.append(widening)
    return next(iter(possible), None)


def _stays_inside(access: Load) -> bool:
    return dims.in_range(access.indices[0], access.source.size) and not lookups_in(*access.indices)


def _as_copy(
    expr: Expr, lanes: Lanes | None, copyable: Container[Value]
) -> tuple[Load, Expr] | None:
    condition, zero = const(True, BOOL), const(0, expr.dtype)
    while (arms := operands_of(expr, "guard")) and arms[2] is zero and not arms[0].loads:
        condition, expr = condition & arms[0], arms[1]
    if not isinstance(expr, Load) or expr.source not in copyable or lookups_in(*expr.indices):
        return None
    is_whole = is_aligned(expr.indices[0], lanes) if lanes else expr.dtype.itemsize >= WORD
    return (expr, condition) if is_whole else None
