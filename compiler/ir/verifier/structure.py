"""The rules of every graph: definitions come before uses, and types and indices fit."""

from collections.abc import Iterable

import networkx as nx

from onnxc.ir.dtypes import INT64
from onnxc.ir.graph import Graph, Node
from onnxc.ir.primitives import (
    Contract,
    Fused,
    Map,
    Operator,
    Reduce,
    Scan,
    Scatter,
    Sort,
    Update,
    WholeAttention,
)
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Symbol
from onnxc.ir.symbolic.indexing import loop_variables
from onnxc.ir.values import Value
from onnxc.ir.verifier.claims import expect


def verify_structure(graph: Graph) -> None:
    _verify(graph, set(), set())


def _verify(graph: Graph, values: set[Value], symbols: set[Symbol]) -> None:
    """The sets are what is in scope. They are left as they were found."""
    new_values: list[Value] = []
    new_symbols: list[Symbol] = []

    def define(outputs: Iterable[Value], bound: Iterable[Symbol], where: Node | str) -> None:
        for value in outputs:
            expect(value not in values and value.data is None, where, "defines a value twice")
            values.add(value)
            new_values.append(value)
        symbols.update(bound)
        new_symbols.extend(bound)

    def is_visible(value: Value) -> bool:
        return value in values or value.data is not None

    expect(nx.is_directed_acyclic_graph(graph.dependencies), "the graph", "has a cycle")
    define(graph.inputs, graph.parameters, "the graph")
    for node in graph:
        expect(all(map(is_visible, node.inputs)), node, "reads a value before it is defined")
        expect(node.symbols <= symbols, node, "uses a symbol before it is bound")
        _verify_op(node)
        if isinstance(node.op, Update):
            _verify_state(graph, node, node.op.state)
        for body in node.op.graphs():
            _verify(body, values, symbols)
        define(node.outputs, node.op.binds(), node)
    expect(all(map(is_visible, graph.outputs)), "the graph", "returns an undefined value")
    expect(all(c.symbols <= symbols for c in graph.checks), "a check", "uses an unbound symbol")
    values.difference_update(new_values)
    symbols.difference_update(new_symbols)


def _verify_state(graph: Graph, node: Node, state: Value) -> None:
    expect(state in graph.inputs, node, "updates what is not an input")
    is_private = graph.readers(state) == [node] and state not in graph.outputs
    expect(is_private, node, "updates what others read")
    expect(node.output.shape == state.shape, node, "changes the shape of its state")


def _verify_op(node: Node) -> None:
    op = node.op
    if isinstance(op, Fused | Operator):
        is_same = not op.body or op.body.outputs == node.outputs
        expect(is_same, node, "does not return its body's outputs")
    if not isinstance(
        op, Map | Reduce | Contract | Scan | Scatter | Sort | Update | WholeAttention
    ):
        return
    dtypes, shape = [e.dtype for e in op.exprs()[: len(node.outputs)]], node.outputs[0].shape
    if isinstance(op, Sort):
        dtypes, shape = [*dtypes, INT64], shape[:-1]
    expect(dtypes == [v.dtype for v in node.outputs], node, "has a wrong type")
    loops = set(loop_variables(dims.indices(shape) + dims.indices(op.sizes(), "k")))
    used = {v for expr in op.exprs() for v in expr.variables if isinstance(v, Index)}
    expect(used <= loops, node, "uses an index that is not one of its loops")
