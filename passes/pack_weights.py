from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxc.ir import dims
from onnxc.ir.dims import Index, Shape, Size
from onnxc.ir.expr import Expr, Load, Rewriter, guard, load, scalar
from onnxc.ir.graph import Graph, Node
from onnxc.ir.indexing import loop_variables
from onnxc.ir.machine import Machine
from onnxc.ir.patterns import as_dot, is_weight
from onnxc.ir.polynomial import Atom
from onnxc.ir.primitives import Contract, Map
from onnxc.ir.values import Value
from onnxc.passes.tables import computed, static_loops, stays_inside


def pack_weights(graph: Graph, machine: Machine) -> Graph:
    """Store each contraction's weights in the order that its register tiles read them."""
    tables: dict[tuple[Expr, Shape], Value] = {}

    def rewrite(node: Node) -> list[Node]:
        op = node.op
        if not isinstance(op, Contract) or not is_weight(op.right):
            return [node]
        axes = loop_variables(dims.indices(node.output.shape))
        steps = loop_variables(dims.indices(op.extents, "k"))
        if not axes or not isinstance(columns := axes[-1].extent, int):
            return [node]
        panels = _Panels(axes, steps, machine.panel_width(columns, op.right.dtype), tables)
        return [replace(node, op=replace(op, right=_packed(op, panels, machine)))]

    return graph.rewritten(rewrite)


@dataclass(frozen=True)
class _Panels:
    """Tables of the shape [batch..., panel, steps..., lane, member of a word]."""

    axes: Sequence[Index]
    steps: Sequence[Index]
    width: int
    tables: dict[tuple[Expr, Shape], Value]

    def holding(self, weight: Expr, group: int = 1) -> Expr:
        """Return a load of the weight from a table. A word holds a group of the last step."""
        *outer, column = self.axes
        batch, steps = ([v for v in g if v in weight.variables] for g in (outer, self.steps))
        loops = [*batch, column, *steps]
        units = [self.width if v is column else group if v in steps[-1:] else 1 for v in loops]
        at = [v.dim // unit for v, unit in zip(loops, units)]
        shape = tuple(dims.ceil_div(v.extent, unit) for v, unit in zip(loops, units))
        at, shape = [*at, column.dim % self.width], (*shape, self.width)
        if group > 1:
            at, shape = [*at, steps[-1].dim % group], (*shape, group)
        own = dims.indices(shape)
        place: dict[Atom, Size] = {v: n * unit for v, n, unit in zip(loops, own, units)}
        for loop, rest in zip([column, *steps[-1:]], own[len(loops) :]):
            place[loop] += rest
        body = guard(scalar(place[column]) < column.extent, Rewriter(place)(weight), 0)
        if (body, shape) not in self.tables:
            self.tables[body, shape] = computed(Map(body), shape)
        return load(self.tables[body, shape], at)


def _packed(op: Contract, panels: _Panels, machine: Machine) -> Expr:
    column, steps = panels.axes[-1], panels.steps
    dot = as_dot(op.left, op.right, machine)
    if dot and steps and dot.right.variables >= {column, *steps} and static_loops(dot.right):
        is_depthwise = column in op.left.variables
        is_whole = steps[-1].extent % dot.length == 0
        group = dot.length if is_whole and not is_depthwise else 1
        return panels.holding(dot.right, group).cast(op.right.dtype)
    loads = (access for access in op.right.loads if column in access.variables)
    replaced: dict[Expr, Expr] = {a: panels.holding(a) for a in loads if _is_packable(a)}
    return Rewriter(replaced=replaced)(op.right)


def _is_packable(access: Load) -> bool:
    """Tabulating the load must stay within its source, and not repeat it."""
    loops = static_loops(access)
    if loops is None or not stays_inside(access):
        return False
    return dims.at_most(dims.product(loop.extent for loop in loops), access.source.size)
