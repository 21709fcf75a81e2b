"""The schedule of maps, reductions and scans: choose one loop to vectorize, and write the nest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import permutations

from onnxc.codegen.kernels.expressions import Emitter, Lanes
from onnxc.codegen.kernels.nests import Nest, extent_of
from onnxc.codegen.kernels.source import Source
from onnxc.codegen.kernels.totals import Totals
from onnxc.ir.dtypes import FLOAT32
from onnxc.ir.evaluation.scalar_ops import TRANSCENDENTAL
from onnxc.ir.expr import Apply, Expr, Load, Rewriter, load, lookups_in, subexpressions
from onnxc.ir.machine import Machine
from onnxc.ir.primitives import Reduce, accumulator, incoming
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Size, typical
from onnxc.ir.symbolic.indexing import stride_along
from onnxc.ir.values import Value
from onnxc.targets.cpu.schedules.peeling import pieces_of

_TASK_ELEMENTS = 2048  # enough that finding a task's indices costs nothing
# Beside more, compiling twice costs much, and a mask little unless it spans many registers.
_MOST_OPERATIONS_TO_REPEAT = 24

Ranges = Mapping[Index, tuple[Size, Size]]


@dataclass(frozen=True)
class Plan:
    """`lanes` steps of the loop `along` run at once. `cycles` is a guess, for 64 points.

    Loads that are contiguous `across` it are fetched in squares, and transposed in registers.
    If `pieces` replace the innermost loop, they share the next one, which the plan is then `along`.
    Beside each vector, the places in `ahead` are prefetched.
    """

    along: Index | None
    lanes: int
    cycles: int
    across: Index | None = None
    splits_tail: bool = False
    pieces: tuple[tuple[Nest, Plan], ...] = ()
    ahead: tuple[tuple[Value, Size], ...] = ()

    def step(self, loop: Index) -> int:
        return self.lanes if loop is self.along or loop is self.across else 1


def plan_nest(nest: Nest, machine: Machine) -> Plan:
    plans = [_plan_whole(nest, machine)]
    if pieces := _pieces_worth_writing(nest):
        plans.append(_plan_pieces(nest, pieces, machine))
    return min(plans, key=lambda plan: plan.cycles)


def _plan_whole(nest: Nest, machine: Machine) -> Plan:
    candidates = (*nest.axes[::-1], *(() if nest.is_ordered else nest.steps[::-1]))
    plans = [_plan(nest, along, machine) for along in (*candidates, None)]
    for along, across in permutations(() if nest.fold else nest.axes[::-1], 2):
        if _crosswise(nest, along, across):
            plans.append(_plan(nest, along, machine, across))
    return min(plans, key=lambda plan: plan.cycles)


def _pieces_worth_writing(nest: Nest) -> list[Nest]:
    """Every piece repeats the work that no guard chooses."""
    pieces = pieces_of(nest)
    repeated = sum(_operations(piece.values) for piece in pieces)
    is_brief = pieces and repeated <= _operations(nest.values) + _MOST_OPERATIONS_TO_REPEAT
    return pieces if is_brief else []


def _plan_pieces(nest: Nest, pieces: Sequence[Nest], machine: Machine) -> Plan:
    shared = nest.axes[-2] if len(nest.axes) > 1 else None
    planned = tuple((piece, _plan_whole(piece, machine)) for piece in pieces)
    cycles = sum(typical(extent_of(piece.axes)) * plan.cycles for piece, plan in planned)
    lanes = max(plan.step(shared) for _, plan in planned) if shared else 1
    points = max(typical(extent_of(nest.axes[-2:])), 1)
    return Plan(shared, lanes, max(cycles // points, 1), pieces=planned)


def _crosswise(nest: Nest, along: Index, across: Index) -> list[Load]:
    """Return the unconditional loads that have a stride along one loop, and none across it."""
    parts = subexpressions(*nest.values)
    guarded = {a for e in parts if isinstance(e, Apply) and e.op == "guard" for a in e.loads}
    return [
        access
        for access in parts
        if isinstance(access, Load) and access not in guarded and not lookups_in(*access.indices)
        if stride_along(access.indices[0], across) == 1
        if (stride := stride_along(access.indices[0], along)) is not None and typical(stride) > 2
    ]


def _plan(nest: Nest, along: Index | None, machine: Machine, across: Index | None = None) -> Plan:
    native = machine.lanes(FLOAT32)
    steps = 1 if nest.running else max(typical(extent_of(nest.steps)), 1)
    each_step = (*nest.terms, *(rider.value for rider in nest.riders))
    inner = [*_offsets(each_step), *(rider.offset for rider in nest.riders)]
    outer = [*_offsets(nest.values), *(store.offset for store in nest.stores)]
    work = _operations(each_step), _operations(nest.values)
    if along is None:
        return Plan(None, 1, 64 * (work[0] + len(inner)) + 64 * (work[1] + len(outer)) // steps)

    staged = _offsets(_crosswise(nest, along, across)) if across else []

    def cost(offset: Size) -> float:
        if across and offset in staged:
            return native / 3 * max(native / max(typical(across.extent), 1), 1)
        if (stride := stride_along(offset, along)) is None:
            hops = max((atom.position.hops for atom in lookups_in(offset)), default=0)
            return 3 * native * (hops + 1)  # each hop takes the vector apart again
        return {0: 1, 1: 1, 2: 3}.get(typical(stride), native)

    extent = max(typical(along.extent), 1)
    scattered = sum(cost(store.offset) for store in nest.stores if cost(store.offset) >= native)
    is_regular = all(cost(offset) == 1 for offset in (*inner, *outer))
    # Several registers at once hide the latency of an accumulator, and share index arithmetic.
    is_brief = sum(work) <= _MOST_OPERATIONS_TO_REPEAT
    has_room = sum(work) < 12 or (is_brief and len(nest.stores) == 1)
    widest = native * (1 if not is_regular else 4 if nest.fold or has_room else 2)
    lanes = native if across else _lane_count(along.extent, native, widest)
    # A dynamic axis that nothing is dense along is likely a batch, and that is often of one.
    is_dense = any(stride_along(offset, along) in (1, 2) for offset in (*inner, *outer))
    waste = -(-extent // native) * 64 / extent if is_dense or isinstance(along.extent, int) else 32
    cycles = (work[0] + sum(map(cost, inner))) * waste
    if along in nest.steps:  # the lanes must be combined, and the rest is scalar
        cycles += 64 * (work[1] + len(outer) + (8 if _simple_ops(nest) else 4 * native)) / steps
    else:
        cycles += (work[1] + sum(map(cost, outer)) + 2 * scattered) * waste / steps
    has_tail = along.extent % lanes != 0 and extent >= 2 * lanes
    splits_tail = has_tail and not across and (is_brief or lanes > 2 * native)
    return Plan(along, lanes, max(round(cycles), 1), across, splits_tail)


def _lane_count(extent: Size, native: int, widest: int) -> int:
    if isinstance(extent, int) and extent <= native:
        return max(1 << (extent - 1).bit_length(), 2)
    for lanes in range(widest, native, -native):
        is_long = extent > 5 * lanes if isinstance(extent, int) else lanes == 2 * native
        if lanes.bit_count() == 1 and (extent % lanes == 0 or is_long):
            return lanes
    return native


def _offsets(exprs: Sequence[Expr]) -> list[Size]:
    return [access.indices[0] for access in dict.fromkeys(a for e in exprs for a in e.loads)]


def _operations(exprs: Sequence[Expr]) -> int:
    ops = (expr.op for expr in subexpressions(*exprs) if isinstance(expr, Apply))
    return sum(12 if op in TRANSCENDENTAL else 6 if op in ("div", "sqrt") else 1 for op in ops)


def _simple_ops(nest: Nest) -> list[str]:
    """Return the one operation that each total is combined with, if all are that simple."""
    assert nest.reduction
    ops = [
        x.op
        for n, x in enumerate(nest.reduction.combine)
        if isinstance(x, Apply) and x.operands == (accumulator(n, x.dtype), incoming(n, x.dtype))
    ]
    return ops if len(ops) == len(nest.reduction.combine) else []


def cycles_of(nest: Nest, plan: Plan) -> Size:
    return extent_of(nest.axes) * dims.maximum(extent_of(nest.steps), 1) * plan.cycles // 64


def write_tasks(source: Source, nest: Nest, plan: Plan) -> Size:
    """Write the nest with its outer loops as tasks, and return how many there are."""
    axes = _own_axes(nest, plan)
    if not axes:
        write_nest(source, nest, plan)
        return 1
    cut, inner = len(axes) - 1, max(typical(extent_of(nest.steps)), 1) * len(nest.stores)
    inner *= typical(nest.axes[-1].extent) if plan.pieces else 1
    while cut and (
        inner * typical(axes[cut].extent) <= _TASK_ELEMENTS or plan.across in axes[:cut]
    ):
        inner, cut = inner * max(typical(axes[cut].extent), 1), cut - 1
    outer, blocked = axes[:cut], axes[cut]
    length = dims.round_up(-(-_TASK_ELEMENTS // inner), plan.step(blocked))
    if length == 1:
        with source.tasks(*(axis.dim for axis in axes[: cut + 1])):
            _write(source, nest, plan, axes[cut + 1 :], {})
        return extent_of(axes[: cut + 1])
    blocks = dims.ceil_div(blocked.extent, length)
    block = dims.index("block", blocks)
    with source.tasks(*(axis.dim for axis in outer), block):
        span = block * length, dims.minimum(block * length + length, blocked.extent)
        _write(source, nest, plan, axes[cut:], {blocked: span})
    return extent_of(outer) * blocks


def write_nest(source: Source, nest: Nest, plan: Plan) -> None:
    _write(source, nest, plan, _own_axes(nest, plan), {})


def _own_axes(nest: Nest, plan: Plan) -> tuple[Index, ...]:
    """Return the loops that are not left to pieces, in the order that they nest."""
    return _innermost(nest.axes[:-1] if plan.pieces else nest.axes, plan)


def _innermost(loops: tuple[Index, ...], plan: Plan) -> tuple[Index, ...]:
    return tuple(sorted(loops, key=lambda loop: (loop is plan.along, loop is plan.across)))


@contextmanager
def open_loops(
    source: Source, loops: Sequence[Index], plan: Plan, ranges: Ranges, lanes: Lanes | None = None
) -> Iterator[Lanes | None]:
    with ExitStack() as stack:
        stack.enter_context(source.scope())
        for loop in loops:
            start, stop = ranges.get(loop, (0, loop.extent))
            if plan.step(loop) == 1:
                stack.enter_context(source.loop(loop.dim, *([] if start == 0 else [start]), stop))
                continue
            stack.enter_context(source.loop(loop.dim, start, stop, plan.lanes))
            if loop is plan.along:
                lanes = Lanes(loop, plan.lanes, _mask(source, loop, plan.lanes))
        yield lanes


def _each_part(
    source: Source, loops: Sequence[Index], plan: Plan, ranges: Ranges, lanes: Lanes | None = None
) -> Iterator[Lanes | None]:
    """Like `open_loops`, but a long vector loop comes twice, so that only its tail has a mask."""
    last = loops[-1] if loops else None
    if last is None or last is not plan.along or not plan.splits_tail:
        with open_loops(source, loops, plan, ranges, lanes) as opened:
            yield opened
        return
    start, stop = ranges.get(last, (0, last.extent))
    with open_loops(source, loops[:-1], plan, ranges):
        tail = stop // plan.lanes * plan.lanes
        with source.loop(last.dim, start, tail, plan.lanes):
            yield Lanes(last, plan.lanes)
        with source.block(f"if {source.size(tail)} < {source.size(stop)}"):
            source.define(last, tail)
            yield Lanes(last, plan.lanes, _mask(source, last, plan.lanes))


def _can_overlap(source: Source, nest: Nest, plan: Plan, ranges: Ranges) -> bool:
    """Return whether the vector loop has a tail, and doing a few points twice would be harmless."""
    loop = plan.along
    if loop is None or loop not in nest.axes or loop in ranges or plan.across or nest.running:
        return False
    if (
        not isinstance(loop.extent, int)
        or loop.extent < plan.lanes
        or loop.extent % plan.lanes == 0
    ):
        return False
    read = {source.buffer(a.source) for expr in (*nest.terms, *nest.values) for a in expr.loads}
    return read.isdisjoint(source.buffer(store.buffer) for store in nest.stores)


def _overlapping(
    source: Source, loops: Sequence[Index], plan: Plan, ranges: Ranges
) -> Iterator[Lanes]:
    """Like `open_loops`, but the last vector moves back to end with the loop, and needs no mask."""
    *outer, last = loops
    start = Index("start", last.extent)
    with (
        open_loops(source, outer, plan, ranges),
        source.loop(start.dim, 0, last.extent, plan.lanes),
    ):
        source.define(last, dims.minimum(start.dim, last.extent - plan.lanes))
        yield Lanes(last, plan.lanes)


def _mask(source: Source, loop: Index, lanes: int) -> str | None:
    if loop.extent % lanes == 0:
        return None
    return source.assign("live", f"first_lanes({source.size(loop.extent - loop.dim)}, {lanes})")


def _write_square(source: Source, nest: Nest, across: Index, lanes: Lanes) -> None:
    along, count = lanes.variable, lanes.count

    def left(loop: Index) -> Size:
        return count if loop.extent % count == 0 else dims.minimum(loop.extent - loop.dim, count)

    corner, columns = source.let("corner", along.dim), _mask(source, across, count) or count
    line = Index("line", source.let("lines", left(across)))
    squares: dict[Expr, Expr] = {}
    for access in _crosswise(nest, along, across):
        square, [offset] = source.scratch("square", access.dtype, count * count), access.indices
        stride = stride_along(offset, along)
        assert stride is not None
        sizes = map(source.size, (offset, stride, left(along)))
        buffers = map(source.buffer, (square, access.source))
        source.line(f"transpose({', '.join([*buffers, *sizes])}, {columns})")
        squares[access] = load(square, [line.dim * count + along.dim - corner])
    with source.loop(line.dim):
        rewrite = Rewriter({across: across.dim + line.dim}, replaced=squares)
        Emitter(source, lanes).store(nest.rewritten(rewrite).stores)


def _write(source: Source, nest: Nest, plan: Plan, axes: Sequence[Index], ranges: Ranges) -> None:
    if plan.pieces:
        with open_loops(source, axes[:-1], plan, ranges):
            for piece, own in plan.pieces:
                # The shared loop is open already if each of its steps is a task.
                loops = [x for x in _own_axes(piece, own) if axes or x is not plan.along]
                _write(source, piece, own, loops, ranges)
        return
    parts = _overlapping if _can_overlap(source, nest, plan, ranges) else _each_part
    for lanes in parts(source, axes, plan, ranges):
        _prefetch(source, plan, axes)
        if reduction := nest.reduction:
            _accumulate(source, nest, reduction, plan, lanes)
        if plan.across and lanes:
            _write_square(source, nest, plan.across, lanes)
        elif not nest.running:
            Emitter(source, lanes).store(nest.stores)


def _prefetch(source: Source, plan: Plan, opened: Sequence[Index]) -> None:
    for buffer, offset in plan.ahead if plan.along in opened else ():
        source.line(f"prefetch({source.buffer(buffer)}, {source.size(offset)})")


def _accumulate(source: Source, nest: Nest, op: Reduce, plan: Plan, outer: Lanes | None) -> None:
    is_split = plan.along in nest.steps  # each lane then has a part of the same total
    steps = extent_of(nest.steps) // (plan.lanes if is_split else 1)
    totals = Totals(source, op, plan.lanes, "part" if is_split else "total", steps)
    for lanes in _each_part(source, _innermost(nest.steps, plan), plan, {}, outer):
        _prefetch(source, plan, nest.steps)
        totals.take_step(nest, Emitter(source, lanes), lanes.mask if lanes and is_split else None)
    totals.finish()
    if is_split and (simple := _simple_ops(nest)):
        for number, (name, parts, term) in enumerate(zip(simple, totals.names, op.terms)):
            total = source.assign("total", f"fold_{name}({parts})")
            source.remember(accumulator(number, term.dtype), total)
    elif is_split:
        whole = Totals(source, op)
        with source.block(f"for part in range({plan.lanes})"):
            whole.add([f"pick({part}, part)" for part in totals.names])
