from collections.abc import Mapping
from dataclasses import replace

from onnxc.ir.codes import as_decoding, as_encoding
from onnxc.ir.expr import Apply, Expr, Load, Rewriter, binding, load, lookups_in, subexpressions
from onnxc.ir.graph import Graph, Node, Refusal, merged_origins
from onnxc.ir.machine import Machine
from onnxc.ir.patterns import as_padded_load, is_weight, loads_of, selectors
from onnxc.ir.primitives import Contract, If, Loop, Map
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape
from onnxc.ir.symbolic.indexing import loop_variables
from onnxc.ir.symbolic.polynomial import variables_of
from onnxc.ir.values import Value

# Compile time, and Python's stack, grow with an expression.
_LARGEST_EXPRESSION = 160
_LARGEST_FREE_EXPRESSION = 40
_MOST_INDEX_ATOMS = 32
_MOST_HOPS = 3  # a processor overlaps the loads of many elements only if their chains are short
_CALLER = -1  # the position of whoever reads the graph's outputs


def inline_maps(graph: Graph, machine: Machine) -> Graph:
    """Compute a map where it is read, if it is nearly free or is read only once."""
    return _inline_single_uses(_inline_free(graph))


def inlined(node: Node, maps: Mapping[Value, Node]) -> Node:
    """Return the node with the bodies of some maps in place of its loads from them."""

    def on_load(source: Value, indices: Shape) -> Expr:
        if source not in maps:
            return load(source, indices)
        [body] = maps[source].op.exprs()
        return Rewriter(binding(dims.indices(source.shape), indices))(body)

    used = [maps[access.source] for access in loads_of(node) if access.source in maps]
    if not used:
        return node
    op = node.op.with_exprs(Rewriter(on_load=on_load))
    return Node(op, node.outputs, merged_origins([*used, node]))


def _inline_free(graph: Graph) -> Graph:
    free: dict[Value, Node] = {}

    def rewrite(node: Node) -> list[Node]:
        if isinstance(node.op, If | Loop):  # or every call would decode the body's weights
            maps = (free[value] for value in node.inputs if value in free)
            node = _with_weights(node, {m.output: m for m in maps if is_weight(m.op.exprs()[0])})
        candidate = inlined(node, free)
        if isinstance(node.op, Contract):  # it would dequantize each element many times
            candidate = inlined(node, {v: free[v] for v in node.inputs if _is_plain(free.get(v))})
        if candidate is not node and _size(candidate) <= max(_LARGEST_EXPRESSION, 2 * _size(node)):
            node = candidate
        if isinstance(node.op, Map) and is_free(node.op.body):
            free[node.output] = node
        return [node]

    return graph.rewritten(rewrite).pruned()


def _with_weights(node: Node, weights: Mapping[Value, Node]) -> Node:
    if not isinstance(node.op, If | Loop):
        return inlined(node, weights)
    op = node.op.with_graphs(lambda body: body.with_nodes(_with_weights(n, weights) for n in body))
    return replace(node, op=op)


def _is_plain(node: Node | None) -> bool:
    if node is None:
        return False
    [body] = node.op.exprs()
    return is_weight(body) or len(body.operands) < 2


def is_free(body: Expr) -> bool:
    """Moving and widening data is free. So is dequantizing, which saves reading memory."""
    parts = subexpressions(body)
    sizes = [size for part in parts for size in part.sizes]
    if len(list(dims.nested_atoms(*sizes))) > _MOST_INDEX_ATOMS:
        return False
    if is_weight(body):
        return len(parts) <= _LARGEST_FREE_EXPRESSION
    if not body.loads:
        return len(parts) <= 4
    if as_decoding(body) and not lookups_in(*sizes):
        return len(parts) <= _LARGEST_FREE_EXPRESSION
    if isinstance(body, Apply) and body.op == "cast":
        [operand] = body.operands
        body = operand if operand.dtype.itemsize <= body.dtype.itemsize else body
    return isinstance(body, Load) and not lookups_in(*body.indices)


def _size(node: Node) -> int:
    return len(subexpressions(*node.op.exprs()))


def _hops(node: Node) -> int:
    return max((expr.hops for expr in node.op.exprs()), default=0)


def _inline_single_uses(graph: Graph) -> Graph:
    """Consumers come first, so that a map whose readers have merged has only one left."""
    nodes = dict(enumerate(graph))
    readers: dict[Value, set[int]] = {value: {_CALLER} for value in graph.outputs}
    refusals, latest = list(graph.refusals), _latest_contractions(graph)
    for position in reversed(range(len(graph.nodes))):
        node, home = nodes[position], position
        found = readers.get(node.output, set()) if isinstance(node.op, Map) else set()
        if len(found) == 1 and found != {_CALLER}:
            [reader] = found
            merged = inlined(nodes[reader], {node.output: node})
            reason = _obstacle(node, nodes[reader], merged)
            if latest[position] not in (None, latest[reader]) and as_encoding(node.op.exprs()[0]):
                reason = "the codes are smaller to store than the sums that they come from"
            if reason:
                refusals.append(Refusal(node.origins, nodes[reader].origins, reason))
            else:
                nodes[reader], home = merged, reader
                del nodes[position]
        for value in node.inputs:
            readers.setdefault(value, set()).add(home)
    return graph.with_nodes(nodes.values(), refusals=tuple(refusals)).pruned()


def _latest_contractions(graph: Graph) -> list[int | None]:
    """Return for each map the position of the contraction that it could be the epilogue of."""
    heads: dict[Value, int] = {}
    for position, node in enumerate(graph):
        if isinstance(node.op, Contract):
            heads[node.output] = position
        elif isinstance(node.op, Map) and (found := [heads[v] for v in node.inputs if v in heads]):
            heads[node.output] = max(found)
    return [heads.get(node.output) if isinstance(node.op, Map) else None for node in graph]


def _is_copied_anyway(producer: Node, contraction: Node) -> bool:
    """A right operand that is read across its rows gets copied, which can include a cheap step."""
    left, right = contraction.op.exprs()
    columns = loop_variables(dims.indices(contraction.output.shape))[-1:]
    is_across = isinstance(right, Load) and not variables_of(*right.indices[-1:]) & set(columns)
    is_read = any(access.source is producer.output for access in left.loads)
    return is_across and not is_read and _size(producer) <= 4


def _shares_work(node: Node) -> bool:
    """Return whether a short outer loop selects among expressions of the same loads."""
    [body] = node.op.exprs()
    if not (isinstance(body, Apply) and body.op == "select"):
        return False
    test, chosen, otherwise = body.operands
    outer = loop_variables(dims.indices(node.output.shape))[:-1]
    is_unrolled = any(loop in test.variables for loop in selectors(body).intersection(outer))
    return is_unrolled and not set(chosen.loads).isdisjoint(otherwise.loads)


def _obstacle(producer: Node, reader: Node, merged: Node) -> str | None:
    value = producer.output
    if value in merged.inputs:
        return "the consumer needs the whole tensor in memory"
    if isinstance(reader.op, Contract):
        changed = (new for new, old in zip(merged.op.exprs(), reader.op.exprs()) if new is not old)
        if all(map(as_padded_load, changed)) or _is_copied_anyway(producer, reader):
            return None
        return "a contraction reads each element many times"
    points = dims.product([*reader.outputs[0].shape, *reader.op.sizes()])
    if len(loads_of(reader, value)) > 1 or dims.typical(points) > dims.typical(value.size):
        return "the consumer would compute each element more than once"
    if _shares_work(producer):
        return "neighbouring elements share their work, as those of a butterfly do"
    if _size(merged) > _LARGEST_EXPRESSION:
        return "the expression would be too large"
    if _hops(merged) > max(_hops(producer), _hops(reader), _MOST_HOPS):
        return "too many loads would each wait for the one before"
    return None
