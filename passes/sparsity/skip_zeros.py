"""Keep one-hot codes and counts of words sparse, from where they are made to their products."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onnxc.ir.arithmetic import where
from onnxc.ir.dtypes import BOOL, INT32, INT64, Array, is_float
from onnxc.ir.evaluation.deferred import evaluated
from onnxc.ir.expr import (
    Apply,
    Const,
    Expr,
    Load,
    Rewriter,
    binding,
    const,
    guard,
    load,
    lookups_in,
    scalar,
)
from onnxc.ir.graph import Graph, Node
from onnxc.ir.machine import Machine
from onnxc.ir.patterns import is_weight
from onnxc.ir.primitives import Contract, Map, Reduce, Scatter, Sort, accumulator, incoming
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape, Size
from onnxc.ir.symbolic.indexing import ravel, unravel
from onnxc.ir.symbolic.polynomial import as_atom, variables_of
from onnxc.ir.tracing.builder import Builder, current
from onnxc.ir.tracing.tensor import Tensor, constant, full, scan, tabulate
from onnxc.ir.values import Value
from onnxc.passes.sparsity.propagation import Matrix, mapped, segments_of, with_operands
from onnxc.passes.sparsity.segments import Segment, Sparse, densified, product, reduction

_NARROWEST_TALLY = 1024  # a few passes over a shorter row cost less than sorting its entries
_WIDEST = 1 << 24  # the pass lists a matrix's columns
_IDEMPOTENT = ("min", "max", "and", "or")


def skip_zeros(graph: Graph, machine: Machine) -> Graph:
    """Compute only the terms of sums and products that one-hot codes or counts make nonzero.

    Each tensor that is known to be sparse also keeps a dense form, which goes if nothing reads it.
    """
    rewriter = _SparseRewriter(graph)
    rewritten = graph.rewritten(rewriter.rewrite)
    return rewritten.pruned() if rewriter.known else graph


class _SparseRewriter:
    def __init__(self, graph: Graph) -> None:
        self._producers = graph.producers
        self.known: dict[Value, Sequence[Segment]] = {}

    def rewrite(self, node: Node) -> list[Node]:
        is_source = isinstance(node.op, Scatter) or _one_hot_test(node) is not None
        if not is_source and self.known.keys().isdisjoint(node.inputs):
            return [node]
        with Builder().active() as builder:
            result = self._replacement(node)
        nodes = [replace(new, origins=node.origins) for new in builder.nodes]
        if result is None:
            return [*nodes, node]
        return [*nodes[:-1], replace(nodes[-1], outputs=node.outputs)]

    def _replacement(self, node: Node) -> Tensor | None:
        """Trace the sparse form of the result. Return its dense form, if that has changed."""
        op = node.op
        if len(node.outputs) != 1:
            return None
        shape = node.output.shape
        has_wide_sum = len(op.sizes()) == 1 and _is_wide(*op.sizes())
        if isinstance(op, Contract) and has_wide_sum:
            return self._product(op, shape)
        if isinstance(op, Reduce) and has_wide_sum:
            return self._reduction(op, shape)
        if not shape or not _is_wide(shape[-1]):
            return None
        if isinstance(op, Scatter) and (tally := self._tally(op, shape)):
            self.known[node.output] = [tally]
        if isinstance(op, Map) and (segments := self._map(node, op)):
            self.known[node.output] = segments
            if _is_worth_scattering(segments):
                return densified(segments, shape)
        return None

    def _map(self, node: Node, op: Map) -> Sequence[Segment] | None:
        shape = node.output.shape
        as_matrix = partial(self._matrix, shape[:-1], dims.indices(shape)[-1], shape[-1])
        if (test := _one_hot_test(node)) is None:
            return self._segments(as_matrix(op.body))
        segment = _one_hot(as_matrix(op.body), as_matrix(test).element)
        return [segment] if segment else None

    def _segments(self, matrix: Matrix) -> Sequence[Segment] | None:
        segments = segments_of(matrix, self.known)
        return segments if any(isinstance(x, Sparse) for x in segments) else None

    def _matrix(self, leading: Shape, column: Size, width: Size, expr: Expr) -> Matrix:
        """Take the first axes of a primitive for rows, and one more of its loops for columns."""
        assert isinstance(width, int)
        matrix = Matrix(expr, dims.product(leading), width)
        loops = binding(dims.indices(leading), unravel(matrix.row, leading))
        loops |= binding([column], [matrix.column])
        return replace(matrix, element=Rewriter(loops, self._read_through_moves)(expr))

    def _read_through_moves(self, source: Value, at: Shape) -> Expr:
        """Otherwise a broadcast constant would look like any other matrix."""
        node = None if source in self.known else self._producers.get(source)
        body = node.op.body if node and isinstance(node.op, Map) else None
        if isinstance(body, Const | Load) and not lookups_in(*body.sizes):
            return Rewriter(binding(dims.indices(source.shape), at), self._read_through_moves)(body)
        return load(source, at)

    def _reduction(self, op: Reduce, shape: Shape) -> Tensor | None:
        [term], [identity], [combine] = op.terms, op.identity, op.combine
        [step], [width] = dims.indices(op.extents, "k"), op.extents
        operands = accumulator(0, term.dtype), incoming(0, term.dtype)
        if not isinstance(combine, Apply) or combine.operands != operands:
            return None
        segments = self._segments(self._matrix(shape, step, width, term))
        is_simple = combine.op in ("add", *_IDEMPOTENT)
        totals = reduction(segments, combine.op, identity) if segments and is_simple else None
        return None if totals is None else tabulate(shape, lambda i: totals[ravel(i, shape)])

    def _product(self, op: Contract, shape: Shape) -> Tensor | None:
        indices, [step] = dims.indices(shape), dims.indices(op.extents, "k")
        varying = (n for n, x in enumerate(indices, 1) if as_atom(x) in op.left.variables)
        axes = max(varying, default=0)
        leading, trailing = shape[:axes], shape[axes:]
        segments = self._segments(self._matrix(leading, step, op.extents[0], op.left))
        weights = self._weights(op, indices[axes:], trailing) if segments else None
        sums = product(segments, weights) if segments and weights is not None else None
        if sums is None:
            return None
        return tabulate(shape, lambda i: sums[ravel(i[:axes], leading), ravel(i[axes:], trailing)])

    def _weights(self, op: Contract, indices: Shape, trailing: Shape) -> Array | None:
        """Return the right operand as a constant matrix. One that is stored narrower stays so."""
        right = Rewriter(on_load=self._read_through_moves)(op.right)
        steps = dims.indices(op.extents, "k")
        is_plain = is_weight(right) and all(x.dtype == right.dtype for x in right.loads)
        is_fixed = dims.is_static(trailing) and right.variables <= variables_of(*indices, *steps)
        if not (is_plain and is_fixed and is_float(right.dtype)) or 0 in trailing:
            return None
        shape = (*op.extents, dims.product(trailing))
        step, column = dims.indices(shape)
        loops = binding([*steps, *indices], [step, *unravel(column, trailing)])
        return evaluated(Map(Rewriter(loops)(right)), shape)

    def _tally(self, op: Scatter, shape: Shape) -> Sparse | None:
        """Recognize a scatter that counts how often each column turns up in its row."""
        dtype, steps = op.term.dtype, dims.indices(op.extents, "k")
        initial, term = map(Rewriter(on_load=self._read_through_moves), (op.initial, op.term))
        if len(shape) != 2 or len(steps) != 2 or not is_float(dtype) or dtype.itemsize < 4:
            return None
        counts = initial is const(0, dtype) and term is const(1, dtype)
        adds = op.combine is accumulator(0, dtype) + incoming(0, dtype)
        is_rowwise = op.extents[0] == shape[0] and op.target[0] is scalar(steps[0])
        is_unchecked = not any(x.blame for x in lookups_in(*op.target_indices))
        width = shape[1]
        assert isinstance(width, int)
        if not (counts and adds and is_rowwise and is_unchecked) or width < _NARROWEST_TALLY:
            return None
        at = binding(steps, [*dims.indices(shape[:1]), *dims.indices(op.extents[1:], "k")])
        key = Rewriter(at)(guard(op.when, op.target[1].cast(INT32), width))
        sort = Sort(op.extents[1], key)
        ordered, _ = current().emit(sort, (INT32, op.extents), (INT64, op.extents))
        keys, lengths = _runs(Tensor(ordered), width)
        return Sparse(width, keys, lengths.cast(dtype), constant([0], dtype))


def _is_wide(size: Size) -> bool:
    return isinstance(size, int) and 1 < size <= _WIDEST


def _runs(ordered: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Give the last slot of each run of equal columns that column, and the run's length."""
    slots = ordered.shape[1]

    def start(i: Shape) -> Expr:
        is_first = ordered[i].differs(guard(scalar(i[1]) > 0, ordered[i[0], i[1] - 1], -1))
        return where(is_first, scalar(i[1]).cast(INT32), 0)

    def key(i: Shape) -> Expr:
        following = guard(scalar(i[1] + 1) < slots, ordered[i[0], i[1] + 1], width)
        return where(ordered[i].differs(following), ordered[i], -1)

    starts = scan("max", tabulate(ordered.shape, start), 1)
    lengths = tabulate(ordered.shape, lambda i: scalar(i[1] + 1).cast(INT32) - starts[i])
    return tabulate(ordered.shape, key), lengths


def _one_hot_test(node: Node) -> Apply | None:
    """Return the comparison of some code with the last index, if a map only chooses by that."""
    if not isinstance(node.op, Map) or not node.output.shape:
        return None
    test = node.op.body
    while isinstance(test, Apply) and test.op in ("cast", "select"):
        test = test.operands[0]
    if not isinstance(test, Apply) or test.op != "eq" or not _is_wide(node.output.shape[-1]):
        return None
    column, (code, index) = dims.indices(node.output.shape)[-1], test.operands
    is_code = code.loads and variables_of(column).isdisjoint(code.variables)
    return test if is_code and index is scalar(column, index.dtype) else None


def _one_hot(matrix: Matrix, test: Expr) -> Segment | None:
    if not isinstance(test, Apply) or test.op != "eq":
        return None
    codes, shape = replace(matrix, element=test.operands[0]), (matrix.rows, 1)

    def key(i: Shape) -> Expr:
        code = codes.at(*i)
        return where((code >= 0) & (code < matrix.width), code.cast(INT32), -1)

    matches = Sparse(matrix.width, tabulate(shape, key), full(shape, True, BOOL), constant([False]))
    template, [operand] = with_operands(matrix, [test])
    return mapped(template, {operand: matches}, np.arange(matrix.width))


def _is_worth_scattering(segments: Sequence[Segment]) -> bool:
    """One thread scatters, so a lone one-hot code or a mostly dense matrix stays a map."""
    sparse = [x for x in segments if isinstance(x, Sparse)]
    is_mostly_sparse = 4 * sum(x.width for x in sparse) >= 3 * sum(x.width for x in segments)
    return is_mostly_sparse and (len(segments) > 1 or sparse[0].slots != 1)
