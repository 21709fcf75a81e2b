"""Write the kernels of a node."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from onnxc.codegen.kernels.kernel import Kernel
from onnxc.codegen.kernels.nests import Nest, Store, extent_of, kernel_name, nest_of
from onnxc.ir.graph import Node
from onnxc.ir.primitives import Fused, Scatter, Sort, WholeAttention
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Size
from onnxc.ir.symbolic.indexing import Flattener, loop_variables, own_offset
from onnxc.ir.values import Value
from onnxc.targets.cuda.arch import Arch
from onnxc.targets.cuda.schedules.attention.planning import Heads
from onnxc.targets.cuda.schedules.attention.stages import attention_stages
from onnxc.targets.cuda.schedules.gemm.emitting import write_product
from onnxc.targets.cuda.schedules.gemm.matching import FEW_ROWS, as_product, by_alignment
from onnxc.targets.cuda.schedules.gemm.planning import Problem, problems
from onnxc.targets.cuda.schedules.gemm.plans import Plan
from onnxc.targets.cuda.schedules.loops import plan_nest, write_grid
from onnxc.targets.cuda.schedules.rows import Rows
from onnxc.targets.cuda.schedules.scans import needs_a_block, write_scan
from onnxc.targets.cuda.schedules.scatters import Updates
from onnxc.targets.cuda.schedules.sorting import write_sort
from onnxc.targets.cuda.schedules.source import BlockSource

Stage = Callable[[BlockSource], None]
Alternatives = Iterator[tuple[list[Stage], Size]]
Chooser = Callable[[Problem, Callable[[Plan], Kernel]], Plan]  # it may ask for any plan's kernel


def by_estimate(problem: Problem, kernel_of: Callable[[Plan], Kernel]) -> Plan:
    return problem.ranked[0]


def schedule(
    node: Node, overwrites: Mapping[Value, Value], arch: Arch, choose: Chooser = by_estimate
) -> Kernel:
    flatten, name = Flattener(), kernel_name(node)

    def written(write: Stage, when: Size = 1) -> Kernel:
        source = BlockSource(node.outputs, overwrites, flatten)
        write(source)
        return source.launch(name, when)

    def tiled(problem: Problem) -> Stage:
        def stage(plan: Plan) -> Stage:
            return partial(write_product, product=problem.product, plan=plan)

        return stage(choose(problem, lambda plan: written(stage(plan))))

    alternatives = _alternatives(node, flatten, arch, tiled)
    *earlier, last = (written(write, when) for stages, when in alternatives for write in stages)
    return replace(last, earlier=tuple(earlier))


def _alternatives(
    node: Node, flatten: Flattener, arch: Arch, tiled: Callable[[Problem], Stage]
) -> Alternatives:
    """Yield each way to run the node, with a size that is 1 when it is the one to take."""
    op = node.op
    if isinstance(op, Scatter):
        shape = node.output.shape
        initial = Store(flatten.twin(node.output), own_offset(shape), flatten(op.initial))
        fill = Nest(tuple(loop_variables(dims.indices(shape))), (initial,))
        yield [*_loops(fill), *Updates(op, node.output, flatten).stages()], 1
    elif isinstance(op, Sort):
        yield [partial(write_sort, op=op, outputs=node.outputs)], 1
    elif isinstance(op, WholeAttention):
        yield from attention_stages(Heads.of(op, node.output, flatten), arch)
    elif isinstance(op, Fused) and op.kind != "epilogue":
        yield from Rows(op, flatten, arch).alternatives()
    elif not (product := as_product(nest := nest_of(node, flatten), arch, flatten.originals)):
        yield _loops(nest), 1
    else:
        loads = (access for part in product.right.parts for access in part.loads)
        weights = (flatten.originals[access.source].data for access in loads)
        has_weights = all(data is not None for data in weights)
        rows = extent_of(product.rows)
        can_be_thin = has_weights and dims.evaluate(rows, lambda _: 1) <= FEW_ROWS
        is_thin = dims.is_less(rows, FEW_ROWS + 1) if can_be_thin else 0
        if is_thin != 0:
            yield _loops(nest), is_thin
        for form, holds in by_alignment(product, arch, flatten.originals):
            for problem, suits in problems(form, arch.shared_bytes):
                yield [tiled(problem)], (1 - is_thin) * holds * suits


def _loops(nest: Nest) -> list[Stage]:
    whole = nest.steps if nest.running else ()
    nest = nest.simplified(may_split=lambda loop: loop not in whole)
    if needs_a_block(nest):
        return [partial(write_scan, nest=nest)]
    return [partial(write_grid, plan=plan_nest(nest))]
