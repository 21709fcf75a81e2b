"""Run a graph with NumPy: to fold constants, and as the reference for every later stage.

Beyond its operands and results, a primitive needs only a bounded amount of memory.
"""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import singledispatch

import numpy as np

from onnxc.errors import InputError, UnsupportedError
from onnxc.ir.dtypes import INT64, Array
from onnxc.ir.evaluation import reductions
from onnxc.ir.evaluation.arrays import Grid
from onnxc.ir.evaluation.boxes import runs, shape_of
from onnxc.ir.evaluation.copying import copy_into
from onnxc.ir.expr import Const, Expr, Rewriter, binding, load, scalar
from onnxc.ir.graph import Check, Graph, Node, Op
from onnxc.ir.primitives import (
    Attention,
    Bind,
    Contract,
    Entropy,
    Fused,
    If,
    Loop,
    Map,
    Operator,
    PythonCall,
    Reduce,
    Scan,
    Scatter,
    Sort,
    Update,
    View,
    WholeAttention,
)
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape, Size, Symbol
from onnxc.ir.symbolic.indexing import Flattener, Loops, loop_variables, ravel
from onnxc.ir.symbolic.polynomial import Atom, as_atom
from onnxc.ir.values import Value
from onnxc.runtime.python_steps.handles import Table

Observer = Callable[[Node, Sequence[Array]], None]


class Frame:
    """The values and symbols that are known so far in one run."""

    def __init__(
        self,
        symbols: Mapping[Atom, int] | None = None,
        observer: Observer | None = None,
        table: Table | None = None,
    ):
        self.symbols = dict(symbols or {})
        self.values: dict[Value, Array] = {}
        self.observer = observer
        self.draws = itertools.count()
        self.table = table or Table([""])
        self._pending: list[Check] = []

    def __getitem__(self, value: Value) -> Array:
        return self.values[value] if value.data is None else np.asarray(value.data)

    def size(self, size: Size) -> int:
        return dims.evaluate(size, self.symbols)

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self.size, shape))

    def run(self, graph: Graph, inputs: Sequence[Array] = ()) -> list[Array]:
        """Run a graph whose parameters are bound, and return its outputs."""
        self.values.update(zip(graph.inputs, inputs, strict=True))
        for symbol in graph.binders:
            self.symbols.pop(symbol, None)  # left by an earlier iteration
        self._pending += graph.checks
        self._run_checks()
        last_readers = {value: node for node in graph for value in node.inputs}
        kept = set(graph.outputs)
        arenas: dict[int, Array] = {}
        for node in graph:
            results = self.run_node(node)
            if graph.plan is not None:
                self._place(graph, node, arenas)
            if self.observer:
                self.observer(node, results)
            for value in node.inputs:
                if last_readers[value] is node and value in graph.producers and value not in kept:
                    del self.values[value]
        return [self[value] for value in graph.outputs]

    def run_node(self, node: Node) -> list[Array]:
        results = evaluate_op(node.op, node.outputs, self)
        self.values.update(zip(node.outputs, results, strict=True))
        if node.op.binds():
            self._run_checks()
        return results

    def bind_axes(
        self, symbols: Iterable[Symbol], values: Iterable[Value], arrays: Iterable[Array]
    ) -> None:
        """Give each of the symbols the size of the axis that it stands for."""
        wanted = set(symbols)
        for value, array in zip(values, arrays):
            for size, extent in zip(value.shape, array.shape, strict=True):
                if (atom := as_atom(size)) in wanted:
                    self.symbols[atom] = extent

    def grid(self, shape: Shape, extents: Shape, exprs: Iterable[Expr]) -> Grid:
        """Return expressions at the points of i... and k..."""
        flatten = Flattener()
        groups = (dims.indices(shape), dims.indices(extents, "k"))
        variables = tuple(tuple(loop_variables(group)) for group in groups)
        loops = Loops(variables, tuple(map(flatten, exprs))).split()

        def read(twin: Value) -> Array:
            return np.ravel(self[flatten.originals[twin]])

        return Grid(loops, self.symbols, read)

    def _run_checks(self) -> None:
        pending, self._pending = self._pending, []
        for check in pending:
            if not check.symbols <= self.symbols.keys():
                self._pending.append(check)
            elif not check.holds(left := self.size(check.left), right := self.size(check.right)):
                raise InputError(check.explanation.format(left, right))

    def _place(self, graph: Graph, node: Node, arenas: dict[int, Array]) -> None:
        """Move a node's results to their planned places, where a bad plan will damage them."""
        assert graph.plan is not None
        for value in node.outputs:
            result = self.values[value]
            if (place := graph.plan.placements.get(value)) is not None:
                if place.arena not in arenas:
                    size = self.size(graph.plan.arenas[place.arena])
                    arenas[place.arena] = np.zeros(size, np.uint8)
                room = arenas[place.arena][self.size(place.offset) :][: result.nbytes]
                self.values[value] = room.view(value.dtype).reshape(result.shape)
                self.values[value][...] = result
            elif not isinstance(node.op, View):
                self.values[value] = result.copy()


@singledispatch
def evaluate_op(op: Op, outputs: tuple[Value, ...], frame: Frame) -> list[Array]:
    raise NotImplementedError(type(op).__name__)


@evaluate_op.register
def _map(op: Map, outputs: tuple[Value, ...], frame: Frame) -> list[Array]:
    return [_tabulate(op.body, outputs[0].shape, frame)]


def _tabulate(body: Expr, shape: Shape, frame: Frame) -> Array:
    if 0 in frame.shape(shape):
        return np.zeros(frame.shape(shape), body.dtype)
    grid = frame.grid(shape, (), [body])
    result = np.empty(grid.shape, body.dtype)
    for box in runs(grid.shape, grid.chunk):
        copy_into(result[box] if box else result, grid.part(box).full(grid.exprs[0]))
    return result.reshape(frame.shape(shape))


@evaluate_op.register
def _reduce(op: Reduce, outputs: tuple[Value, ...], frame: Frame) -> list[Array]:
    shape = frame.shape(outputs[0].shape)
    totals = [_tabulate(identity, outputs[0].shape, frame) for identity in op.identity]
    if 0 in shape or 0 in frame.shape(op.extents):
        return totals
    terms = reductions.reduce_terms(frame.grid(outputs[0].shape, op.extents, op.terms), op.combine)
    return reductions.combined(op.combine, totals, [term.reshape(shape) for term in terms])


@evaluate_op.register
def _contract(op: Contract, outputs: tuple[Value, ...], frame: Frame) -> list[Array]:
    shape = frame.shape(outputs[0].shape)
    if 0 in shape or 0 in frame.shape(op.extents):
        return [np.zeros(shape, outputs[0].dtype)]
    sums = reductions.contract_terms(frame.grid(outputs[0].shape, op.extents, op.exprs()))
    return [np.asarray(sums, order="C").reshape(shape)]


@evaluate_op.register
def _scan(op: Scan, outputs: tuple[Value, ...], frame: Frame) -> list[Array]:
    result = _tabulate(op.term, outputs[0].shape, frame)
    assert isinstance(op.identity, Const)
    if result.size:
        reductions.scan_in_place(np.moveaxis(result, op.axis, -1), op.identity.value, op.combine)
    return [result]


@evaluate_op.register
def _scatter(op: Scatter, outputs: tuple[Value, ...], frame: Frame) -> list[Array]:
    initial = _tabulate(op.initial, outputs[0].shape, frame)
    if 0 in frame.shape(op.extents):
        return [initial]
    offset = scalar(ravel(op.target_indices, outputs[0].shape))
    grid = frame.grid((), op.extents, [op.when, offset, op.term])
    return [reductions.scatter_terms(initial.ravel(), grid, op.combine).reshape(initial.shape)]


@evaluate_op.register
def _update(op: Update, outputs: tuple[Value, ...], frame: Frame) -> list[Array]:
    state = frame[op.state].copy()
    if 0 not in frame.shape(op.extents):
        offset = scalar(ravel(op.target_indices, op.state.shape))
        grid = frame.grid((), op.extents, [offset, op.term])
        offsets, terms = map(grid.full, grid.exprs)
        state.put(offsets, terms)
    return [state]


@evaluate_op.register
def _whole_attention(op: WholeAttention, outputs: tuple[Value, ...], frame: Frame) -> list[Array]:
    def tensor(shape: Shape, array: Array) -> Value:
        frame.values[value := Value(array.dtype, shape)] = array
        temporaries.append(value)
        return value

    def summed(shape: Shape, extent: Size, left: Expr, right: Expr) -> Value:
        product = Contract((extent,), left, right)
        return tensor(shape, *_contract(product, (Value(left.dtype, shape),), frame))

    temporaries: list[Value] = []
    shape, at = outputs[0].shape, dims.indices(outputs[0].shape)
    scoring = op.score.variables | op.query.variables | op.key.variables
    rows = tuple(size if as_atom(index) in scoring else 1 for index, size in zip(at, shape))
    grid, steps = (*rows, op.length), dims.indices(op.sizes(), "k")
    on_grid = Rewriter(binding(steps, [dims.indices(grid)[-1], dims.index("k0", op.depth)]))
    products = load(summed(grid, op.depth, on_grid(op.query), on_grid(op.key)), dims.indices(grid))
    scores = _tabulate(Rewriter(replaced={op.PRODUCT: products})(on_grid(op.score)), grid, frame)
    peaks = np.asarray(scores.max(-1, initial=op.FLOOR))
    weights = np.exp(scores - peaks[..., None])
    weight = load(tensor(grid, weights), (*at, steps[0]))
    accumulators = {
        op.PEAK: load(tensor(rows, peaks), at),
        op.TOTAL: load(tensor(rows, np.asarray(weights.sum(-1))), at),
        op.SUM: load(summed(shape, op.length, weight, op.value), at),
    }
    result = _tabulate(Rewriter(replaced=accumulators)(op.result), shape, frame)
    for value in temporaries:
        del frame.values[value]
    return [result]


@evaluate_op.register
def _attention(op: Attention, outputs: tuple[Value, ...], frame: Frame) -> list[Array]:
    length, span = frame.shape(op.sizes())
    queries, panels, blocks = (frame[x].astype(outputs[0].dtype) for x in op.arguments())
    keys = np.concatenate(np.moveaxis(panels, 2, 0), axis=-1)[..., :length]
    rows = blocks.swapaxes(3, 4).reshape(*blocks.shape[:2], blocks.shape[2] * op.BLOCK, -1)
    values = rows[..., : frame.size(outputs[2].shape[-1])]
    products = Value(queries.dtype, (*op.queries.shape[:3], op.length))
    frame.values[products] = queries @ keys
    at = dims.indices(products.shape)
    row, key = dims.indices(outputs[0].shape)[3], dims.index("k0", op.length)
    by_product = Rewriter(binding([row, key], at[2:]), replaced={op.PRODUCT: load(products, at)})
    scores = _tabulate(by_product(op.score), products.shape, frame)
    del frame.values[products]
    parts = []
    for start in range(0, length, span):
        own = slice(start, min(start + span, length))
        peaks = scores[..., own].max(-1, initial=op.FLOOR)
        weights = np.exp(scores[..., own] - peaks[..., None])
        parts.append((peaks, weights.sum(-1), weights @ values[:, :, own]))
    return [np.stack(results, axis=2) for results in zip(*parts)]


@evaluate_op.register
def _sort(op: Sort, outputs: tuple[Value, ...], frame: Frame) -> list[Array]:
    shape = frame.shape(outputs[0].shape)
    if 0 in shape:
        return [np.zeros(shape, output.dtype) for output in outputs]
    grid = frame.grid(outputs[0].shape[:-1], (op.extent,), [op.key])
    rows, length = grid.shape[: grid.outer], frame.size(op.extent)
    whole_row = tuple(slice(0, extent) for extent in grid.shape[grid.outer :])
    smallest, positions = (np.empty((*rows, shape[-1]), output.dtype) for output in outputs)
    for box in runs(rows, grid.chunk // length):
        keys = grid.part(box + whole_row).full(grid.exprs[0]).reshape(*shape_of(box), length)
        positions[box] = order = np.argsort(keys, kind="stable")[..., : shape[-1]]
        smallest[box] = np.take_along_axis(keys, order, -1)
    return [smallest.reshape(shape), positions.reshape(shape)]


@evaluate_op.register
def _entropy(op: Entropy, outputs: tuple[Value, ...], frame: Frame) -> list[Array]:
    return [np.array(next(frame.draws) if op.reproducible else secrets.randbits(63), INT64)]


@evaluate_op.register
def _bind(op: Bind, outputs: tuple[Value, ...], frame: Frame) -> list[Array]:
    frame.symbols[op.symbol] = int(frame[op.source].flat[op.position])
    return []


@evaluate_op.register
def _view(op: View, outputs: tuple[Value, ...], frame: Frame) -> list[Array]:
    run = np.ravel(frame[op.source])[frame.size(op.start) :][: frame.size(outputs[0].size)]
    return [run.reshape(frame.shape(outputs[0].shape))]


@evaluate_op.register
def _python_call(op: PythonCall, outputs: tuple[Value, ...], frame: Frame) -> list[Array]:
    shapes = [frame.shape(op.expected(output)) for output in outputs]
    results = op.step.run(frame.table, [frame[value].copy() for value in op.operands], shapes)
    frame.bind_axes(op.symbols, outputs, results)
    return results


@evaluate_op.register
def _if(op: If, outputs: tuple[Value, ...], frame: Frame) -> list[Array]:
    results = frame.run(op.then if frame.size(op.condition) else op.otherwise)
    frame.bind_axes(op.symbols, outputs, results)
    return results


@evaluate_op.register
def _loop(op: Loop, outputs: tuple[Value, ...], frame: Frame) -> list[Array]:
    carried = [frame[value] for value in op.initial]
    stacks: list[list[Array]] = [[] for _ in outputs[len(carried) :]]
    iteration, limit = 0, frame.size(op.limit)
    while iteration < limit and (not op.conditional or carried[0].item()):
        frame.symbols[op.body.parameters[0]] = iteration
        frame.bind_axes(op.body.parameters[1:], op.body.inputs, carried)
        results = frame.run(op.body, carried)
        carried = results[: len(carried)]
        for stack, result in zip(stacks, results[len(carried) :]):
            if stack and stack[0].shape != result.shape:
                raise InputError("a loop's stacked output changed shape between iterations")
            stack.append(result)
        iteration += 1
    frame.symbols.update(dict.fromkeys(op.symbols, 0))
    stacked = [
        np.stack(stack) if stack else np.zeros(frame.shape(output.shape), output.dtype)
        for stack, output in zip(stacks, outputs[len(carried) :])
    ]
    frame.bind_axes(op.symbols, outputs, carried + stacked)
    return carried + stacked


@evaluate_op.register
def _fused(op: Fused, outputs: tuple[Value, ...], frame: Frame) -> list[Array]:
    return frame.run(op.body)


@evaluate_op.register
def _operator(op: Operator, outputs: tuple[Value, ...], frame: Frame) -> list[Array]:
    if op.body is None:
        raise UnsupportedError(f"{op.op_type} has no definition")
    return frame.run(op.body)
