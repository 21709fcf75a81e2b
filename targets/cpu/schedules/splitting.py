"""Split a long sum that has too few tasks: one kernel sums each part, and another adds them up.

The parts depend only on the sum's length, so the result is the same on any number of threads.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnxc.codegen.kernels.kernel import CYCLES_PER_THREAD, THREADS, Kernel
from onnxc.codegen.kernels.nests import Nest, Store, extent_of
from onnxc.ir.dtypes import is_float
from onnxc.ir.expr import Rewriter, load
from onnxc.ir.machine import Machine
from onnxc.ir.primitives import Reduce, accumulator
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Size, Symbol, typical
from onnxc.ir.symbolic.indexing import Flattener, ravel
from onnxc.ir.symbolic.polynomial import Atom, bounds, variables_of
from onnxc.ir.values import Value
from onnxc.targets.cpu.schedules.loops import Plan, plan_nest

LONG_TASK = 8 * CYCLES_PER_THREAD  # sharing a shorter one would not pay for a second kernel
_MANY_THREADS = 64
_FEW_TASKS = 16
_FEW_PANELS = 4  # with more rows, a product has more tasks, and its partial sums are only a cost
_PART_DEPTH = 1024  # of a product, so that the second kernel has next to nothing to do
_PART_STEPS = 1152  # for each lane: enough that `BlockedSums` keeps the error of a part small
_WHOLE_BLOCKS = 32  # of steps, for words of narrow operands and for blocks of quantized ones


@dataclass(frozen=True)
class Split:
    """`parts` stores the `partials`, and `joining` reads them and does the nest's own stores.

    The last part may be shorter. `parts` must then be written as it is, by its `plan`.
    """

    parts: Nest
    joining: Nest
    partials: tuple[Value, ...]
    plan: Plan | None = None


class _Part(Index):
    """The last part's length depends on it, so `typical` must take it for a plain unknown."""

    def __init__(self, count: Size) -> None:
        super().__init__("part", count)
        self.arguments = ()


def split_sum(nest: Nest, whole: Kernel, flatten: Flattener, machine: Machine) -> Split | None:
    """Return how to split a nest, if the kernel that does the `whole` of it leaves cores idle."""
    if not nest.steps or nest.is_ordered or not _lacks_tasks(nest, whole):
        return None
    return _split_evenly(nest, flatten) if whole.plans else _split_loops(nest, flatten, machine)


def _lacks_tasks(nest: Nest, whole: Kernel) -> bool:
    """The results' dynamic sizes are likely a batch, and that is often of one."""
    batch = variables_of(extent_of(nest.axes))

    def guess(atom: Atom) -> int:
        assert isinstance(atom, Symbol)
        return _MANY_THREADS if atom is THREADS else 1 if atom in batch else atom.typical

    tasks, cycles = (dims.evaluate(size, guess) for size in (whole.tasks, whole.cycles))
    if not 0 < tasks <= (_FEW_PANELS if batch and whole.plans else _FEW_TASKS):
        return False
    # Integers of a dynamic length are mostly masks and lengths, which are short.
    is_data = any(is_float(term.dtype) for term in nest.terms)
    is_open_ended = bounds(extent_of(nest.steps))[1] >= dims.LONGEST_AXIS
    return cycles >= tasks * LONG_TASK or (is_data and is_open_ended and not batch)


def _split_evenly(nest: Nest, flatten: Flattener) -> Split | None:
    """Microkernels take the parts as a batch of products, which must all be equally deep."""
    step, least = _longest_step(nest, _PART_DEPTH)
    if not isinstance(step.extent, int):
        return None
    unit = _WHOLE_BLOCKS if step.extent % _WHOLE_BLOCKS == 0 else 1
    lengths = range(least + -least % unit, min(8 * least, step.extent // 2) + 1, unit)
    length = next((n for n in lengths if step.extent % n == 0), None)
    return _split(nest, flatten, step, length, length) if length else None


def _split_loops(nest: Nest, flatten: Flattener, machine: Machine) -> Split | None:
    nest = nest.simplified()
    plan = plan_nest(nest, machine)
    step, least = _longest_step(nest, _PART_STEPS * (plan.lanes if plan.along in nest.steps else 1))
    length = least + -least % plan.step(step)
    if dims.at_most(step.extent, length):
        return None
    unit = plan.step(step) if step.extent % plan.step(step) == 0 else 1  # no tail, and so no mask
    split = _split(nest, flatten, step, length, unit)
    along = split.parts.steps[nest.steps.index(step)] if plan.along is step else plan.along
    return replace(split, plan=replace(plan, along=along))


def _longest_step(nest: Nest, steps: int) -> tuple[Index, int]:
    """Return the loop to cut, and how much of it makes this many steps with the other loops."""
    step = max(nest.steps, key=lambda loop: typical(loop.extent))
    others = extent_of(tuple(loop for loop in nest.steps if loop is not step))
    return step, max(-(-steps // max(typical(others), 1)), 2)


def _split(nest: Nest, flatten: Flattener, step: Index, length: int, unit: int) -> Split:
    """Cut a step into parts of some length. Both are whole numbers of the `unit`."""
    op, part = nest.reduction, _Part(dims.ceil_div(step.extent, length))
    assert op and nest.fold
    left: Size = step.extent // unit - part.dim * (length // unit)
    within = Index("within", unit * dims.minimum(length // unit, left))
    axes = (part, *nest.axes)
    offset = ravel(tuple(axis.dim for axis in axes), tuple(axis.extent for axis in axes))
    partials = tuple(Value(term.dtype, (extent_of(axes),)) for term in op.terms)
    twins = list(map(flatten.twin, partials))
    parts = Nest(
        axes,
        tuple(Store(twin, offset, accumulator(n, twin.dtype)) for n, twin in enumerate(twins)),
        tuple(within if loop is step else loop for loop in nest.steps),
        nest.fold.with_exprs(Rewriter({step: part.dim * length + within.dim})),
    )
    joining = Reduce((), tuple(load(twin, [offset]) for twin in twins), op.identity, op.combine)
    return Split(parts, replace(nest, steps=(part,), fold=joining), partials)
