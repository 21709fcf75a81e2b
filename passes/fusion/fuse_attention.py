"""Attention is a product, a softmax of maps over it, and a product of that with the values.

Where nothing else reads what lies between the two, they become one `WholeAttention`.
"""

from __future__ import annotations

import math
from dataclasses import replace

from onnxc.ir.arithmetic import exp, where
from onnxc.ir.codes import is_moderate, operands_of
from onnxc.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, is_float
from onnxc.ir.expr import (
    Expr,
    Load,
    Rewriter,
    binding,
    const,
    load,
    lookups_in,
    scalar,
    subexpressions,
)
from onnxc.ir.graph import Graph, Node, merged_origins
from onnxc.ir.machine import Machine
from onnxc.ir.patterns import is_aligned, unwidened
from onnxc.ir.primitives import Contract, Map, Reduce, StreamingSoftmax, WholeAttention
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.indexing import reshaped
from onnxc.ir.values import Value
from onnxc.passes.fusion.softmax import Softmax, expanded, uncast

_MOST_NODES = 64  # between the two products
_HALVES = FLOAT16, BFLOAT16


def fuse_attention(graph: Graph, machine: Machine) -> Graph:
    """Run attention as one kernel that streams over the keys, on a GPU."""
    if machine.has_microkernels:  # there, `fuse-blocks` keeps a block of scores in the cache
        return graph
    replacements: dict[Node, list[Node]] = {}
    for product in filter(_is_product, graph):
        if (nodes := _up_to_mix(product, graph)) and (op := _as_attention(nodes, graph)):
            mix = nodes[-1]
            attention = Node(op, mix.outputs, merged_origins(nodes))
            replacements |= _with_conversion(attention, mix, graph)
    if not replacements:
        return graph
    return graph.with_nodes(new for x in graph for new in replacements.get(x, [x])).pruned()


def _is_product(node: Node) -> bool:
    op = node.op
    return isinstance(op, Contract) and len(op.extents) == 1 and node.output.dtype == FLOAT32


def _up_to_mix(product: Node, graph: Graph) -> list[Node] | None:
    """Return a product and all that follows from it, if that ends in one other product."""
    nodes, mixes = [product], set[Node]()
    for node in nodes:
        is_simple = node is product or isinstance(node.op, Map | Reduce)
        if not is_simple or len(nodes) > _MOST_NODES or set(node.outputs) & set(graph.outputs):
            return None
        for reader in (reader for value in node.outputs for reader in graph.readers(value)):
            if _is_product(reader):
                mixes.add(reader)
            elif reader not in nodes:
                nodes.append(reader)
        if len(mixes) > 1:
            return None
    return [*nodes, *mixes] if mixes and any(isinstance(x.op, Reduce) for x in nodes) else None


def _as_attention(nodes: list[Node], graph: Graph) -> WholeAttention | None:
    product, mix = nodes[0], nodes[-1]
    inner = {value for node in nodes[:-1] for value in node.outputs}
    [length], [depth] = mix.op.sizes(), product.op.sizes()
    value, weight = sorted(mix.op.exprs(), key=lambda x: any(y.source in inner for y in x.loads))
    softmax = Softmax.of(weight, length, graph, inner)
    if softmax is None or 0 in (length, depth, *mix.output.shape):
        return None
    accesses = [x for x in softmax.score.loads if x.source in inner]
    if [x.source for x in accesses] != [product.output] or not _always_exists(accesses[0], softmax):
        return None
    # Tensor cores round the weights as the values are stored. Any other rounding must stay.
    if not _roundings(softmax) <= {FLOAT32, _traced(value, graph)[0].dtype} & {FLOAT32, *_HALVES}:
        return None

    own = (*dims.indices(product.output.shape), dims.index("k0", depth))
    here = Rewriter(binding(own, (*accesses[0].indices, dims.index("k1", depth))))
    query, key = sorted(map(here, product.op.exprs()), key=softmax.varies)
    if softmax.varies(query):
        return None
    (query, first), (key, second) = (_unscaled(x, graph) for x in (query, key))
    scaled = StreamingSoftmax.PRODUCT * (first * second)
    score = Rewriter(replaced={accesses[0]: scaled})(softmax.score)
    result = where(scalar(length) > 0, _normalized(softmax, graph, inner), 0)
    op = WholeAttention(length, _without_division(score), depth, query, key, value, result)
    return op if all(x.source not in inner for expr in op.exprs() for x in expr.loads) else None


def _always_exists(product: Load, softmax: Softmax) -> bool:
    """Scores that were padded or joined to others have no product where a guard says so."""
    arms = (arm for x in subexpressions(softmax.score) for arm in operands_of(x, "guard")[1:])
    is_guarded = any(product in arm.loads for arm in arms)
    return not is_guarded or all(map(dims.in_range, product.indices, product.source.shape))


def _roundings(softmax: Softmax) -> set[object]:
    """Return the types that a weight passes through, after its score."""
    later = set(subexpressions(softmax.rounded)) - set(subexpressions(softmax.score))
    return {x.dtype for x in later if is_float(x.dtype) and softmax.varies(x)}


def _normalized(softmax: Softmax, graph: Graph, inner: set[Value]) -> Expr:
    """The accumulators count by how their peak compares with the model's shift."""
    shift, scale = (
        expanded(x, graph, lambda source, _: source in inner)
        for x in (softmax.shift, softmax.scale)
    )
    peak, total, sums = StreamingSoftmax.PEAK, StreamingSoftmax.TOTAL, StreamingSoftmax.SUM
    # The running peak has a floor. The model's has none, and may be tested for that.
    known: dict[Expr, Expr] = {softmax.peak: where(total.equals(0), -math.inf, peak)}
    share = exp(peak - Rewriter(replaced=known)(shift))
    scale = Rewriter(replaced=known | {softmax.total: total * share})(scale)
    result = sums * (share * scale)
    if not softmax.zeroes_nans:
        return result
    # Weights of zero still pass on a value that is not finite.
    return where(abs(scale) < math.inf, result, where(total.equals(0), sums, 0))


def _without_division(score: Expr) -> Expr:
    """Only `exp` reads the score, so it may multiply instead, as in `use-reciprocals`."""
    products = {
        quotient: StreamingSoftmax.PRODUCT * (1 / operands[1])
        for quotient in subexpressions(score)
        if (operands := operands_of(quotient, "div"))
        if operands[0] is StreamingSoftmax.PRODUCT and is_moderate(operands[1])
    }
    return Rewriter(replaced=products)(score)


def _unscaled(operand: Expr, graph: Graph) -> tuple[Expr, Expr]:
    """Exporters scale the queries and the keys, which would each take a kernel and a copy."""
    origin, factor = _traced(operand, graph)
    return (operand if factor is const(1, FLOAT32) else origin.cast(FLOAT32)), factor


def _traced(operand: Expr, graph: Graph) -> tuple[Expr, Expr]:
    """Return what an operand is a moved, widened or scaled copy of, and the factor."""
    factor, is_private = const(1, FLOAT32), True
    operand = unwidened(operand) if _is_copy(operand) else operand
    while isinstance(operand, Load) and (maker := graph.producers.get(operand.source)):
        if not isinstance(maker.op, Map):
            break
        is_private &= len(graph.readers(maker.output)) == 1 and maker.output not in graph.outputs
        body = Rewriter(binding(dims.indices(maker.output.shape), operand.indices))(maker.op.body)
        if _is_copy(body):
            operand = unwidened(body)
        elif is_private and (scaled := _as_scaled(body)) and scaled[0].dtype == operand.dtype:
            operand, factor = scaled[0], factor * scaled[1]
        else:
            break
    return operand, factor


def _is_copy(expr: Expr) -> bool:
    access = unwidened(expr)
    return isinstance(access, Load) and is_float(access.dtype) and not lookups_in(*access.indices)


def _as_scaled(body: Expr) -> tuple[Expr, Expr] | None:
    factors, quotient = (operands_of(uncast(body), op) for op in ("mul", "div"))
    if quotient and is_moderate(quotient[1]):
        factors = quotient[0], 1 / quotient[1]
    for scaled, factor in zip(factors, factors[::-1]):
        is_number = not any(isinstance(x, dims.Index) for x in factor.variables)
        if is_number and factor.dtype == FLOAT32 and _is_copy(scaled):
            return unwidened(scaled), factor
    return None


def _with_conversion(attention: Node, mix: Node, graph: Graph) -> dict[Node, list[Node]]:
    """Return the nodes to replace, so that the result is stored in the form that is needed.

    Nothing fuses with attention later, so it does the reshapes and the rounding that follow it.
    """
    op, last, value = attention.op, mix, mix.output
    assert isinstance(op, WholeAttention)
    dtype, is_in_place = value.dtype, True
    while len(readers := graph.readers(value)) == 1 and value not in graph.outputs:
        [reader] = readers
        if not isinstance(reader.op, Map):
            break
        access = reader.op.body
        if dtype == FLOAT32 and access.dtype in _HALVES and operands_of(access, "cast"):
            [access] = access.operands
        if not isinstance(access, Load) or lookups_in(*access.indices):
            break
        value = reader.output
        is_in_place &= is_aligned(access, value.shape) and value.shape[-2:] == mix.output.shape[-2:]
        dtype, last = value.dtype, reader if is_in_place else last
    old, shape = mix.output.shape, last.output.shape
    op = op.with_exprs(
        Rewriter(binding(dims.indices(old), reshaped(dims.indices(shape), shape, old)))
    )
    op = replace(op, result=op.result.cast(dtype))
    if dtype == last.output.dtype:
        return {last: [replace(attention, op=op, outputs=last.outputs)]}
    narrow = Value(dtype, shape)
    widening = Map(load(narrow, dims.indices(shape)).cast(last.output.dtype))
    return {last: [replace(attention, op=op, outputs=(narrow,)), replace(last, op=widening)]}
