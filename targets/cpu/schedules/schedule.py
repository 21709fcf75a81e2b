"""Write the kernel of a node, and any that must run before it."""

from collections.abc import Mapping
from dataclasses import replace

from onnxc.codegen.kernels.expressions import Emitter
from onnxc.codegen.kernels.kernel import Kernel
from onnxc.codegen.kernels.nests import Nest, Store, kernel_name, nest_of
from onnxc.codegen.kernels.source import Source
from onnxc.ir.expr import Const, Rewriter, load
from onnxc.ir.graph import Node
from onnxc.ir.primitives import Attention, Fused, Scatter, Sort, accumulator, incoming
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Size
from onnxc.ir.symbolic.indexing import loop_variables, own_offset, ravel, stride_along
from onnxc.ir.values import Value
from onnxc.targets.cpu.machine import Cpu
from onnxc.targets.cpu.schedules.attention import write_attention
from onnxc.targets.cpu.schedules.gemm.emitting import ProductWriter
from onnxc.targets.cpu.schedules.gemm.planning import plan_product
from onnxc.targets.cpu.schedules.loops import (
    Plan,
    cycles_of,
    open_loops,
    plan_nest,
    write_nest,
    write_tasks,
)
from onnxc.targets.cpu.schedules.rows import write_blocks, write_rows
from onnxc.targets.cpu.schedules.sorting import write_sort
from onnxc.targets.cpu.schedules.splitting import LONG_TASK, split_sum


def schedule(node: Node, overwrites: Mapping[Value, Value], machine: Cpu) -> Kernel:
    source = Source(node.outputs, overwrites)
    if isinstance(node.op, Scatter):
        return _scatter(source, node, node.op, machine)
    if isinstance(node.op, Sort):
        tasks, cycles = write_sort(source, node.op, node.outputs, machine)
    elif isinstance(node.op, Attention):
        tasks, cycles = write_attention(source, node.op, node.outputs, machine)
    elif isinstance(node.op, Fused) and node.op.kind == "rows":
        tasks, cycles = write_rows(source, node.op, machine)
    elif isinstance(node.op, Fused) and node.op.kind == "blocks":
        tasks, cycles = write_blocks(source, node.op, machine)
    else:
        nest = nest_of(node, source.flatten)
        whole = source.finish(kernel_name(node), *_nest(source, nest, machine))
        return _in_parts(source, nest, whole, machine) or whole
    return source.finish(kernel_name(node), tasks, cycles)


def _in_parts(source: Source, nest: Nest, whole: Kernel, machine: Cpu) -> Kernel | None:
    """Return the kernels of a split sum, if they would serve better than the `whole` one."""
    if (split := split_sum(nest, whole, source.flatten, machine)) is None:
        return None
    name, early, late = whole.function.name, source.sibling(split.partials), source.sibling()
    if split.plan:
        first = early.finish(name, write_tasks(early, split.parts, split.plan), whole.cycles)
    else:
        first = early.finish(name, *_nest(early, split.parts, machine))
    if first.needs != whole.needs:  # only slower microkernels can take the parts
        return None
    last = late.finish(name, *_nest(late, split.joining, machine))
    return replace(last, earlier=(first,), partials=split.partials)


def _nest(source: Source, nest: Nest, machine: Cpu) -> tuple[Size, Size]:
    if gemm := plan_product(nest, machine):
        return ProductWriter(source, gemm, machine).write_tasks(), gemm.cycles
    nest = nest.simplified().unrolled()
    plan = plan_nest(nest, machine)
    return write_tasks(source, nest, plan), cycles_of(nest, plan)


def _scatter(source: Source, node: Node, op: Scatter, machine: Cpu) -> Kernel:
    """Threads share the filling of a large output, in a kernel of its own."""
    flatten, shape, name = source.flatten, node.output.shape, kernel_name(node)
    initial = Store(flatten.twin(node.output), own_offset(shape), flatten(op.initial))
    fill = Nest(tuple(loop_variables(dims.indices(shape))), (initial,)).simplified()
    plan, earlier = plan_nest(fill, machine), []
    if dims.typical(cycles := cycles_of(fill, plan)) < LONG_TASK:
        write_nest(source, fill, plan)
    else:
        early = source.sibling()
        earlier.append(early.finish(name, write_tasks(early, fill, plan), cycles))
    _write_updates(source, op, node.output, machine)
    return replace(source.finish(name, 1, 0), earlier=tuple(earlier))


def _write_updates(source: Source, op: Scatter, output: Value, machine: Cpu) -> None:
    """The updates are ordered, so they are one task. Those to neighbours can go together."""
    flatten, shape = source.flatten, output.shape
    buffer = flatten.twin(output)
    target = flatten.size(ravel(op.target_indices, shape))
    operands = {
        accumulator(0, output.dtype): load(buffer, [target]),
        incoming(0, output.dtype): flatten(op.term),
    }
    update = Store(buffer, target, Rewriter(replaced=operands)(op.combine))
    steps, when = loop_variables(dims.indices(op.extents, "k")), flatten(op.when)
    plan = Plan(None, 1, 0)
    if steps and stride_along(target, steps[-1]) == 1 and steps[-1] not in when.variables:
        plan = Plan(steps[-1], machine.lanes(output.dtype), 0)
    with open_loops(source, steps, plan, {}) as lanes:
        is_always = isinstance(when, Const) and bool(when.value)
        [test] = Emitter(source).values([when])
        with source.scope() if is_always else source.block(f"if some({test})"):
            Emitter(source, lanes).store([update])
