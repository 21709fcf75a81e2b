"""The primitives that every operator is defined by, and the ops that group them.

In a primitive's expressions, `i0, i1, ...` index its output and `k0, k1, ...` its `extents`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from onnxc.ir.dtypes import FLOAT32, DType
from onnxc.ir.expr import Expr, as_size, parameter, scalar
from onnxc.ir.graph import Graph, Op
from onnxc.ir.symbolic.dims import Shape, Size, Symbol
from onnxc.ir.values import Value
from onnxc.runtime.python_steps.steps import ANY_SIZE, PythonStep


@dataclass(frozen=True)
class Map(Op):
    """output[i...] = body"""

    body: Expr

    def exprs(self) -> tuple[Expr, ...]:
        return (self.body,)

    def with_exprs(self, change: Callable[[Expr], Expr]) -> Self:
        return replace(self, body=change(self.body))


def accumulator(position: int, dtype: DType) -> Expr:
    return parameter(f"total{position}", dtype)


def incoming(position: int, dtype: DType) -> Expr:
    return parameter(f"next{position}", dtype)


@dataclass(frozen=True)
class Reduce(Op):
    """outputs[i...] = the terms at every k..., combined in any order, starting from `identity`.

    `combine` is written over `accumulator` and `incoming`, with one entry for each output.
    """

    extents: Shape
    terms: tuple[Expr, ...]
    identity: tuple[Expr, ...]
    combine: tuple[Expr, ...]

    def exprs(self) -> tuple[Expr, ...]:
        return self.terms

    def sizes(self) -> Shape:
        return self.extents

    def with_exprs(self, change: Callable[[Expr], Expr]) -> Self:
        return replace(self, terms=tuple(map(change, self.terms)))


@dataclass(frozen=True)
class Contract(Op):
    """output[i...] = the sum over k... of left * right. Where one is a weight, it is `right`."""

    extents: Shape
    left: Expr
    right: Expr

    def exprs(self) -> tuple[Expr, ...]:
        return self.left, self.right

    def sizes(self) -> Shape:
        return self.extents

    def with_exprs(self, change: Callable[[Expr], Expr]) -> Self:
        return replace(self, left=change(self.left), right=change(self.right))

    def as_reduce(self) -> Reduce:
        dtype = self.left.dtype
        total = accumulator(0, dtype) + incoming(0, dtype)
        return Reduce(self.extents, (self.left * self.right,), (scalar(0, dtype),), (total,))


@dataclass(frozen=True)
class Scan(Op):
    """output[i...] = the terms up to and including i along `axis`, combined in order."""

    axis: int
    term: Expr
    identity: Expr
    combine: Expr

    def exprs(self) -> tuple[Expr, ...]:
        return (self.term,)

    def with_exprs(self, change: Callable[[Expr], Expr]) -> Self:
        return replace(self, term=change(self.term))


@dataclass(frozen=True)
class Scatter(Op):
    """output[i...] = initial. Then at each k... in order, if `when`, `term` joins [target]."""

    initial: Expr
    extents: Shape
    when: Expr
    target: tuple[Expr, ...]
    term: Expr
    combine: Expr

    @property
    def target_indices(self) -> Shape:
        return tuple(size for index in self.target if (size := as_size(index)) is not None)

    def exprs(self) -> tuple[Expr, ...]:
        return self.initial, self.when, *self.target, self.term

    def sizes(self) -> Shape:
        return self.extents

    def with_exprs(self, change: Callable[[Expr], Expr]) -> Self:
        initial, when, *target, term = map(change, self.exprs())
        return replace(self, initial=initial, when=when, target=tuple(target), term=term)


@dataclass(frozen=True)
class Update(Op):
    """The output is `state`, in the same memory, once `term` has replaced [target] at each k...

    The targets differ from each other. The state is an input of the graph that nothing else reads.
    """

    state: Value
    extents: Shape
    target: tuple[Expr, ...]
    term: Expr

    @property
    def target_indices(self) -> Shape:
        return tuple(size for index in self.target if (size := as_size(index)) is not None)

    def exprs(self) -> tuple[Expr, ...]:
        return self.term, *self.target

    def arguments(self) -> tuple[Value, ...]:
        return (self.state,)

    def sizes(self) -> Shape:
        return self.extents

    def with_exprs(self, change: Callable[[Expr], Expr]) -> Self:
        return replace(self, term=change(self.term), target=tuple(map(change, self.target)))

    def with_arguments(self, change: Callable[[Value], Value]) -> Self:
        return replace(self, state=change(self.state))


@dataclass(frozen=True)
class StreamingSoftmax(Op):
    """What the two forms of attention share. They stream over the keys, and store no scores.

    `score` is written over `PRODUCT`, the dot product of a query and the key k0, of which there
    are `length`. A query accumulates the `PEAK` of its scores, which is no less than `FLOOR`, the
    `TOTAL` of the weights exp(score - peak), and for each feature the weighted `SUM` of the values.
    """

    PRODUCT: ClassVar = parameter("product", FLOAT32)
    PEAK: ClassVar = accumulator(0, FLOAT32)
    TOTAL: ClassVar = accumulator(1, FLOAT32)
    SUM: ClassVar = accumulator(2, FLOAT32)
    FLOOR: ClassVar = float(np.finfo(FLOAT32).min)

    length: Size
    score: Expr


@dataclass(frozen=True)
class WholeAttention(StreamingSoftmax):
    """output[i...] = result, which is written over the accumulators of all the keys.

    The product sums query * key over k1, of which there are `depth`.
    """

    depth: Size
    query: Expr
    key: Expr
    value: Expr
    result: Expr

    def exprs(self) -> tuple[Expr, ...]:
        return self.result, self.score, self.query, self.key, self.value

    def sizes(self) -> Shape:
        return self.length, self.depth

    def with_exprs(self, change: Callable[[Expr], Expr]) -> Self:
        result, score, query, key, value = map(change, self.exprs())
        return replace(self, result=result, score=score, query=query, key=key, value=value)


@dataclass(frozen=True)
class Attention(StreamingSoftmax):
    """The outputs are the accumulators of each part of `span` keys, at [batch, head, part, query].

    A key may be left out if its score at a product of 0 is `HIDDEN` or less, as masks make it.

    `queries` are [batch, head, query, feature]. The others are in a microkernel's panels: `keys` as
    [batch, head, panel, feature, lane], and `values` as [batch, head, block, panel, key, lane].
    Both have room for the same whole blocks of keys, and anything may lie past the `length`. The
    span is in whole blocks too.
    """

    BLOCK: ClassVar = 64
    HIDDEN: ClassVar = -1e30

    queries: Value
    keys: Value
    values: Value
    span: Size

    def exprs(self) -> tuple[Expr, ...]:
        return (self.score,)

    def arguments(self) -> tuple[Value, ...]:
        return self.queries, self.keys, self.values

    def sizes(self) -> Shape:
        return self.length, self.span

    def with_exprs(self, change: Callable[[Expr], Expr]) -> Self:
        return replace(self, score=change(self.score))

    def with_arguments(self, change: Callable[[Value], Value]) -> Self:
        queries, keys, values = map(change, self.arguments())
        return replace(self, queries=queries, keys=keys, values=values)


@dataclass(frozen=True)
class Sort(Op):
    """outputs[i..., :] = the smallest of the integer keys at each k0, in order, and their k0.

    Equal keys keep their order. The outputs' last axis is no longer than `extent`, and the key
    does not use its index.
    """

    extent: Size
    key: Expr

    def exprs(self) -> tuple[Expr, ...]:
        return (self.key,)

    def sizes(self) -> Shape:
        return (self.extent,)

    def with_exprs(self, change: Callable[[Expr], Expr]) -> Self:
        return replace(self, key=change(self.key))


@dataclass(frozen=True)
class Entropy(Op):
    """The output is an int64 that differs each time, to be hashed into random numbers.

    If `reproducible`, it counts the loaded model's earlier draws, so every load gives one series.
    """

    reproducible: bool

    def is_repeatable(self) -> bool:
        return False


@dataclass(frozen=True)
class Bind(Op):
    """Give a symbol the value of one element of an int64 tensor, counted in row-major order."""

    source: Value
    position: int
    symbol: Symbol

    def arguments(self) -> tuple[Value, ...]:
        return (self.source,)

    def binds(self) -> tuple[Symbol, ...]:
        return (self.symbol,)

    def with_arguments(self, change: Callable[[Value], Value]) -> Self:
        return replace(self, source=change(self.source))


@dataclass(frozen=True)
class View(Op):
    """The output is a run of the source's elements, in the same memory."""

    source: Value
    start: Size

    def arguments(self) -> tuple[Value, ...]:
        return (self.source,)

    def sizes(self) -> Shape:
        return (self.start,)

    def with_arguments(self, change: Callable[[Value], Value]) -> Self:
        return replace(self, source=change(self.source))


@dataclass(frozen=True)
class PythonCall(Op):
    """Python computes the outputs, and gives their axes that are in `symbols` a size."""

    step: PythonStep
    operands: tuple[Value, ...]
    symbols: tuple[Symbol, ...]

    def arguments(self) -> tuple[Value, ...]:
        return self.operands

    def binds(self) -> tuple[Symbol, ...]:
        return self.symbols

    def is_repeatable(self) -> bool:
        return False  # its handles only mean something in the call that made them

    def with_arguments(self, change: Callable[[Value], Value]) -> Self:
        return replace(self, operands=tuple(map(change, self.operands)))

    def expected(self, output: Value) -> Shape:
        """Return an output's shape, as far as it is known before the step runs."""
        own = {symbol.dim for symbol in self.symbols}
        return tuple(ANY_SIZE if size in own else size for size in output.shape)


@dataclass(frozen=True)
class If(Op):
    """Run one branch. An output axis that is in `symbols` takes its size from that branch."""

    condition: Size
    then: Graph
    otherwise: Graph
    symbols: tuple[Symbol, ...]

    def graphs(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    def sizes(self) -> Shape:
        return (self.condition,)

    def binds(self) -> tuple[Symbol, ...]:
        return self.symbols

    def with_graphs(self, change: Callable[[Graph], Graph]) -> Self:
        return replace(self, then=change(self.then), otherwise=change(self.otherwise))


@dataclass(frozen=True)
class Loop(Op):
    """Run the body `limit` times or, if `conditional`, until the first carried value is false.

    The body maps the carried values to their successors, followed by values to stack. Its first
    parameter is the iteration, and the rest are the axes of its inputs that change in size. The
    outputs are the last carried values and the stacks; an axis of theirs that is in `symbols`
    takes the size that it ends with.
    """

    limit: Size
    conditional: bool
    initial: tuple[Value, ...]
    body: Graph
    symbols: tuple[Symbol, ...]

    def arguments(self) -> tuple[Value, ...]:
        return self.initial

    def graphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    def sizes(self) -> Shape:
        return (self.limit,)

    def binds(self) -> tuple[Symbol, ...]:
        return self.symbols

    def with_arguments(self, change: Callable[[Value], Value]) -> Self:
        return replace(self, initial=tuple(map(change, self.initial)))

    def with_graphs(self, change: Callable[[Graph], Graph]) -> Self:
        return replace(self, body=change(self.body))


@dataclass(frozen=True)
class Fused(Op):
    """Maps, reductions and contractions that run as one kernel. The body's outputs are the node's.

    In an "epilogue" kernel, the first node is any of those, and the others are maps that
    read its results at their own index. In a "rows" kernel, the leading axes of every node make
    `rows` rows, and row r of a node reads only row r of the others. A "blocks" kernel is the same,
    but has contractions among its nodes, whose right operands come from outside.
    """

    kind: Literal["epilogue", "rows", "blocks"]
    body: Graph
    rows: Size = 1

    def graphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_graphs(self, change: Callable[[Graph], Graph]) -> Self:
        return replace(self, body=change(self.body))


@dataclass(frozen=True, eq=False)
class Operator(Op):
    """An ONNX node, with the primitives that compute it. An unknown operator has no body.

    `operands` are in ONNX's order, with None for an omitted one. `attributes` are as the model
    gave them. `output_names` has an empty name for each output that the node does not have.
    """

    domain: str
    op_type: str
    opset: int
    operands: tuple[Value | None, ...]
    attributes: Mapping[str, Any]
    output_names: tuple[str, ...]
    body: Graph | None

    def is_standard(self, *op_types: str) -> bool:
        return not self.domain and self.op_type in op_types

    def arguments(self) -> tuple[Value, ...]:
        return tuple(value for value in self.operands if value is not None)

    def graphs(self) -> tuple[Graph, ...]:
        return () if self.body is None else (self.body,)

    def binds(self) -> tuple[Symbol, ...]:
        return () if self.body is None else tuple(self.body.binders)

    def is_repeatable(self) -> bool:
        return self.body is not None and super().is_repeatable()

    def with_arguments(self, change: Callable[[Value], Value]) -> Self:
        return replace(self, operands=tuple(value and change(value) for value in self.operands))

    def with_graphs(self, change: Callable[[Graph], Graph]) -> Self:
        return self if self.body is None else replace(self, body=change(self.body))
