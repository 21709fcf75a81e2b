"""The schedule of maps and reductions: a team of threads for each point, often a team of one.

Neighbouring threads read neighbouring memory. So where a reduction runs along memory they are one
team, and where it runs across they are in different ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from onnxc.codegen.kernels.expressions import Lanes
from onnxc.codegen.kernels.nests import Nest, extent_of
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Size, typical
from onnxc.ir.symbolic.indexing import stride_along
from onnxc.runtime.cuda.device import WARP
from onnxc.targets.cuda.schedules.lanes import ThreadEmitter, offsets_of, widened
from onnxc.targets.cuda.schedules.source import BlockSource, parallelism, power_of_two
from onnxc.targets.cuda.schedules.splits import WHOLE, Split
from onnxc.targets.cuda.schedules.totals import TeamTotals

THREADS = 256
BUSY_BLOCKS = 128  # about one for each multiprocessor of a large GPU
_BUSY_THREADS = 2 * BUSY_BLOCKS * THREADS
_STEPS_PER_THREAD = 4  # fewer do not pay for joining the team's totals
_STEPS_AT_ONCE = 16  # a thread can wait for the loads of this many together
_STEPS_PER_SPLIT = 8  # fewer do not pay for joining the blocks' totals
_FEWEST_NEIGHBOURS = 8  # they read a whole sector of memory


@dataclass(frozen=True)
class Plan:
    """If `runs_along` memory, the lanes are on the last step, and else on the last axis."""

    nest: Nest
    lanes: Lanes | None
    runs_along: bool
    team: int
    threads: int

    @property
    def teams(self) -> int:
        return self.threads // self.team

    @property
    def groups(self) -> Size:
        """How many times a block must run, to cover the points."""
        return dims.ceil_div(extent_of(self.nest.axes), self.teams)

    @property
    def splits(self) -> int:
        """Among how many blocks the steps of a point are best split."""
        steps = typical(extent_of(self.nest.steps)) // self.team
        blocks = -(-parallelism(extent_of(self.nest.axes)) // self.teams)
        wanted = min(2 * BUSY_BLOCKS // blocks, steps // _STEPS_PER_SPLIT)
        return wanted if wanted >= 3 and not self.nest.is_ordered else 1


def plan_nest(nest: Nest, block: int | None = None) -> Plan:
    """Plan for a whole grid, or for the given number of threads in one `block`."""
    along = None if nest.is_ordered else _step_along_memory(nest)
    if along:
        nest = replace(nest, steps=tuple(sorted(nest.steps, key=lambda step: step is along)))
    nest, lanes = widened(nest, along_steps=along is not None)
    points, steps = parallelism(extent_of(nest.axes)), typical(extent_of(nest.steps))
    threads = block or THREADS
    idle = (block or _BUSY_THREADS) // points
    if nest.is_ordered or not nest.steps or (not along and steps <= _STEPS_AT_ONCE):
        team = 1
    elif along:
        team = power_of_two(min(steps, max(idle, WARP)), 1, threads)
    else:
        largest = threads // power_of_two(points, 1, _FEWEST_NEIGHBOURS)
        team = power_of_two(min(steps // _STEPS_PER_THREAD, idle), 1, largest)
    if block is None and team == 1:
        threads = power_of_two(points // BUSY_BLOCKS, THREADS // 2, THREADS)
    if block is None and isinstance(total := extent_of(nest.axes) * team, int):
        threads = power_of_two(total, WARP, threads)
    return Plan(nest, lanes, along is not None, team, threads)


def _step_along_memory(nest: Nest) -> Index | None:
    """Return the step that more loads are contiguous along than along the last axis."""
    offsets = offsets_of(nest.terms)

    def scattered(loop: Index) -> int:
        strides = (stride_along(offset, loop) for offset in offsets)
        return sum(loop not in nest.axes if s is None else typical(s) > 1 for s in strides)

    long = [step for step in nest.steps[::-1] if typical(step.extent) >= _FEWEST_NEIGHBOURS]
    best = min(long, key=scattered, default=None)
    return best if best and (not nest.axes or scattered(best) < scattered(nest.axes[-1])) else None


def write_grid(source: BlockSource, plan: Plan) -> None:
    group = dims.index("group", plan.groups)
    split = Split.of(group, plan.groups, plan.splits)
    source.open_grid(plan.threads, split.part, group)
    _write_group(source, plan, source.thread, group, split)


def write_together(source: BlockSource, nest: Nest, threads: int) -> None:
    """Have a warp, or the whole block, do all of a nest. A barrier must follow."""
    plan = plan_nest(nest, threads)
    group = dims.index("group", plan.groups)
    with source.borrowing(), source.loop(group):
        _write_group(source, plan, source.thread % threads, group, WHOLE)
        if plan.team > 1 and threads > WARP and plan.groups != 1:
            source.barrier()  # the next group posts its totals in the same place


def _write_group(source: BlockSource, plan: Plan, thread: Size, group: Size, split: Split) -> None:
    nest, team = plan.nest, plan.team
    spacing = 1 if plan.runs_along else plan.teams
    member = thread // spacing % team
    own_team = thread // team if plan.runs_along else thread % spacing
    point = source.let("point", group * plan.teams + own_team)
    points = extent_of(nest.axes)
    exists = [] if points % plan.teams == 0 else [(point, points)]
    own_lanes = None if plan.runs_along else plan.lanes
    source.locate(nest.axes, point)
    if op := nest.reduction:
        steps = extent_of(nest.steps) // (split.count * team)
        totals = TeamTotals(source, op, plan.lanes.count if plan.lanes else 1, steps=steps)
        with source.below(*exists), ExitStack() as stack:
            _open_steps(source, stack, nest.steps, split.part * team + member, split.count * team)
            totals.take_step(nest, ThreadEmitter(source, plan.lanes))
        totals.finish()
        if plan.lanes and plan.runs_along:
            totals = totals.of_all_lanes()
        totals.join(team, spacing)
        if split.count != 1:
            totals.join_splits(split, own_team, member, team, spacing)
    if not nest.running:
        with source.below(*exists, (member, 1)):
            ThreadEmitter(source, own_lanes).store(nest.stores)


def _open_steps(
    source: BlockSource, stack: ExitStack, steps: Sequence[Index], member: Size, team: Size
) -> None:
    if team == 1:
        for step in steps:
            stack.enter_context(source.loop(step.dim))
    else:
        position = stack.enter_context(
            source.in_turns("step", extent_of(tuple(steps)), member, team)
        )
        source.locate(steps, position)
