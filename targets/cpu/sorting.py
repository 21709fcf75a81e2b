"""The schedule of a sort: a heap in each row of the outputs holds the best keys so far.

Its top is the worst of them, so one comparison rejects a whole vector of later keys.
"""

from collections.abc import Sequence

from onnxc.codegen.expressions import Emitter, type_name
from onnxc.codegen.source import Source
from onnxc.ir import dims
from onnxc.ir.dims import Size
from onnxc.ir.dtypes import highest
from onnxc.ir.indexing import loop_variables, ravel
from onnxc.ir.machine import Machine
from onnxc.ir.primitives import Sort
from onnxc.ir.values import Value
from onnxc.targets.cpu.loops import Plan, open_loops

_CYCLES_TO_PLACE = 200

# Positions break ties, which makes the order stable.
_REPLACE_TOP = """\
hole, end = top, top + {size}
while 2 * hole - top + 1 < end:
    child = 2 * hole - top + 1
    other = minimum(child + 1, end - 1)
    is_later = ({keys}[other] == {keys}[child]) & ({positions}[child] < {positions}[other])
    child += lane(i64(({keys}[child] < {keys}[other]) | is_later), 0)
    if some(({keys}[child] < key) | (({keys}[child] == key) & ({positions}[child] < position))):
        break
    {keys}[hole] = {keys}[child]
    {positions}[hole] = {positions}[child]
    hole = child
{keys}[hole] = key
{positions}[hole] = position"""


def write_sort(
    source: Source, op: Sort, outputs: Sequence[Value], machine: Machine
) -> tuple[Size, Size]:
    """Return the number of tasks, and a guess at their cycles."""
    shape, dtype = outputs[0].shape, op.key.dtype
    row, step = dims.indices(shape[:-1]), dims.index("k0", op.extent)
    steps = loop_variables([step])
    plan = Plan(steps[0], machine.lanes(dtype), 0) if steps else Plan(None, 1, 0)
    keys, positions = (source.buffer(source.flatten.twin(output)) for output in outputs)
    count, extent = source.size(shape[-1]), source.size(op.extent)

    def replace_top(size: str) -> None:
        for line in _REPLACE_TOP.format(keys=keys, positions=positions, size=size).splitlines():
            source.line(line)

    with source.tasks(*row):
        source.line(f"top = {source.size(ravel((*row, 0), shape))}")
        with source.block(f"for hole in range(top, top + {count})"):
            source.line(f"{keys}[hole] = {type_name(dtype)}({highest(dtype)})")
            source.line(f"{positions}[hole] = i64({extent})")
        with open_loops(source, steps, plan, {}) as lanes:
            emitter, start = Emitter(source, lanes), source.size(step)
            source.line(f"offered = {emitter.spread(*emitter.values([source.flatten(op.key)]))}")
            with (
                source.block(f"if {start} < {count} or some(offered < {keys}[top])"),
                source.block(f"for part in range(minimum({plan.lanes}, {extent} - {start}))"),
            ):
                source.line(f"key, position = pick(offered, part), i64({start} + part)")
                with source.block(f"if {start} + part < {count} or some(key < {keys}[top])"):
                    replace_top(count)
        with source.block(f"for size in range({count} - 1, 0, -1)"):
            source.line(f"key, position = {keys}[top + size], {positions}[top + size]")
            source.line(f"{keys}[top + size] = {keys}[top]")
            source.line(f"{positions}[top + size] = {positions}[top]")
            replace_top("size")
    tasks = dims.product(shape[:-1]) * dims.minimum(shape[-1], 1)
    return tasks, tasks * (op.extent + shape[-1] * _CYCLES_TO_PLACE)
