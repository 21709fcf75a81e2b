from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from onnxc.ir.expr import Load
from onnxc.ir.graph import Graph, Node
from onnxc.ir.machine import Machine
from onnxc.ir.patterns import is_aligned
from onnxc.ir.primitives import Map, Operator
from onnxc.ir.values import Value

_LARGEST_COMPARED = 1 << 12


def simplify(graph: Graph, machine: Machine) -> Graph:
    """Remove nodes that change nothing, repeat another node, or are never used."""
    graph = graph.reading(_repeated_constants(graph))
    seen: dict[Hashable, Node] = {}

    def rewrite(node: Node) -> Sequence[Node] | Mapping[Value, Value]:
        if original := _copied(node):
            return {node.output: original}
        if node.op.binds() or not node.op.is_repeatable():
            return [node]
        first = seen.setdefault(_identity(node), node)
        return [node] if first is node else dict(zip(node.outputs, first.outputs))

    return graph.rewritten(rewrite).pruned()


def _repeated_constants(graph: Graph) -> dict[Value, Value]:
    firsts: dict[Hashable, Value] = {}
    replacements = {}
    for value in graph.captures:
        if value.data is not None and value.data.nbytes <= _LARGEST_COMPARED:
            contents = np.asarray(value.data).tobytes()
            first = firsts.setdefault((value.dtype, value.shape, contents), value)
            if first is not value:
                replacements[value] = first
    return replacements


def _copied(node: Node) -> Value | None:
    """Return the value that the node's only output is a copy of."""
    if len(node.outputs) != 1:
        return None
    body = node.op.body if isinstance(node.op, Operator) else None
    value = node.output
    for member in reversed(body.nodes if body else [node]):
        access = member.op.body if isinstance(member.op, Map) else None
        if member.outputs != (value,) or not isinstance(access, Load):
            return None
        if access.source.shape != value.shape or not is_aligned(access, value.shape):
            return None
        value = access.source
    return value


def _identity(node: Node) -> Hashable:
    op, types = node.op, tuple((value.dtype, value.shape) for value in node.outputs)
    if not isinstance(op, Operator):
        return op, types
    attributes = frozenset(proto.SerializeToString() for proto in op.attributes.values())
    wanted = tuple(map(bool, op.output_names))
    return op.domain, op.op_type, op.operands, node.inputs, attributes, wanted, types
