"""Prefetching for nests that take a row in turn.

Some of them only wait for memory, and another only computes. That one can fetch for the others.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from onnxc.codegen.kernels.nests import Nest, extent_of
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Size, typical
from onnxc.ir.symbolic.indexing import ravel
from onnxc.ir.values import Value
from onnxc.targets.cpu.schedules.gemm.streaming import CACHE_LINE
from onnxc.targets.cpu.schedules.loops import Plan

_MOST_LINES = 4  # of one span, beside each vector


@dataclass(frozen=True)
class Span:
    """`length` elements of a flat buffer, from `start`."""

    buffer: Value
    start: Size
    length: Size


def fetching(spans: Iterable[Span], nest: Nest, plan: Plan) -> Plan:
    """Return the plan with prefetches that cross each span evenly, as its vector loop runs."""
    if plan.along is None or plan.across or plan.pieces:
        return plan
    around = nest.axes if plan.along in nest.axes else nest.axes + nest.steps
    loops = (*(loop for loop in around if loop is not plan.along), plan.along)
    position = ravel(tuple(x.dim for x in loops), tuple(x.extent for x in loops))
    ahead: list[tuple[Value, Size]] = []
    for span in spans:
        pace = dims.ceil_div(span.length, dims.maximum(extent_of(loops), 1))
        lines = range(0, typical(pace) * plan.lanes, CACHE_LINE // span.buffer.dtype.itemsize)
        if len(lines) <= _MOST_LINES:
            ahead += ((span.buffer, span.start + position * pace + line) for line in lines)
    return replace(plan, ahead=tuple(ahead))
