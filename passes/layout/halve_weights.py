"""Most language models are trained in 16 bits, and exported with their weights widened to float32.

A product with few rows waits for its weights, so storing them narrow again halves its time. It
multiplies the very same numbers, in float32.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from onnxc.ir.constants import parts_of
from onnxc.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from onnxc.ir.evaluation.deferred import DeferredMap, computed
from onnxc.ir.expr import Apply, Const, Expr, Load, Rewriter, load
from onnxc.ir.graph import Graph, Node
from onnxc.ir.machine import Machine
from onnxc.ir.primitives import Contract, Map
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape
from onnxc.ir.symbolic.polynomial import bounds
from onnxc.ir.values import Value

_MOST_ROWS = 64  # with more, arithmetic takes far longer than fetching
_GLANCE = 256  # elements, which nearly always show that a weight has all its bits
_FLOAT16_STEPS, _LARGEST_FLOAT16 = np.float32(2**24), 65504


def halve_weights(graph: Graph, machine: Machine) -> Graph:
    """Store in 16 bits the float32 weights that lose nothing by it."""
    if not machine.has_microkernels:
        return graph
    type_of, halves = cache(_exact_type), dict[Value, Value]()
    for table in dict.fromkeys(filter(None, (_streamed(node, machine) for node in graph))):
        assert isinstance(table.data, DeferredMap)
        element = table.data.element(dims.indices(table.shape))
        if _only_moves(element):
            dtype, *others = {type_of(access.source) for access in element.loads} or {FLOAT32}
            if dtype != FLOAT32 and not others:
                halves[table] = computed(Map(_narrowed(element, dtype)), table.shape)

    def on_load(source: Value, at: Shape) -> Expr:
        return load(halves[source], at).cast(FLOAT32) if source in halves else load(source, at)

    def rewrite(node: Node) -> list[Node]:
        if halves.keys().isdisjoint(node.inputs):
            return [node]
        op = node.op.with_exprs(Rewriter(on_load=on_load))
        return [Node(op, node.outputs, node.origins)]

    return graph.rewritten(rewrite) if halves else graph


def _streamed(node: Node, machine: Machine) -> Value | None:
    """Return the packed weights of a matrix product, if it may have few rows and they are many."""
    if not isinstance(op := node.op, Contract) or not isinstance(op.right, Load):
        return None
    table, fewest = op.right.source, dims.evaluate(node.output.size, lambda x: int(max(x.low, 1)))
    if table.dtype != FLOAT32 or not isinstance(table.data, DeferredMap) or len(op.extents) != 1:
        return None
    products = fewest * bounds(op.extents[0])[1]
    is_large = table.data.nbytes >= machine.cache_bytes // 4
    return table if is_large and products <= _MOST_ROWS * dims.typical(table.size) else None


def _only_moves(element: Expr) -> bool:
    if isinstance(element, Apply):
        return element.op == "guard" and all(map(_only_moves, element.operands[1:]))
    return isinstance(element, Load) or (isinstance(element, Const) and element.value == 0)


def _exact_type(weight: Value) -> DType:
    """Return the narrowest type that holds all of a weight's numbers."""
    if not isinstance(data := weight.data, np.ndarray):
        return FLOAT32
    for dtype, holds in (BFLOAT16, _are_bfloat16), (FLOAT16, _are_float16):
        if holds(data.flat[:_GLANCE]) and all(holds(x.compute()) for x in parts_of(data)):
            return dtype
    return FLOAT32


def _lack_low_bits(numbers: Array, count: int) -> bool:
    return not np.bitwise_or.reduce(numbers.view(np.uint32), axis=None) % (1 << count)


def _are_bfloat16(numbers: Array) -> bool:
    return _lack_low_bits(numbers, 16)


def _are_float16(numbers: Array) -> bool:
    """NumPy's own conversion takes ten times as long as these tests."""
    if not _lack_low_bits(numbers, 13) or not np.abs(numbers).max() <= _LARGEST_FLOAT16:
        return False
    steps = numbers * _FLOAT16_STEPS
    return np.array_equal(np.rint(steps), steps)


def _narrowed(element: Expr, dtype: DType) -> Expr:
    if dtype == FLOAT16:
        return element.cast(FLOAT16)
    return (element.bitcast(np.dtype(np.uint32)) >> 16).cast(np.dtype(np.uint16)).bitcast(BFLOAT16)
