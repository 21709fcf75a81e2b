"""The schedule of nodes that are fused by rows. What only they read stays in scratch memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from onnxc.codegen.kernels.nests import Homes, Nest, extent_of, nest_of, operations, relocated
from onnxc.codegen.kernels.source import Source
from onnxc.ir.dtypes import FLOAT32
from onnxc.ir.expr import Apply, Load, Rewriter, binding
from onnxc.ir.graph import Node
from onnxc.ir.patterns import is_weight, members, row_axes, sharing_rows
from onnxc.ir.primitives import Contract, Fused
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Size
from onnxc.ir.symbolic.indexing import loop_variables, stride_along, unravel
from onnxc.ir.symbolic.polynomial import variables_of
from onnxc.ir.values import Value
from onnxc.targets.cpu.machine import Cpu
from onnxc.targets.cpu.schedules.gemm.emitting import ProductWriter
from onnxc.targets.cpu.schedules.gemm.planning import block_size, plan_product
from onnxc.targets.cpu.schedules.lookahead import Span, fetching
from onnxc.targets.cpu.schedules.loops import Plan, cycles_of, plan_nest, write_nest

_SHORTEST_BLOCK = 24  # fewer rows could not prefetch all of a panel from beyond the cache
_TALLEST_BLOCK = 96
_MOST_ABREAST = 8
_FIRST_CACHE_BYTES = 16 << 10


def write_rows(source: Source, op: Fused, machine: Cpu) -> tuple[Size, Size]:
    """A task takes a few rows through all the nodes. Return the tasks' number, and their cycles."""
    size = 1 if op.rows == 1 else _abreast(op.body.producers, op.rows, machine)
    blocks = dims.ceil_div(op.rows, size)
    number = dims.index("block", blocks)
    with source.tasks(number):
        top = source.let("top", number * size)
        count = 1 if size == 1 else source.let("count", dims.minimum(size, op.rows - top))
        row, homes = (
            dims.index("row", count),
            _housed(source, _inner_values(op), op.rows, top, size),
        )
        place = Index("place", op.rows)
        nests = (_at_row(source, node, op.rows, place.dim) for node in op.body)
        moved = [relocated(nest.rewritten(Rewriter({place: top + row})), homes) for nest in nests]
        spans = _coming_rows(source, op, top + row, size, machine)
        return blocks, op.rows * _write_in_turn(source, moved, row, machine, spans)


def _coming_rows(source: Source, op: Fused, row: Size, block: Size, machine: Cpu) -> list[Span]:
    """Return a row of each large output, and the row of each large input a block later."""
    made = op.body.producers
    read = dict.fromkeys(value for node in op.body for value in node.inputs if value not in made)
    spans = []
    for value in (*read, *op.body.outputs):
        is_large = dims.typical(value.nbytes) > machine.cache_bytes
        if is_large and op.rows != 1 and row_axes(value.shape, op.rows) is not None:
            length = _row_size(value, op.rows)
            start = (row if value in made else row + block) * length
            spans.append(Span(source.flatten.twin(value), start, length))
    return spans


def write_blocks(source: Source, op: Fused, machine: Cpu) -> tuple[Size, Size]:
    """A task takes a block of rows through all the nodes, so that products can use tiles."""
    runs = [list(run) for _, run in groupby(op.body, lambda node: _contracts(node) and node)]
    lasting = [
        value
        for value in _inner_values(op)
        if not any({op.body.producers[value], *op.body.readers(value)} <= set(run) for run in runs)
    ]
    length = sharing_rows([member for node in op.body for member in members(node)], op.rows)
    groups = op.rows // length
    size = _block_size(op, lasting, length, groups, machine)
    blocks = dims.ceil_div(length, size)
    group, number = dims.index("group", groups), dims.index("block", blocks)
    cycles: Size = 0
    with source.tasks(group, number):
        top = source.let("top", number * size)
        row = Index("row", source.let("count", dims.minimum(size, length - top)))
        heirs = _heirs(op, runs, lasting)
        owners = [value for value in lasting if value not in heirs]
        homes = _housed(source, owners, op.rows, group * length + top, size)
        for heir, old in heirs.items():
            homes[source.flatten.twin(heir)] = homes[source.flatten.twin(old)]
        place = Index("place", length)  # unlike top + row, it is known to stay in its group

        def placed(node: Node, at: Size) -> Nest:
            nest = _at_row(source, node, op.rows, group * length + place.dim)
            return relocated(nest.rewritten(Rewriter({place: top + at})), homes)

        for run in runs:
            head = placed(run[0], row.dim)
            whole = replace(head, axes=(row, *head.axes))
            gemm = plan_product(whole, machine)
            if gemm and not variables_of(row.extent) & variables_of(gemm.product.column.extent):
                product = gemm.product
                # The product may have rows of its own within each of the block's.
                most, rows = (
                    Rewriter(binding([row.extent], [count])).size(extent_of(product.rows))
                    for count in (size, length)
                )
                ProductWriter(source, gemm, machine).write_block(most, rows, group)
                cycles += extent_of(head.axes) * extent_of(whole.steps) // product.tile.lanes
                continue
            made = [value for node in run for value in node.outputs]
            abreast, start = _abreast(made, op.rows, machine), Index("start", row.extent)
            with source.loop(start.dim, 0, row.extent, abreast):
                count = source.let("few", dims.minimum(abreast, row.extent - start.dim))
                brief = [v for v in made if v not in lasting and v not in op.body.outputs]
                homes |= _housed(source, brief, op.rows, group * length + top + start.dim, abreast)
                few = dims.index("row", count)
                nests = [placed(node, start.dim + few) for node in run]
                cycles += _write_in_turn(source, nests, few, machine)
    return groups * blocks, op.rows * cycles


def _housed(source: Source, values: Iterable[Value], rows: Size, top: Size, count: Size) -> Homes:
    """Give each value scratch memory for `count` of its `rows`, from `top` on."""
    homes = Homes()
    for value in values:
        width = _row_size(value, rows)
        kept = source.scratch("kept", value.dtype, width * count)
        homes[source.flatten.twin(value)] = kept, top * width
    return homes


def _heirs(op: Fused, runs: Sequence[list[Node]], lasting: Sequence[Value]) -> dict[Value, Value]:
    """Within a run, a row can take the place of one that the nodes before it are done with."""
    heirs: dict[Value, Value] = {}
    for run in runs:
        spare: list[Value] = []
        for node in run:
            for value in (value for value in node.outputs if value in lasting):
                alike = (v for v in spare if (v.dtype, v.size) == (value.dtype, value.size))
                if old := next(alike, None):
                    spare.remove(old)
                    heirs[value] = old
            spare += (v for v in node.inputs if v in lasting and op.body.readers(v)[-1] is node)
    return heirs


def _contracts(node: Node) -> bool:
    return isinstance(members(node)[0].op, Contract)


def _multiplies_activations(node: Node) -> bool:
    """A block's weights always fit the cache, but the keys of a long sequence may not."""
    op = members(node)[0].op
    return isinstance(op, Contract) and not is_weight(op.right)


def _block_size(
    op: Fused, lasting: Sequence[Value], length: Size, groups: Size, machine: Cpu
) -> Size:
    """Whole tiles of every product: few enough to leave room for panels that fit the cache."""
    unit = math.lcm(*(_tile_height(members(node)[0], machine) for node in op.body))
    row_bytes = sum(_row_size(value, op.rows) * value.dtype.itemsize for value in lasting)
    fitting = machine.cache_bytes // 4 // (row_bytes * unit + 1)
    least = -(-_SHORTEST_BLOCK // unit) if any(map(_multiplies_activations, op.body)) else 1
    units = dims.maximum(dims.minimum(fitting, _TALLEST_BLOCK // unit), least)
    return block_size(length, units * unit, unit, groups)


def _tile_height(node: Node, machine: Cpu) -> int:
    if not isinstance(node.op, Contract):
        return 1
    op, axes = node.op, loop_variables(dims.indices(node.output.shape))
    if not axes:
        return 1
    rows, steps = extent_of(tuple(axes[:-1])), loop_variables(dims.indices(op.extents, "k"))
    return machine.microkernel(op.left, op.right, axes[-1], rows, steps).height


def _inner_values(op: Fused) -> list[Value]:
    return [value for value in op.body.producers if value not in op.body.outputs]


def _row_size(value: Value, rows: Size) -> Size:
    return dims.product(value.shape[row_axes(value.shape, rows) :])


def _at_row(source: Source, node: Node, rows: Size, row: Size) -> Nest:
    shape = members(node)[0].outputs[0].shape
    leading = shape[: row_axes(shape, rows)]
    return nest_of(node, source.flatten).fixing(
        binding(dims.indices(leading), unravel(row, leading))
    )


def _write_in_turn(
    source: Source, nests: Sequence[Nest], row: Size, machine: Cpu, spans: Sequence[Span] = ()
) -> Size:
    """Take each nest through all the values of `row`, and return the cycles for one of them.

    The busiest nest prefetches the `spans`.
    """
    joined: list[Nest] = []
    for nest in (nest.simplified().unrolled() for nest in nests):
        both = nest.carrying(joined[-1]) if joined else None
        joined[len(joined) - bool(both) :] = [both or nest]
    plans = [plan_nest(nest, machine) for nest in joined]
    costs = list(map(cycles_of, joined, plans))
    if spans:
        busiest = max(range(len(costs)), key=lambda n: dims.typical(costs[n]))
        plans[busiest] = fetching(spans, joined[busiest], plans[busiest])
    for nest, plan in zip(joined, plans):
        source.comment(f"for each row: {_purpose(nest)}")
        if across := _transposed_rows(nest, plan, row, machine):
            whole = replace(nest, axes=(across, *nest.axes))
            write_nest(source, whole, replace(plan, across=across, splits_tail=False))
            continue
        with source.loop(row):
            write_nest(source, nest, plan)
    return sum(cost + 10 for cost in costs)


def _transposed_rows(nest: Nest, plan: Plan, row: Size, machine: Cpu) -> Index | None:
    """Return the loop over a copy's rows, if they lie side by side, so that squares suit them."""
    if nest.fold or not isinstance(access := nest.values[0], Load):
        return None
    if plan.across or plan.pieces or plan.lanes != machine.lanes(FLOAT32):
        return None
    loops = loop_variables([row])
    return loops[0] if loops and stride_along(access.indices[0], loops[0]) == 1 else None


def _purpose(nest: Nest) -> str:
    if not nest.reduction:
        return ", ".join(operations(*nest.values)) or "copy"
    return f"reduce by {', '.join(x.op for x in nest.reduction.combine if isinstance(x, Apply))}"


def _abreast(values: Iterable[Value], rows: Size, machine: Cpu) -> Size:
    """Return how many rows go through each node before the next.

    A short row's nodes each wait for the one before, and other rows can fill that time.
    """
    row_bytes = sum(_row_size(value, rows) * value.dtype.itemsize for value in values)
    return dims.clamp(_FIRST_CACHE_BYTES // (row_bytes + 1), 1, _MOST_ABREAST)
