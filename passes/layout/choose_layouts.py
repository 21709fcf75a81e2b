"""A layout is an order of axes. A node that changes its own is followed by a map that restores the
old one, and its readers inline that map, so the old order survives only where it must.
"""

from collections.abc import Sequence
from dataclasses import replace

from onnxc.ir.expr import Expr, Load, Rewriter, binding, guard, inside, load, scalar
from onnxc.ir.graph import Graph, Node
from onnxc.ir.machine import Machine
from onnxc.ir.patterns import (
    PaddedLoad,
    as_filled_load,
    is_weight,
    loads_of,
    unwidened,
)
from onnxc.ir.primitives import Contract, Map, Reduce
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Shape, Size, typical
from onnxc.ir.symbolic.indexing import Flattener, Loops, loop_variables, offset_of, stride_along
from onnxc.ir.symbolic.polynomial import as_atom, variables_of
from onnxc.ir.values import Value
from onnxc.passes.layout.planes import has_narrow_groups, is_small_depthwise, stands_alone
from onnxc.passes.simplification.inline_maps import inlined

_SHORTEST_DEPTH = 16  # below this, moving from tap to tap costs more than the arithmetic


def choose_layouts(graph: Graph, machine: Machine) -> Graph:
    """Put the channels of most convolutions last, and let the nodes around them follow."""
    restorers: dict[Value, Node] = {}
    conversions: dict[tuple[Expr, Shape], Value] = {}

    def is_final(node: Node) -> bool:
        """A copy that inlining has left exists for its layout, and outputs must keep theirs."""
        is_copy = isinstance(node.op.exprs()[0], Load) and len(loads_of(node)) == 1
        return is_copy or node.output in graph.outputs

    def rewrite(node: Node) -> list[Node]:
        stated = node
        # A restorer does none of its origins' work, so its readers do not inherit them.
        node, before = replace(inlined(node, restorers), origins=node.origins), list[Node]()
        if isinstance(node.op, Contract) and is_weight(node.op.right):
            if has_narrow_groups(stated, machine):
                return [stated]  # its windows must come from planes, so the restorer stays
            if is_small_depthwise(node, machine) or stands_alone(node, graph, machine):
                return [node]
            node = _with_whole_words(_with_ordered_steps(node), machine)
            before, node = _with_dense_rows(node, conversions)
            order = _channels_last(node)
        elif isinstance(node.op, Reduce) or (isinstance(node.op, Map) and not is_final(node)):
            order = _inherited(node)
        else:
            return [node]
        if not _changes_memory(order, node.outputs[0].shape):
            return [*before, node]
        permuted, *after = _permuted(node, order)
        restorers.update((restorer.output, restorer) for restorer in after)
        return [*before, permuted, *after]

    return graph.rewritten(rewrite).pruned()


def _changes_memory(order: Sequence[int], shape: Shape) -> bool:
    axes = [axis for axis in order if shape[axis] != 1]
    return axes != sorted(axes)


def _permuted(node: Node, order: Sequence[int]) -> list[Node]:
    shape = node.outputs[0].shape
    stored = tuple(shape[axis] for axis in order)
    old = [dims.indices(shape)[axis] for axis in order]
    op = node.op.with_exprs(Rewriter(binding(old, dims.indices(stored))))
    outputs = tuple(Value(value.dtype, stored) for value in node.outputs)
    restorers = (Node(Map(load(new, old)), (value,)) for new, value in zip(outputs, node.outputs))
    return [Node(op, outputs, node.origins), *(replace(r, origins=node.origins) for r in restorers)]


def _channels_last(node: Node) -> list[int]:
    """Order the axes: those of the input alone, those of both operands, those of the weights."""
    left, right = node.op.exprs()
    atoms = [as_atom(index) for index in dims.indices(node.output.shape)]
    ranks = [(a in right.variables) + (a in right.variables - left.variables) for a in atoms]
    inherited = _inherited(node, [left])
    is_done = next((ranks[axis] for axis in reversed(range(len(atoms))) if atoms[axis]), 2) == 2
    return list(range(len(atoms))) if is_done else sorted(inherited, key=ranks.__getitem__)


def _inherited(node: Node, exprs: Sequence[Expr] = ()) -> list[int]:
    """Order the axes as they lie in the largest operand."""
    atoms = [as_atom(index) for index in dims.indices(node.outputs[0].shape)]
    loads = [access for expr in exprs or node.op.exprs() for access in expr.loads]
    loads = [access for access in loads if access.source.data is None]
    if not loads:
        return list(range(len(atoms)))

    def weight(access: Load) -> tuple[int, int]:
        return len(access.variables.intersection(atoms)), typical(access.source.size)

    leader = max(loads, key=weight)
    # The innermost place of an axis decides. Those that share it, as the phases of an upsampled
    # image do with its channels, go by their other places.
    places = (
        [depth for depth, index in enumerate(leader.indices) if atom in variables_of(index)]
        for atom in atoms
    )
    depths = {axis: (own[-1], own[0]) for axis, own in enumerate(places) if own}
    # Axes that the operand lacks keep their places.
    moved = iter(sorted(sorted(depths), key=depths.__getitem__))
    return [next(moved) if axis in depths else axis for axis in range(len(atoms))]


def _with_ordered_steps(node: Node) -> Node:
    """Split the summed axes until both operands are linear in them, and order them by stride."""
    op = node.op
    assert isinstance(op, Contract)
    old = dims.indices(op.extents, "k")
    loops = Loops((tuple(loop_variables(old)),), (Flattener()(op.left),), old).split()
    left, right = map(Rewriter(binding(old, loops.offsets)), op.exprs())
    steps, padded = loops.groups[0], as_filled_load(_uncast(left))
    if padded and len(steps) > 1:
        outputs = set(loop_variables(dims.indices(node.output.shape)))
        steps = tuple(sorted(steps, key=lambda step: _step_rank(step, padded, outputs)))
    extents = tuple(step.extent for step in steps)
    renamed = Rewriter(dict(zip(steps, dims.indices(extents, "k"))))
    return replace(node, op=Contract(extents, renamed(left), renamed(right)))


def _uncast(expr: Expr) -> Expr:
    """Return an operand as it is stored, without widening or zero points."""
    expr = unwidened(expr)
    return expr.loads[0] if len(expr.loads) == 1 and not as_filled_load(expr) else expr


def _with_whole_words(node: Node, machine: Machine) -> Node:
    """Lengthen the innermost step with weights of zero, to suit a dot-product instruction."""
    op = node.op
    assert isinstance(op, Contract)
    narrow = machine.narrow_operands(op.left, op.right)
    steps = loop_variables(dims.indices(op.extents, "k"))
    if narrow is None or not steps or (inner := _innermost_loop(node, steps)) is not steps[-1]:
        return node
    group = op.left.dtype.itemsize // narrow[0].dtype.itemsize
    extents = (*op.extents[:-1], dims.round_up(inner.extent, group))
    longer, padded = dims.indices(extents, "k")[-1], as_filled_load(narrow[0])
    exists, lengthened = scalar(longer) < inner.extent, Rewriter({inner: longer})
    left = guard(exists, lengthened(narrow[0]), padded.fill if padded else 0).cast(op.left.dtype)
    right = guard(exists, lengthened(narrow[1]), 0).cast(op.right.dtype)
    return replace(node, op=Contract(extents, left, right))


def _step_rank(step: Index, padded: PaddedLoad, outputs: set[Index]) -> tuple[bool, int]:
    """A window's steps come first: only the others can be made contiguous for every output."""
    is_window = any(
        step in variables_of(index) and stride_along(index, output) not in (0, step.extent)
        for index in padded.access.indices
        for output in outputs
    ) or any(step in test.variables for test in padded.conditions)
    stride = stride_along(offset_of(padded.access), step)
    return not is_window, -abs(typical(stride)) if stride is not None and _is_fixed(stride) else 0


def _is_fixed(stride: Size) -> bool:
    return all(isinstance(variable, dims.Symbol) for variable in variables_of(stride))


def _with_dense_rows(
    node: Node, conversions: dict[tuple[Expr, Shape], Value]
) -> tuple[list[Node], Node]:
    """Copy the input, if the innermost step is not contiguous in it, or is short and padded."""
    op = node.op
    assert isinstance(op, Contract)
    padded, steps = (
        as_filled_load(unwidened(op.left)),
        loop_variables(dims.indices(op.extents, "k")),
    )
    if padded is None or not steps:
        return [], node
    access, inner = padded.access, _innermost_loop(node, steps)
    axes = [axis for axis, index in enumerate(access.indices) if inner in variables_of(index)]
    # Padding lets short taps merge, unless the channels of other groups lie between them.
    is_whole = any(as_atom(access.indices[axis]) is inner for axis in axes)
    is_short = inner in steps and is_whole and typical(inner.extent) < _SHORTEST_DEPTH
    is_guarded = any(inner in test.variables for test in padded.conditions)
    box = padded.box() if padded.conditions and (is_short or is_guarded) else None
    if len(axes) != 1 or (stride_along(offset_of(access), inner) == 1 and box is None):
        return [], node
    source = access.source
    lows, sizes = box or ((0,) * len(source.shape), source.shape)
    order = sorted(range(len(sizes)), key=lambda axis: axis == axes[0])
    shape = tuple(sizes[axis] for axis in order)
    at = [dims.indices(shape)[order.index(axis)] + low for axis, low in enumerate(lows)]
    body = guard(inside(at, source.shape), load(source, at), padded.fill)
    is_new = (body, shape) not in conversions
    copy = conversions.setdefault((body, shape), Value(source.dtype, shape))
    left = load(copy, (access.indices[axis] - lows[axis] for axis in order))
    if box is None:
        left = Rewriter(replaced={access: left})(op.left)
    left = left.cast(op.left.dtype)
    copies = [Node(Map(body), (copy,), node.origins)] if is_new else []
    return copies, replace(node, op=replace(op, left=left))


def _innermost_loop(node: Node, steps: Sequence[Index]) -> Index:
    """Without columns, as in a depthwise convolution, vectors run along an axis of the output."""
    left, right = node.op.exprs()
    indices = dims.indices(node.output.shape)
    last = loop_variables(indices[axis] for axis in _channels_last(node))[-1:]
    return last[0] if last and last[0] in left.variables & right.variables else steps[-1]
