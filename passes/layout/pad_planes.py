"""Where vectors run along the lines of an image, each tap of a padded window needs its own mask."""

from dataclasses import replace
from functools import partial

from onnxc.ir.expr import Rewriter, guard, inside, load
from onnxc.ir.graph import Graph, Node
from onnxc.ir.machine import Machine
from onnxc.ir.patterns import as_filled_load
from onnxc.ir.primitives import Contract, Map, Reduce
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import typical
from onnxc.ir.symbolic.indexing import loop_variables, stride_along
from onnxc.ir.values import Value


def pad_planes(graph: Graph, machine: Machine) -> Graph:
    """Pad the input of a pooling or depthwise window once, if its channels are not last."""
    return graph.rewritten(partial(_padded_first, machine)) if machine.has_microkernels else graph


def _padded_first(machine: Machine, node: Node) -> list[Node]:
    """The result is a reduction, so that `fuse_rows` can keep each padded plane in the cache."""
    op = node.op
    if not isinstance(op, Reduce | Contract):
        return [node]
    shape, window = node.outputs[0].shape, op.exprs()[0]
    axes, padded = loop_variables(dims.indices(shape)), as_filled_load(window)
    if not axes or padded is None or not window.variables.issuperset(axes):
        return [node]
    if not any(axes[-1] in test.variables for test in padded.conditions):
        return [node]
    if (box := padded.box()) is None:
        return [node]
    (lows, sizes), source = box, padded.access.source
    if typical(dims.product([*shape, *op.extents])) < 2 * typical(dims.product(sizes)):
        return [node]
    # With a stride of 2, a line's even and odd places are parted once, and not by every tap.
    phases = 2 if stride_along(padded.access.indices[-1], axes[-1]) == 2 else 1
    aligned = dims.round_up(dims.ceil_div(sizes[-1], phases), machine.lanes(source.dtype))
    copy = Value(source.dtype, (*sizes[:-1], phases, aligned))
    *line, phase, step = dims.indices(copy.shape)
    at = [index + low for index, low in zip((*line, step * phases + phase), lows)]
    body = guard(inside(at, source.shape), load(source, at), padded.fill)
    *line, place = (index - low for index, low in zip(padded.access.indices, lows))
    plain = load(copy, (*line, place % phases, place // phases))
    reduction = op.as_reduce() if isinstance(op, Contract) else op
    return [
        Node(Map(body), (copy,), node.origins),
        replace(node, op=reduction.with_exprs(Rewriter(replaced={window: plain}))),
    ]
