from __future__ import annotations

from collections.abc import Sequence

from onnxc.ir.graph import Graph, Node
from onnxc.ir.machine import Machine
from onnxc.ir.patterns import can_cut, loads_of, members, row_axes
from onnxc.ir.primitives import Fused, Map, Reduce
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Size, typical
from onnxc.ir.symbolic.indexing import loop_variables, offset_of, stride_along
from onnxc.passes.fusion.grouping import Group, Grouping

_MOST_PRIMITIVES = 16
_MOST_OPERANDS = 32
_HEADROOM = 8
_FEWEST_COLUMNS = 16


def fuse_rows(graph: Graph, machine: Machine) -> Graph:
    """Run reductions and maps over the same rows as one kernel, a row at a time."""
    grouping = Grouping(graph)
    longest = machine.longest_row
    for node in graph:
        joined: list[Group] = []
        for group in grouping.feeding(node) if _is_rowwise(node) else ():
            if not _is_rowwise(group.nodes[0]):
                continue
            nodes = [*(member for other in (*joined, group) for member in other.nodes), node]
            if not group.is_open:
                grouping.refuse(group, node, "another node needs the result first")
            elif _is_too_large([member for each in nodes for member in members(each)]):
                grouping.refuse(group, node, "the kernel would be too large")
            elif (rows := _common_rows(nodes, longest)) is None:
                grouping.refuse(group, node, "they have no rows in common that fit the cache")
            elif any(_reads_columns(member, rows) for each in nodes for member in members(each)):
                grouping.refuse(group, node, "each row would be gathered from a column")
            else:
                joined.append(group)
        grouping.add(node, joined)

    def make(group: Group, body: Graph) -> Fused | None:
        rows = _common_rows(group.nodes, longest)
        return None if rows is None else Fused("rows", body, rows)

    return grouping.fused(make)


def _is_too_large(primitives: Sequence[Node]) -> bool:
    operands = {value for node in primitives for value in node.inputs}
    return len(primitives) > _MOST_PRIMITIVES or len(operands) > _MOST_OPERANDS


def _is_rowwise(node: Node) -> bool:
    return all(isinstance(member.op, Map | Reduce) for member in members(node))


def _reads_columns(node: Node, rows: Size) -> bool:
    """Alone, such a node takes many rows at once, with a vector across them."""
    shape = node.outputs[0].shape
    leading = loop_variables(dims.indices(shape)[: row_axes(shape, rows)])
    long = [loop for loop in leading if typical(loop.extent) >= _FEWEST_COLUMNS]
    return any(
        any(stride_along(offset_of(access), loop) == 1 for loop in long)
        and any(isinstance(v, Index) and v not in leading for v in access.variables)
        for access in loads_of(node)
    )


def _common_rows(nodes: Sequence[Node], longest: int) -> Size | None:
    """Return the most rows that the nodes can be cut into, if that leaves vectors in a row."""
    primitives = [member for node in nodes for member in members(node)]
    # A reduction has vectors of its own to offer, where maps have only the row.
    shortest = 2 if any(isinstance(node.op, Reduce) for node in primitives) else 128
    shape = primitives[-1].outputs[0].shape
    for count in reversed(range(len(shape) + 1)):
        rows = dims.product(shape[:count])
        if rows != 0 and can_cut(primitives, rows):
            sizes = [
                dims.product([*own[row_axes(own, rows) :], *member.op.sizes()])
                for member in primitives
                for own in [member.outputs[0].shape]
            ]
            if (size := max(map(typical, sizes))) >= shortest:
                # A whole sample may be far longer than is typical, as a recording is.
                is_open_ended = count == 1 and not dims.is_static(sizes)
                return rows if size * (_HEADROOM if is_open_ended else 1) <= longest else None
    return None
