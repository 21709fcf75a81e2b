"""A sum of (a - za) * sa * (b - zb) * sb is sa * sb times the exact integer

    sum(a * b) - za * sum(b - zb) - zb * sum(a)

if the zero points and scales do not vary within it. Padding then holds the zero point. Dot-product
instructions take unsigned times signed bytes, so codes are shifted to those types.
"""

from __future__ import annotations

from dataclasses import replace

from onnxc.ir.codes import (
    BYTES,
    HALF_RANGE,
    Decoding,
    as_decoding,
    as_encoding,
    operands_of,
    same_code,
)
from onnxc.ir.dtypes import FLOAT32, INT8, INT32, UINT8, DType
from onnxc.ir.evaluation.deferred import computed
from onnxc.ir.expr import Expr, Load, Rewriter, const, guard, load, lookups_in, subexpressions
from onnxc.ir.graph import Graph, Node, Op
from onnxc.ir.machine import Machine
from onnxc.ir.patterns import all_of, is_weight
from onnxc.ir.primitives import Contract, Map
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape
from onnxc.ir.symbolic.indexing import loop_variables
from onnxc.ir.symbolic.polynomial import as_atom
from onnxc.ir.values import Value
from onnxc.passes.simplification.inline_maps import inlined, is_free
from onnxc.passes.simplification.tables import static_loops, stays_inside, tabulated

_DEEPEST = (2**31 - 1) // 255**2  # a longer sum could overflow, where a float would not


def use_integers(graph: Graph, machine: Machine) -> Graph:
    """Multiply quantized tensors as bytes, and apply zero points and scales to the exact sums."""
    if not any(v.dtype in BYTES and v.data is None for node in graph for v in node.inputs):
        return graph
    return graph.rewritten(_Integers().rewrite).pruned()


class _Integers:
    def __init__(self) -> None:
        self._views: dict[Value, Node] = {}  # the maps that a contraction looks through
        self._unsigned: dict[Value, Value] = {}
        self._added: list[tuple[Op, Value]] = []

    def rewrite(self, node: Node) -> list[Node]:
        self._added = []
        node = self._reading_unsigned(node)
        if isinstance(node.op, Map):
            node = self._stored_unsigned(node)
            node = replace(node, op=self._without_round_trip(node))
            has_codes = any(v.dtype in BYTES or v in self._views for v in node.inputs)
            if has_codes and is_free((view := inlined(node, self._views)).op.exprs()[0]):
                self._views[node.output] = view
        elif isinstance(node.op, Contract):
            node = self._on_bytes(self._reading_unsigned(inlined(node, self._views))) or node
        return [*(Node(op, (value,), node.origins) for op, value in self._added), node]

    def _add(self, op: Op, shape: Shape) -> Value:
        self._added.append((op, Value(op.exprs()[0].dtype, shape)))
        return self._added[-1][1]

    def _stored_unsigned(self, node: Node) -> Node:
        """Quantize to uint8 at once, and leave the int8 for whoever cannot do without it."""
        output, found = node.output, as_encoding(node.op.exprs()[0])
        if found is None or output.dtype != INT8:
            return node
        shifted = replace(
            found,
            zero=found.zero + HALF_RANGE,
            low=found.low + HALF_RANGE,
            high=found.high + HALF_RANGE,
        )
        op = self._without_round_trip(replace(node, op=Map(shifted.number.cast(UINT8))))
        twin = self._unsigned[output] = self._add(op, output.shape)
        signed = _shifted(load(twin, dims.indices(output.shape)), INT8)
        return replace(node, op=Map(signed))

    def _without_round_trip(self, node: Node) -> Op:
        """Codes that are only moved between equal scales need not become real numbers."""
        if as_encoding(node.op.exprs()[0]) is None:
            return node.op
        [body] = self._reading_unsigned(inlined(node, self._views)).op.exprs()
        code = same_code(body)
        return node.op if code is None else Map(code)

    def _reading_unsigned(self, node: Node) -> Node:
        replaced: dict[Expr, Expr] = {}
        for expr in subexpressions(*node.op.exprs()):
            for code in operands_of(expr, "cast") if expr.dtype in (INT32, FLOAT32) else ():
                if isinstance(code, Load) and code.source in self._unsigned:
                    twin = load(self._unsigned[code.source], code.indices)
                    replaced[expr] = (twin.cast(INT32) - HALF_RANGE).cast(expr.dtype)
        return (
            replace(node, op=node.op.with_exprs(Rewriter(replaced=replaced))) if replaced else node
        )

    def _on_bytes(self, node: Node) -> Node | None:
        """Add the contraction of the codes, and return the map that corrects its sums."""
        op, shape = node.op, node.output.shape
        assert isinstance(op, Contract)
        steps = loop_variables(dims.indices(op.extents, "k"))
        found = [side for x in op.exprs() if (side := as_decoding(x, steps))]
        is_exact = node.output.dtype == INT32 or dims.at_most(dims.product(op.extents), _DEEPEST)
        if len(found) < 2 or not is_exact or not all(map(_can_separate, found)):
            return None
        left, right = sorted(found, key=lambda side: is_weight(side.code))
        a, a_zero = _operand(self._with_unsigned_code(left), UINT8)
        b, b_zero = _operand(right, INT8)
        total = load(self._add(Contract(op.extents, a, b), shape), dims.indices(shape))
        for zero, terms in (a_zero, b - b_zero), (b_zero, a):
            if zero is not const(0, INT32):
                total -= tabulated(zero * self._sums(terms, op.extents, shape))
        if node.output.dtype == FLOAT32:
            total = total.cast(FLOAT32) * tabulated(left.scale * right.scale)
        return replace(node, op=Map(total))

    def _with_unsigned_code(self, side: Decoding) -> Decoding:
        source = side.code.source
        if source.dtype == UINT8:
            return side
        if source not in self._unsigned:
            body = _shifted(load(source, dims.indices(source.shape)), UINT8)
            self._unsigned[source] = self._add(Map(body), source.shape)
        code = load(self._unsigned[source], side.code.indices)
        assert isinstance(code, Load)
        return replace(side, code=code, zero=side.zero + HALF_RANGE)

    def _sums(self, terms: Expr, extents: Shape, shape: Shape) -> Expr:
        """Return the sums of one operand, which are stored only along its own axes."""
        at = dims.indices(shape)
        own = tuple(n if as_atom(i) in terms.variables else 1 for i, n in zip(at, shape))
        op = Contract(extents, terms, const(1, INT32)).as_reduce()
        is_known = static_loops(terms) is not None and dims.is_static(extents)
        return load(computed(op, own) if is_known else self._add(op, own), at)


def _can_separate(side: Decoding) -> bool:
    is_direct = not lookups_in(*side.code.indices)
    return is_direct and stays_inside(side.zero) and stays_inside(side.scale)


def _shifted(code: Expr, dtype: DType) -> Expr:
    """Return the code that has the same place in the range of the other type of byte."""
    return (code.bitcast(UINT8) ^ HALF_RANGE).bitcast(dtype)


def _operand(side: Decoding, dtype: DType) -> tuple[Expr, Expr]:
    """Return the padded codes of a type, and their zero point, both as int32."""
    code: Expr = side.code
    zero = side.zero
    if code.dtype != dtype:
        code, zero = _shifted(code, dtype), zero + (HALF_RANGE if dtype == UINT8 else -HALF_RANGE)
    zero = tabulated(zero)
    if side.conditions:
        code = guard(all_of(side.conditions), code, zero.cast(dtype))
    return code.cast(INT32), zero
