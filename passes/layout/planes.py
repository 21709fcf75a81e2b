"""Which convolutions are faster with a plane for each channel, than with their channels last.

Vectors then run along the lines of the image, and the weights are broadcast.
"""

from __future__ import annotations

from onnxc.ir.dtypes import is_float
from onnxc.ir.expr import Load
from onnxc.ir.graph import Graph, Node
from onnxc.ir.machine import Machine
from onnxc.ir.patterns import as_padded_load
from onnxc.ir.primitives import Map
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Size, typical
from onnxc.ir.symbolic.indexing import loop_variables, offset_of, stride_along
from onnxc.ir.symbolic.polynomial import variables_of
from onnxc.ir.values import Value

_MOST_DEPTHWISE_TAPS = 9  # more would wait for each other, in a single sum
_DEEPEST_COPIED_WINDOW = 40  # beyond this, Winograd's method could save more
_COST_OF_GATHERING = 4  # against copying whole vectors
_SHORTEST_COPIED_LINE = 4  # vectors; tuned, and the same on every machine


def is_small_depthwise(node: Node, machine: Machine) -> bool:
    """It is not worth two conversions."""
    is_small = _depth(node) <= _MOST_DEPTHWISE_TAPS
    return is_small and not _features(node) and _line_stride(node, machine) in (1, 2)


def has_narrow_groups(node: Node, machine: Machine) -> bool:
    """A group's features would leave half of each vector empty, and lines are cheap to copy."""
    left, right = node.op.exprs()
    has_groups = any(axis in left.variables & right.variables for axis in _axes(node))
    width = typical(dims.product(axis.extent for axis in _features(node)))
    is_narrow = has_groups and 2 * width <= machine.lanes(left.dtype)
    is_cheap = machine.has_masks and _line_stride(node, machine) == 1
    return is_narrow and is_cheap and _can_tile(node, machine)


def stands_alone(node: Node, graph: Graph, machine: Machine) -> bool:
    """Copying its windows moves less than converting its input, and its result straight back."""
    left, right = node.op.exprs()
    if not _can_tile(node, machine) or not isinstance(stride := _line_stride(node, machine), int):
        return False
    if not isinstance(line := _axes(node)[-1].extent, int):  # its lines might be of one pixel
        return False
    if not isinstance(right, Load) or typical(right.source.nbytes) > machine.cache_bytes // 4:
        return False  # every few pixels would fetch or decode all the weights
    windows = typical(dims.product(a.extent for a in _axes(node) if a in left.variables))
    copied, given = windows * _depth(node), typical(left.loads[0].source.size)
    copied *= 1 if stride in (1, 2) else _COST_OF_GATHERING
    is_long = line >= _SHORTEST_COPIED_LINE * machine.lanes(left.dtype)
    is_cheap = copied <= given or (is_long and _depth(node) <= _DEEPEST_COPIED_WINDOW)
    is_last = all(_returns_lines(x, node.output, graph) for x in graph.readers(node.output))
    return is_last and is_cheap and copied <= given + typical(node.output.size)


def _returns_lines(reader: Node, planes: Value, graph: Graph) -> bool:
    if not isinstance(reader.op, Map) or reader.output not in graph.outputs:
        return False
    lines = (access.indices[-1] for access in reader.op.body.loads if access.source is planes)
    return not variables_of(*lines).isdisjoint(_axes(reader)[-1:])


def _axes(node: Node) -> list[Index]:
    return loop_variables(dims.indices(node.output.shape))


def _features(node: Node) -> list[Index]:
    return [axis for axis in _axes(node) if axis not in node.op.exprs()[0].variables]


def _depth(node: Node) -> int:
    return typical(dims.product(node.op.sizes()))


def _line_stride(node: Node, machine: Machine) -> Size | None:
    """Return the input's stride along the result's lines, if those fill a vector."""
    left, right = node.op.exprs()
    axes, padded = _axes(node), as_padded_load(left)
    if padded is None or not axes or axes[-1] in right.variables:
        return None
    is_long = typical(axes[-1].extent) >= machine.lanes(left.dtype)
    return stride_along(offset_of(padded.access), axes[-1]) if is_long else None


def _can_tile(node: Node, machine: Machine) -> bool:
    """Whether register tiles can take the features as their rows."""
    return machine.has_microkernels and is_float(node.output.dtype) and bool(_features(node))
