"""The schedule of a sort: each row is a task, sorted in scratch memory or selected by a heap."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from onnxc.codegen.kernels.expressions import Emitter, Lanes
from onnxc.codegen.kernels.nests import Nest, Store
from onnxc.codegen.kernels.source import Source
from onnxc.ir.arithmetic import larger, smaller
from onnxc.ir.dtypes import INT64, highest, lowest
from onnxc.ir.expr import Rewriter, binding, const, load, scalar
from onnxc.ir.machine import Machine
from onnxc.ir.primitives import Reduce, Sort, accumulator, incoming
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Size
from onnxc.ir.symbolic.indexing import loop_variables, ravel
from onnxc.ir.values import Value
from onnxc.targets.cpu.schedules.loops import Plan, open_loops, plan_nest, write_nest

_CYCLES_TO_PLACE = 200
_SMALL_HEAP = 16
_MERGED_PER_BYTE = 16  # a row with fewer keys for each byte of one is merged, and not counted

# Positions break ties, which makes the order stable.
_REPLACE_TOP = """\
hole, end = top, top + {size}
while 2 * hole - top + 1 < end:
    child = 2 * hole - top + 1
    other = minimum(child + 1, end - 1)
    is_later = ({keys}[other] == {keys}[child]) & ({positions}[child] < {positions}[other])
    child += lane_of(i64(({keys}[child] < {keys}[other]) | is_later), 0)
    if some(({keys}[child] < key) | (({keys}[child] == key) & ({positions}[child] < position))):
        break
    {keys}[hole] = {keys}[child]
    {positions}[hole] = {positions}[child]
    hole = child
{keys}[hole] = key
{positions}[hole] = position"""

# In both sorts, the two halves of the scratch buffers take turns as `old` and `new`.
# Taking from the left on a tie is stable.
_MERGE = """\
run = 1
while run < {extent}:
    left = 0
    while left < {extent}:
        middle, end = minimum(left + run, {extent}), minimum(left + 2 * run, {extent})
        right = middle
        for slot in range(left, end):
            is_smaller = lane_of(i64({keys}[old + minimum(right, end - 1)] < {keys}[old + left]), 0)
            takes_right = choose(left == middle, 1, choose(right == end, 0, is_smaller))
            taken = old + choose(takes_right, right, left)
            {keys}[new + slot] = {keys}[taken]
            {positions}[new + slot] = {positions}[taken]
            left, right = left + 1 - takes_right, right + takes_right
        left = end
    old, new, run = new, old, 2 * run"""

# A radix sort, from the lowest byte. It passes over the bytes that all the keys share.
_COUNT = """\
varying = {keys}[0] ^ {keys}[0]
for slot in range({extent}):
    varying = varying | ({keys}[slot] ^ {keys}[0])
for shift in range(0, {bits}, 8):
    if ((lane_of(i64(varying), 0) >> shift) & 255) != 0:
        sign = choose(shift // ({bits} - 8), 128, 0)
        for digit in range(256):
            {places}[digit] = i64(0)
        for slot in range(old, old + {extent}):
            digit = ((lane_of(i64({keys}[slot]), 0) >> shift) & 255) ^ sign
            {places}[digit] = {places}[digit] + 1
        place = new
        for digit in range(256):
            following = place + lane_of({places}[digit], 0)
            {places}[digit] = i64(place)
            place = following
        for slot in range(old, old + {extent}):
            digit = ((lane_of(i64({keys}[slot]), 0) >> shift) & 255) ^ sign
            place = lane_of({places}[digit], 0)
            {places}[digit] = i64(place + 1)
            {keys}[place] = {keys}[slot]
            {positions}[place] = {positions}[slot]
        old, new = new, old"""


def write_sort(
    source: Source, op: Sort, outputs: Sequence[Value], machine: Machine
) -> tuple[Size, Size]:
    """Return the number of tasks, and a guess at their cycles."""
    *rows, count = outputs[0].shape
    keys, positions = (source.buffer(source.flatten.twin(output)) for output in outputs)
    write = _select if _is_few(count, op.extent) else _sort
    row = dims.indices(rows)
    with source.tasks(*row):
        source.line(f"top = {source.size(ravel((*row, 0), outputs[0].shape))}")
        write(source, op, machine, keys, positions, count)
    tasks = dims.product(rows) * dims.minimum(count, 1)
    return tasks, tasks * (op.extent + count * _CYCLES_TO_PLACE)


def _is_few(count: Size, extent: Size) -> bool:
    """Return whether a heap is likely to beat sorting the whole row."""
    if isinstance(count, int) and isinstance(extent, int):
        return count <= max(_SMALL_HEAP, extent // _SMALL_HEAP)
    return count != extent


@contextmanager
def _steps(source: Source, op: Sort, machine: Machine) -> Iterator[tuple[Size, Lanes | None]]:
    step = dims.index("k0", op.extent)
    loops = loop_variables([step])
    plan = Plan(loops[0], machine.lanes(op.key.dtype), 0) if loops else Plan(None, 1, 0)
    with open_loops(source, loops, plan, {}) as lanes:
        yield step, lanes


def _named(source: Source, stem: str, size: Size) -> str:
    return str(size) if isinstance(size, int) else source.assign(stem, source.size(size))


def _paste(source: Source, template: str, **names: str) -> None:
    for line in template.format(**names).splitlines():
        source.line(line)


def _sort(
    source: Source, op: Sort, machine: Machine, keys: str, positions: str, count: Size
) -> None:
    buffers = [source.scratch("spare", dtype, 2 * op.extent) for dtype in (op.key.dtype, INT64)]
    with _steps(source, op, machine) as (step, lanes):
        values = source.flatten(op.key), scalar(step)
        Emitter(source, lanes).store([Store(b, step, value) for b, value in zip(buffers, values)])
    spare_keys, spare_positions = map(source.buffer, buffers)
    extent, longest = _named(source, "extent", op.extent), _MERGED_PER_BYTE * op.key.dtype.itemsize
    names = {"keys": spare_keys, "positions": spare_positions, "extent": extent}
    _paste(source, "old = 0\nnew = {extent}", **names)
    if not dims.at_most(longest, op.extent):
        with source.block(f"if {extent} < {longest}"):
            _paste(source, _MERGE, **names)
    if not dims.at_most(op.extent, longest - 1):
        places = source.buffer(source.scratch("places", INT64, 256))
        with source.block(f"if {extent} >= {longest}"):
            _paste(source, _COUNT, places=places, bits=str(8 * op.key.dtype.itemsize), **names)
    with source.block(f"for slot in range({source.size(count)})"):
        source.line(f"{keys}[top + slot] = {spare_keys}[old + slot]")
        source.line(f"{positions}[top + slot] = {spare_positions}[old + slot]")


def _bound(source: Source, op: Sort, machine: Machine, count: Size) -> str:
    """Return a key that `count` others reach: the worst of the best of at least as many groups."""
    dtype = op.key.dtype
    groups = dims.clamp(dims.round_up(count, machine.lanes(dtype)), 1, dims.maximum(op.extent, 1))
    group, turn = dims.index("group", groups), dims.index("turn", op.extent // groups)
    bests, worst = source.scratch("bests", dtype, groups), source.scratch("worst", dtype, 1)
    step = dims.index("k0", op.extent)
    key = Rewriter(binding([step], [turn * groups + group]))(source.flatten(op.key))
    total, other = accumulator(0, dtype), incoming(0, dtype)
    least = Reduce((), (key,), (const(highest(dtype), dtype),), (smaller(total, other),))
    most = Reduce(
        (), (load(bests, [group]),), (const(lowest(dtype), dtype),), (larger(total, other),)
    )
    across, along = (tuple(loop_variables([loop])) for loop in (group, turn))
    for nest in (
        Nest(across, (Store(bests, group, total),), along, least),
        Nest((), (Store(worst, 0, total),), across, most),
    ):
        write_nest(source, nest, plan_nest(nest, machine))
    return f"{source.buffer(worst)}[0]"


def _select(
    source: Source, op: Sort, machine: Machine, keys: str, positions: str, wanted: Size
) -> None:
    """The heap's top is the worst key so far, so one comparison rejects a vector of others."""
    extent, dtype = _named(source, "extent", op.extent), op.key.dtype
    bound, count = _bound(source, op, machine, wanted), _named(source, "count", wanted)
    with source.block(f"for hole in range(top, top + {count})"):
        source.line(f"{keys}[hole] = minimum({bound}, {highest(dtype) - 1}) + 1")
        source.line(f"{positions}[hole] = i64({extent})")
    with _steps(source, op, machine) as (step, lanes):
        emitter, start, width = (
            Emitter(source, lanes),
            source.size(step),
            lanes.count if lanes else 1,
        )
        source.line(f"offered = {emitter.spread(*emitter.values([source.flatten(op.key)]))}")
        with (
            source.block(f"if {start} < {count} or some(offered < {keys}[top])"),
            source.block(f"for part in range(minimum({width}, {extent} - {start}))"),
        ):
            source.line(f"key, position = pick(offered, part), i64({start} + part)")
            with source.block(f"if {start} + part < {count} or some(key < {keys}[top])"):
                _paste(source, _REPLACE_TOP, keys=keys, positions=positions, size=count)
    with source.block(f"for size in range({count} - 1, 0, -1)"):
        source.line(f"key, position = {keys}[top + size], {positions}[top + size]")
        source.line(f"{keys}[top + size] = {keys}[top]")
        source.line(f"{positions}[top + size] = {positions}[top]")
        _paste(source, _REPLACE_TOP, keys=keys, positions=positions, size="size")
