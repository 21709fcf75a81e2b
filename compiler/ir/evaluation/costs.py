"""How much arithmetic and memory a graph needs, once its inputs' sizes are known."""

from collections.abc import Iterable, Mapping
from itertools import accumulate

from onnxc.ir.dtypes import is_float
from onnxc.ir.evaluation import scalar_ops
from onnxc.ir.expr import Apply, Expr, subexpressions
from onnxc.ir.graph import Graph, Node
from onnxc.ir.primitives import (
    Attention,
    Contract,
    If,
    Loop,
    Reduce,
    Scatter,
    Sort,
    Update,
    View,
    WholeAttention,
)
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Size
from onnxc.ir.symbolic.polynomial import Atom
from onnxc.ir.values import Value

_NOT_ARITHMETIC = frozenset(["bitcast", "cast", "guard", "select"])
# What NumPy takes for one element, where a simple operation takes 1.
_NUMPY_COSTS = dict.fromkeys(scalar_ops.TRANSCENDENTAL, 8) | {"erf": 128}
_SORTING_COST = 64
_BLAS_GAIN = 32


class Costs:
    """A size that depends on data counts as its least value, and a `while` loop as one trip."""

    def __init__(self, symbols: Mapping[Atom, int]) -> None:
        self._symbols = symbols
        self._sizes: dict[Size, int] = {}

    def size(self, size: Size) -> int:
        if size not in self._sizes:
            self._sizes[size] = dims.evaluate(size, self._value)
        return self._sizes[size]

    def _value(self, symbol: Atom) -> int:
        return self._symbols.get(symbol, int(max(symbol.low, 0)))

    def operations(self, nodes: Iterable[Node]) -> int:
        """A multiply-add is two operations, and a function such as `exp` is one."""
        return sum(map(self._operations, nodes))

    def _operations(self, node: Node) -> int:
        op = node.op
        if bodies := [self.operations(body) for body in op.graphs()]:
            trips = self.size(op.limit) if isinstance(op, Loop) and not op.conditional else 1
            return max(bodies) if isinstance(op, If) else trips * sum(bodies)
        if not op.exprs():
            return 0
        shape = node.outputs[0].shape
        if isinstance(op, Contract):
            return 2 * self._points(*shape, *op.extents)
        if isinstance(op, WholeAttention):
            scoring = op.query.variables | op.key.variables | op.score.variables
            products = self._points(*(v.extent for v in scoring if isinstance(v, Index)))
            return 2 * (products + self._points(*shape, op.length))
        if isinstance(op, Attention):
            features = op.queries.shape[-1] + node.outputs[2].shape[-1]
            return 2 * self._points(*op.queries.shape[:-1], op.length, features)
        exprs = subexpressions(*op.exprs())
        each = sum(isinstance(e, Apply) and e.op not in _NOT_ARITHMETIC for e in exprs if e.loads)
        if isinstance(op, Reduce):
            return (each + len(op.combine)) * self._points(*shape, *op.extents)
        return each * self._points(*(op.extents if isinstance(op, Update) else shape))

    def _points(self, *extents: Size) -> int:
        return self.size(dims.product(extents))

    def evaluation_work(self, node: Node) -> int:
        """Return about how many array elements the evaluator computes for a node without loops."""
        op = node.op
        if op.graphs() or not op.exprs():
            return sum(self.evaluation_work(member) for body in op.graphs() for member in body)
        size, steps = self.size(node.outputs[0].size), self._points(*op.sizes())
        work = size + sum(map(self._expression_work, subexpressions(*op.exprs())))
        if isinstance(op, Contract):
            return work + size * steps // (_BLAS_GAIN if is_float(op.left.dtype) else 1)
        if isinstance(op, Sort):
            return work + self._points(*node.outputs[0].shape[:-1], steps) * _SORTING_COST
        return work + steps * (_SORTING_COST if isinstance(op, Scatter) else size)

    def _expression_work(self, expr: Expr) -> int:
        points = self._points(*(v.extent for v in expr.variables if isinstance(v, Index)))
        return points * (_NUMPY_COSTS.get(expr.op, 1) if isinstance(expr, Apply) else 1)

    def traffic(self, node: Node) -> int:
        """Return the bytes that a kernel must read and write, if it touches each element once."""
        if isinstance(op := node.op, Update):
            return 2 * self._points(*op.extents) * op.state.dtype.itemsize
        if isinstance(op, Attention):
            features = op.queries.shape[-1] + node.outputs[2].shape[-1]
            return self._points(*op.keys.shape[:2], op.length, features) * op.keys.dtype.itemsize
        reads: dict[Value, int] = {}
        for member in (node, *(m for body in node.op.graphs() for m in body.walk())):
            for access in {access for expr in member.op.exprs() for access in expr.loads}:
                # A lookup in a large table reads only the rows that it picks.
                points = self._points(*member.outputs[0].shape, *member.op.sizes())
                reads[access.source] = reads.get(access.source, 0) + points
        read = (min(reads.get(v, 0), self.size(v.size)) * v.dtype.itemsize for v in node.inputs)
        return sum(read) + sum(self.size(value.nbytes) for value in node.outputs)

    def arena_bytes(self, graph: Graph) -> int:
        """Return the size of the arenas of a planned graph, with those of its bodies."""
        graphs = (graph, *(body for node in graph.walk() for body in node.op.graphs()))
        return sum(self.size(size) for each in graphs if each.plan for size in each.plan.arenas)

    def peak_bytes(self, graph: Graph) -> int:
        """Return the most memory in use at once, without the inputs and the constants."""
        if graph.plan:
            return self.arena_bytes(graph) + sum(self.size(v.nbytes) for v in graph.outputs)
        last_uses = {value: position for position, n in enumerate(graph) for value in n.inputs}
        last_uses |= dict.fromkeys(graph.outputs, len(graph.nodes) - 1)
        changes = [0] * (len(graph.nodes) + 1)
        for position, node in enumerate(graph):
            for value in () if isinstance(node.op, View | Update) else node.outputs:
                changes[position] += self.size(value.nbytes)
                changes[last_uses.get(value, position) + 1] -= self.size(value.nbytes)
        return max(accumulate(changes))
