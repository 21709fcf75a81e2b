from onnxc.errors import UnsupportedError
from onnxc.ir.graph import Graph, Node
from onnxc.ir.machine import Machine
from onnxc.ir.primitives import Operator


def lower(graph: Graph, machine: Machine) -> Graph:
    """Replace each ONNX operator by the primitives that define it."""
    return graph.with_nodes(p for node in graph for p in _primitives(node)).pruned()


def _primitives(node: Node) -> list[Node]:
    if not isinstance(node.op, Operator):
        return [node]
    if node.op.body is None:
        raise UnsupportedError(f"onnxc lacks the operator of the {node.origins[0]}")
    return [primitive for member in node.op.body for primitive in _primitives(member)]
