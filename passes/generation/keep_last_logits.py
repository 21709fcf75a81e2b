from onnxc.ir.expr import load
from onnxc.ir.graph import Graph, Node
from onnxc.ir.machine import Machine
from onnxc.ir.primitives import Map
from onnxc.ir.symbolic import dims
from onnxc.ir.values import Value
from onnxc.passes.generation.step import DecoderStep, counter, with_axis, with_size_input
from onnxc.passes.simplification.hoist_slices import hoist_slices


def keep_last_logits(graph: Graph, machine: Machine, step: DecoderStep) -> Graph:
    """Compute the logits, and what only they need, for as many last tokens as a call asks."""
    logits, length = graph.outputs[0], step.length(graph)
    if length == 1 or len(logits.shape) != 3 or logits.shape[1] != length:
        return graph
    kept = counter("kept", typical=1)
    count = dims.minimum(kept.dim, length)
    last = Value(logits.dtype, with_axis(logits.shape, 1, count), logits.name)
    at = dims.indices(last.shape)
    cut = Node(Map(load(logits, with_axis(at, 1, length - count + at[1]))), (last,))
    graph = graph.with_nodes([*graph, cut], outputs=(last, *graph.outputs[1:]))
    return hoist_slices(with_size_input(graph, kept), machine)
