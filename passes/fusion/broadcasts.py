"""Give a product of activations the rows of its reader, so that the two can fuse.

A mask has a batch size of its own, so attention's scores may have to be broadcast to it. Hardly any
call does that. One that does then computes the product again for each sample.
"""

from dataclasses import replace

from onnxc.ir.expr import Apply, Rewriter, binding, load, subexpressions
from onnxc.ir.graph import Graph, Node
from onnxc.ir.patterns import is_weight, loads_of
from onnxc.ir.primitives import Contract, Map
from onnxc.ir.symbolic import dims
from onnxc.ir.values import Value


def with_broadcast_rows(graph: Graph) -> Graph:
    changed: dict[Node, Node] = {}
    for node in graph:
        if isinstance(node.op, Contract) and not any(map(is_weight, node.op.exprs())):
            readers = graph.readers(node.output)
            if len(readers) == 1 and node.output not in graph.outputs:
                [reader] = readers
                if pair := _broadcast(node, changed.get(reader, reader)):
                    changed[node], changed[reader] = pair
    return graph.with_nodes(changed.get(node, node) for node in graph) if changed else graph


def _broadcast(product: Node, reader: Node) -> tuple[Node, Node] | None:
    """Return both nodes anew, if the reader is a map that may only stretch the product's rows."""
    old, shape = product.output, reader.outputs[0].shape
    if not isinstance(reader.op, Map) or len(shape) != len(old.shape) or shape == old.shape:
        return None
    sizes = zip(old.shape, shape)
    if shape[-1] != old.shape[-1] or any(isinstance(a, int) and a != b for a, b in sizes):
        return None
    at = dims.indices(shape)
    stretched = tuple(map(dims.stretch, at, old.shape))
    if loads_of(reader, old) != [access := load(old, stretched)]:
        return None
    guards = (x for x in subexpressions(reader.op.body) if isinstance(x, Apply) and x.op == "guard")
    if any(access in x.loads for x in guards):  # as in padding, where some rows do not exist
        return None
    new = Value(old.dtype, shape, old.name)
    widened = product.op.with_exprs(Rewriter(binding(dims.indices(old.shape), stretched)))
    reading = reader.op.with_exprs(Rewriter(replaced={access: load(new, at)}))
    return Node(widened, (new,), product.origins), replace(reader, op=reading)
