"""Attention over a cache is `weights @ values`, where the weights are exp(score - shift) * scale.

The shift and the scale follow from the scores' peak and the exponentials' total, in a way that
differs from model to model. So the nodes that compute them stay, and only the two reductions and
the product with the values change: each now combines the results of an `Attention`'s parts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import networkx as nx

from onnxc.ir.arithmetic import exp, where
from onnxc.ir.dtypes import FLOAT32, highest
from onnxc.ir.expr import Expr, Load, Rewriter, binding, const, load, scalar
from onnxc.ir.graph import Check, Graph, Node, Op, merged_origins
from onnxc.ir.machine import Machine
from onnxc.ir.primitives import Attention, Contract, Map, Reduce, Update
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Shape, Size
from onnxc.ir.symbolic.indexing import reshaped
from onnxc.ir.symbolic.polynomial import Atom
from onnxc.ir.values import Value
from onnxc.passes.fusion.softmax import SUM, Softmax, uncast
from onnxc.passes.generation.step import DecoderStep

# Few queries are shared among threads by their keys. Many are cut only so that a running sum
# never has enough terms to lose accuracy.
_FEW_QUERIES, _BLOCKS_FOR_FEW, _BLOCKS_FOR_MANY = 48, 2, 128


def stream_attention(graph: Graph, machine: Machine, step: DecoderStep) -> Graph:
    """Take attention through a cache a block of keys at a time, with a running softmax."""
    if not machine.has_microkernels:
        return graph
    scoring, panels = _scoring(graph), _Panels(machine)
    replacements: dict[Node, list[Node]] = {}
    for node in graph:
        if (
            found := _CachedAttention.feeding(node, graph, scoring, step.length(graph))
        ) is not None:
            replacements |= _streamed(found, panels)
    if not replacements:
        return graph
    graph = graph.with_nodes(new for node in graph for new in replacements.get(node, [node]))
    graph = panels.installed(graph)
    places = {node: place for place, node in enumerate(graph)}
    in_order = nx.lexicographical_topological_sort(graph.dependencies, places.__getitem__)
    return graph.with_nodes(in_order).pruned()


def _cache_of(node: Node, graph: Graph) -> Value | None:
    """Return the cache, as [batch, head, row, feature], that a product multiplies by."""
    if not isinstance(node.op, Contract) or len(node.op.extents) != 1:
        return None
    access = uncast(node.op.right)
    if not isinstance(access, Load) or node.output.dtype != FLOAT32:
        return None
    cache, maker = access.source, graph.producers.get(access.source)
    is_cache = maker and isinstance(maker.op, Update) and len(cache.shape) == 4
    return cache if is_cache and isinstance(cache.shape[3], int) and cache.shape[3] > 1 else None


def _scoring(graph: Graph) -> dict[Value, Node]:
    """Return the products with caches, and the maps that follow from them."""
    found: dict[Value, Node] = {}
    for node in graph:
        follows = isinstance(node.op, Map) and not found.keys().isdisjoint(node.inputs)
        if follows or _cache_of(node, graph):
            found[node.output] = node
    return found


@dataclass(frozen=True)
class _Grid:
    """Where one attention's scores are: the queries, as [batch, head, group, token], and the keys.

    Exporters merge and split those axes as they like, but keep their order.
    """

    rows: Shape
    length: Size

    @property
    def at(self) -> Shape:
        return dims.indices(self.rows)

    @property
    def key(self) -> Size:
        return dims.index("k0", self.length)

    def entering(self, rows: Shape) -> Rewriter:
        """Return what puts an expression of a node's indices into those of this grid."""
        return Rewriter(binding(dims.indices(rows), reshaped(self.at, self.rows, rows)))

    def leaving(self, rows: Shape) -> Rewriter:
        """Return what puts an expression of this grid's indices into those of a node."""
        return Rewriter(binding(self.at, reshaped(dims.indices(rows), rows, self.rows)))


@dataclass(frozen=True)
class _CachedAttention:
    """The nodes of one attention, and its expressions over the `grid`. `query` is also over k0."""

    grid: _Grid
    softmax: Softmax
    product: Node
    peak: Node
    total: Node
    mix: Node
    keys: Value
    values: Value
    query: Expr
    score: Expr

    @classmethod
    def feeding(
        cls, mix: Node, graph: Graph, scoring: Mapping[Value, Node], tokens: Size
    ) -> _CachedAttention | None:
        """Return the attention that ends in this node, if one does."""
        if (values := _cache_of(mix, graph)) is None:
            return None
        (batch, heads, _, width), (*rows, _) = values.shape, mix.output.shape
        group = mix.output.size // (batch * heads * tokens * width)
        grid = _Grid((batch, heads, group, tokens), mix.op.sizes()[0])
        if not isinstance(group, int) or dims.product(grid.rows) != dims.product(rows):
            return None
        weight, value = map(grid.entering(tuple(rows)), mix.op.exprs())
        feature = dims.indices(mix.output.shape)[-1]
        if uncast(value) is not load(values, (*grid.at[:2], grid.key, feature)):
            return None
        if (softmax := Softmax.of(weight, grid.length, graph, scoring)) is None:
            return None
        for access in softmax.peak, softmax.total:
            if access.indices != reshaped(grid.at, grid.rows, access.source.shape):
                return None
        loads = [x for x in softmax.score.loads if x.source in scoring and softmax.varies(x)]
        if len(loads) != 1:
            return None

        product, peak, total = (
            graph.producers[x.source] for x in (*loads, softmax.peak, softmax.total)
        )
        keys = _cache_of(product, graph)
        if keys is None or keys is values or keys.shape[:2] != (batch, heads):
            return None
        here = Rewriter(binding(dims.indices(product.output.shape), loads[0].indices))
        query, key = map(here, product.op.exprs())
        own = load(keys, (*grid.at[:2], grid.key, dims.index("k0", keys.shape[3])))
        if softmax.varies(query) or uncast(key) is not own:
            return None
        score = Rewriter(replaced={loads[0]: Attention.PRODUCT})(softmax.score)
        return cls(grid, softmax, product, peak, total, mix, keys, values, query, score)


def _streamed(old: _CachedAttention, panels: _Panels) -> dict[Node, list[Node]]:
    """Return the nodes to put in place of the two reductions and the last product."""
    grid, origins = old.grid, merged_origins([old.product, old.peak, old.mix])
    batch, heads, group, tokens = grid.rows
    nodes: list[Node] = []

    def emit(op: Op, *shapes: Shape) -> tuple[Value, ...]:
        nodes.append(Node(op, tuple(Value(FLOAT32, shape) for shape in shapes), origins))
        return nodes[-1].outputs

    def by_row(row: Size) -> dict[Atom, Size]:
        """A token's queries are neighbours, so that a mask hides the same keys from them."""
        return binding(grid.at[2:], (row % group, row // group))

    # A head's queries become the rows of one matrix, which meets each part of the keys.
    count, depth = tokens * group, old.keys.shape[3]
    shape: Shape = batch, heads, count, depth
    *_, row, feature = dims.indices(shape)
    as_rows = Rewriter(by_row(row) | binding([dims.index("k0", depth)], [feature]))
    [queries] = emit(Map(as_rows(old.query)), shape)

    is_many = dims.is_less(_FEW_QUERIES, count)
    span = dims.choose(is_many, _BLOCKS_FOR_MANY, _BLOCKS_FOR_FEW) * Attention.BLOCK
    parts = dims.ceil_div(grid.length, span)
    shape = batch, heads, parts, count
    score = Rewriter(by_row(dims.indices(shape)[3]))(old.score)
    caches = panels.of_keys(old.keys), panels.of_values(old.values)
    attention = Attention(grid.length, score, queries, *caches, span)
    peaks, totals, sums = emit(attention, shape, shape, (*shape, old.values.shape[3]))

    # A part's results count by how its own peak compares with the model's shift.
    part = dims.index("k0", parts)
    place = (*grid.at[:2], part, grid.at[3] * group + grid.at[2])
    as_axis = Rewriter(binding([part], dims.indices(shape := (*grid.rows, parts))[-1:]))
    [shares] = emit(Map(as_axis(exp(load(peaks, place) - old.softmax.shift))), shape)
    share = load(shares, (*grid.at, part))

    def over_parts(node: Node, term: Expr) -> Node:
        assert isinstance(node.op, Reduce)
        own = grid.leaving(node.output.shape)(term)
        return replace(node, op=replace(node.op, extents=(parts,), terms=(own,)))

    at = dims.indices(shape := old.mix.output.shape)
    own = grid.leaving(shape[:-1])
    term = load(sums, (*own.shape(place), at[-1])) * own(share)
    [mixed] = emit(Reduce((parts,), (term,), (const(0, FLOAT32),), SUM), shape)
    result = load(mixed, at) * own(old.softmax.scale)
    if old.softmax.zeroes_nans:
        result = where(own(old.softmax.scale) < highest(FLOAT32), result, 0)
    return {
        old.peak: [*nodes[:2], over_parts(old.peak, load(peaks, place))],
        old.total: [nodes[2], over_parts(old.total, load(totals, place) * share)],
        old.mix: [nodes[3], replace(old.mix, op=Map(result))],
    }


class _Panels:
    """Caches in the layouts that a microkernel multiplies by, so that no step has to pack them."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._layouts: dict[Value, tuple[Value, Callable[[Shape], Shape]]] = {}

    def of_keys(self, cache: Value) -> Value:
        (batch, heads, rows, depth), lanes = cache.shape, self._lanes(Attention.BLOCK)
        shape = batch, heads, rows // lanes, depth, lanes
        return self._moved(cache, shape, lambda i: (*i[:2], i[2] // lanes, i[3], i[2] % lanes))

    def of_values(self, cache: Value) -> Value:
        batch, heads, rows, width = cache.shape
        block, lanes = Attention.BLOCK, self._lanes(width)
        shape = batch, heads, rows // block, dims.ceil_div(width, lanes), block, lanes
        return self._moved(
            cache,
            shape,
            lambda i: (*i[:2], i[2] // block, i[3] // lanes, i[2] % block, i[3] % lanes),
        )

    def _lanes(self, columns: Size) -> int:
        operand, step = Attention.PRODUCT, Index("step", Attention.BLOCK)
        return self._machine.packing(operand, operand, Index("column", columns), [step]).width

    def _moved(self, cache: Value, shape: Shape, place: Callable[[Shape], Shape]) -> Value:
        return self._layouts.setdefault(cache, (Value(cache.dtype, shape), place))[0]

    def installed(self, graph: Graph) -> Graph:
        """Return the graph with the inputs and the updates of the new layouts."""
        states: dict[Value, Value] = {}

        def rewrite(node: Node) -> list[Node]:
            if not isinstance(op := node.op, Update) or node.output not in self._layouts:
                return [node]
            panels, place = self._layouts[node.output]
            state = states[op.state] = Value(panels.dtype, panels.shape, op.state.name)
            update = replace(op, state=state, target=tuple(map(scalar, place(op.target_indices))))
            restorer = Map(load(panels, place(dims.indices(node.output.shape))))
            return [Node(update, (panels,), node.origins), replace(node, op=restorer)]

        graph = graph.rewritten(rewrite)
        rest = next(iter(states)).shape[2] % Attention.BLOCK
        whole = Check(rest, "==", 0, "the cache's rows beyond its whole blocks", None)
        inputs = tuple(states.get(value, value) for value in graph.inputs)
        return replace(graph, inputs=inputs, checks=(*graph.checks, whole))
