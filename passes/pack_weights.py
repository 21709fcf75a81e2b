from dataclasses import replace

from onnxc.ir import dims
from onnxc.ir.dims import Index, Shape, Size
from onnxc.ir.evaluator import Frame
from onnxc.ir.expr import Expr, Load, Rewriter, guard, load, lookups_in, scalar
from onnxc.ir.graph import Graph, Node
from onnxc.ir.indexing import loop_variables
from onnxc.ir.machine import Machine
from onnxc.ir.patterns import is_weight
from onnxc.ir.polynomial import Atom
from onnxc.ir.primitives import Contract, Map
from onnxc.ir.values import Value


def pack_weights(graph: Graph, machine: Machine) -> Graph:
    """Store each contraction's weights in the order that its register tiles read them."""
    packed: dict[tuple[Expr, Shape], Value] = {}

    def stored(body: Expr, shape: Shape) -> Value:
        if (body, shape) not in packed:
            [data] = Frame().run_node(Node(Map(body), (Value(body.dtype, shape),)))
            packed[body, shape] = Value.constant(data)
        return packed[body, shape]

    def rewrite(node: Node) -> list[Node]:
        op = node.op
        if not isinstance(op, Contract) or not is_weight(op.right):
            return [node]
        axes = loop_variables(dims.indices(node.output.shape))
        steps = loop_variables(dims.indices(op.extents, "k"))
        if not axes or not isinstance(columns := axes[-1].extent, int):
            return [node]
        width = machine.panel_width(columns, op.right.dtype)
        replaced: dict[Expr, Expr] = {}
        for access in filter(_is_packable, op.right.loads):
            if axes[-1] in access.variables:
                body, shape, at = _panels(access, axes, steps, width)
                replaced[access] = load(stored(body, shape), at)
        return [replace(node, op=replace(op, right=Rewriter(replaced=replaced)(op.right)))]

    return graph.rewritten(rewrite)


def _is_packable(access: Load) -> bool:
    """Tabulating the load must stay within its source, and not repeat it."""
    loops = [variable for variable in access.variables if isinstance(variable, Index)]
    if len(loops) < len(access.variables) or lookups_in(*access.indices):
        return False
    count = dims.product(loop.extent for loop in loops)
    is_inside = all(map(dims.in_range, access.indices, access.source.shape))
    return is_inside and count != 0 and dims.at_most(count, access.source.size)


def _panels(
    access: Load, axes: list[Index], steps: list[Index], width: int
) -> tuple[Expr, Shape, Shape]:
    """Return the body and shape of [batch..., panel, steps..., lane], and where to read it."""
    *outer, column = axes
    batch, steps = ([v for v in group if v in access.variables] for group in (outer, steps))
    panels = dims.ceil_div(column.extent, width)
    shape = (*(v.extent for v in batch), panels, *(v.extent for v in steps), width)
    own = dims.indices(shape)
    position = own[len(batch)] * width + own[-1]
    place: dict[Atom, Size] = dict(zip([*batch, *steps], own[: len(batch)] + own[len(batch) + 1 :]))
    element = Rewriter(place | {column: position})(access)
    at = (*(v.dim for v in batch), column.dim // width, *(v.dim for v in steps), column.dim % width)
    return guard(scalar(position) < column.extent, element, 0), shape, at
