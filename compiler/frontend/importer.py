"""Build the IR of an ONNX model, by tracing each node's definition."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from onnxc.errors import ModelError, UnsupportedError
from onnxc.frontend import protos
from onnxc.frontend.registry import Definition, find_definition
from onnxc.frontend.signature import Constants, Input, Shapes, declared_shape, read_inputs
from onnxc.ir.builder import Builder, current
from onnxc.ir.dims import Size
from onnxc.ir.dtypes import Array
from onnxc.ir.evaluator import Frame, Observer
from onnxc.ir.graph import Check, Graph, Node
from onnxc.ir.polynomial import Atom
from onnxc.ir.primitives import Operator
from onnxc.ir.tensor import Tensor
from onnxc.ir.values import Origin, Value
from onnxc.runtime.tensors import TensorInfo, converted

_MOST_ROUNDS = 4


@dataclass(frozen=True)
class Imported:
    """A graph of operators, whose inputs and outputs correspond to those listed here."""

    graph: Graph
    inputs: Sequence[Input]
    outputs: Sequence[TensorInfo]

    def evaluate(
        self, feed: Mapping[str, Any], graph: Graph | None = None, observer: Observer | None = None
    ) -> list[Array]:
        """Run the graph, or what passes have made of it, with NumPy."""
        graph = graph or self.graph
        arrays = [converted(feed.get(x.name, x.default), x.info) for x in self.inputs]
        symbols: dict[Atom, int] = {
            symbol: array.shape[axis]
            for entry, array in zip(self.inputs, arrays)
            for axis, symbol in entry.symbols.items()
        }
        return Frame(symbols, observer).run(graph, arrays)


def import_model(
    model: onnx.ModelProto, shapes: Shapes | None = None, constants: Constants | None = None
) -> Imported:
    opsets = {protos.canonical_domain(entry.domain): entry.version for entry in model.opset_import}
    _require_definitions(model.graph, opsets)
    inputs, pinned = read_inputs(model, shapes or {}, constants or {})
    parameters = [symbol for entry in inputs for symbol in entry.symbols.values()]
    fed = {entry.name for entry in inputs}
    weights = {t.name: protos.tensor_data(t) for t in model.graph.initializer if t.name not in fed}

    # Operators reveal that sizes are equal. Tracing again with that knowledge from the start
    # spares the earlier nodes broadcasts that cannot happen.
    merges: dict[Atom, Size] = {}
    checks: dict[Check, None] = {}
    for _ in range(_MOST_ROUNDS):
        with Builder(parameters, merges).active() as builder:
            builder.checks.update(checks)
            values = [Value(x.dtype, tuple(map(builder.merged, x.shape)), x.name) for x in inputs]
            scope = Scope(opsets, ChainMap({value.name: Tensor(value) for value in values}))
            scope.define_constants(weights | pinned)
            graph = builder.graph(values, [result.value for result in scope.trace(model.graph)])
        if builder.merges == merges:
            break
        merges = builder.merges
        checks = {check: None for check in graph.checks if check.symbols <= set(parameters)}
    return Imported(graph, inputs, list(map(_output_info, model.graph.output, graph.outputs)))


def _output_info(info: onnx.ValueInfoProto, value: Value) -> TensorInfo:
    declared = declared_shape(info) or ()
    names = declared if len(declared) == len(value.shape) else [None] * len(value.shape)
    shape = (
        size if isinstance(size, int) else name if isinstance(name, str) else None
        for size, name in zip(value.shape, names)
    )
    return TensorInfo(info.name, value.dtype, tuple(shape))


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for subgraph in protos.subgraphs(node):
            yield from _all_nodes(subgraph)


def _require_definitions(graph: onnx.GraphProto, opsets: Mapping[str, int]) -> None:
    missing: dict[str, str] = {}
    for node in _all_nodes(graph):
        domain = protos.canonical_domain(node.domain)
        if domain not in opsets:
            raise ModelError(f"{_origin(node)} is in the domain {domain!r}, which has no opset")
        if find_definition(domain, node.op_type, opsets[domain]) is None:
            name = ascii(f"{domain}.{node.op_type}" if domain else node.op_type)[1:-1]
            missing.setdefault(f"{name} (opset {opsets[domain]})", str(_origin(node)))
    if missing:
        lines = "".join(f"\n  {name}, as in the {example}" for name, example in missing.items())
        raise UnsupportedError(f"the model uses operators that onnxc lacks:{lines}")


def _origin(node: onnx.NodeProto) -> Origin:
    op_type = node.op_type if node.op_type.isprintable() else ascii(node.op_type)
    return Origin(op_type, node.name, next(filter(None, node.output), ""))


class Scope:
    """The tensors that one ONNX graph can name."""

    def __init__(self, opsets: Mapping[str, int], tensors: ChainMap[str, Tensor]) -> None:
        self.opsets, self.tensors = opsets, tensors

    def define_constants(self, arrays: Mapping[str, Array]) -> None:
        self.tensors.update({name: Tensor(Value.constant(a, name)) for name, a in arrays.items()})

    def trace(self, graph: onnx.GraphProto) -> list[Tensor]:
        builder = current()
        enclosing = builder.origin
        for node in graph.node:
            builder.origin = _origin(node)
            self._trace_node(node, builder, builder.origin)
        builder.origin = enclosing
        return [self._lookup(info.name, "the graph's output") for info in graph.output]

    def _lookup(self, name: str, reader: object) -> Tensor:
        if name not in self.tensors:
            raise ModelError(f"{reader} needs the tensor {name!r}, which nothing defines before it")
        return self.tensors[name]

    def _trace_node(self, node: onnx.NodeProto, builder: Builder, origin: Origin) -> None:
        domain = protos.canonical_domain(node.domain)
        opset = self.opsets[domain]
        definition = find_definition(domain, node.op_type, opset)
        assert definition is not None
        operands = [self._lookup(name, origin) if name else None for name in node.input]
        start = len(builder.nodes)
        results = self._call(definition, node, operands, origin)
        named = {name: result for name, result in zip(node.output, results) if name}
        if len(named) < len(list(filter(None, node.output))):
            raise UnsupportedError(f"{origin} has {len(node.output)} outputs, not {len(results)}")

        made = {value for member in builder.nodes[start:] for value in member.outputs}
        for name, result in named.items():
            is_literal = not operands and result.value.data is not None
            if result.value.name or not (is_literal or result.value in made):
                named[name] = result.copy()
            named[name].value.name = name
        self.tensors.update(named)
        if len(builder.nodes) > start:
            outputs = tuple(result.value for result in named.values())
            body = Graph((), tuple(builder.nodes[start:]), outputs)
            values = tuple(None if x is None else x.value for x in operands)
            attributes = {attribute.name: attribute for attribute in node.attribute}
            op = Operator(domain, node.op_type, opset, values, attributes, tuple(node.output), body)
            builder.nodes[start:] = [Node(op, outputs, (origin,))]

    def _call(
        self,
        definition: Definition,
        node: onnx.NodeProto,
        operands: list[Tensor | None],
        origin: Origin,
    ) -> list[Tensor]:
        domain = protos.canonical_domain(node.domain)
        opset = self.opsets[domain]
        attributes = protos.default_attributes(domain, node.op_type, opset).copy()
        for attribute in node.attribute:
            value = protos.attribute_value(attribute)
            is_graph = isinstance(value, onnx.GraphProto)
            attributes[attribute.name] = Subgraph(value, self) if is_graph else value
        attributes |= {"output_count": len(node.output), "opset": opset}
        try:
            return definition(operands, attributes)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            # Definitions assume what the specification requires of types, ranks and attributes.
            got = ", ".join("none" if x is None else f"{x.dtype}{list(x.shape)}" for x in operands)
            raise ModelError(f"{origin} is not valid for the inputs ({got}): {error}") from error


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Calling it traces its nodes into the current graph."""

    graph: onnx.GraphProto
    outer: Scope

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        scope = Scope(self.outer.opsets, self.outer.tensors.new_child())
        scope.define_constants({t.name: protos.tensor_data(t) for t in self.graph.initializer})
        if len(arguments) > len(self.graph.input):
            raise ModelError(f"{current().origin}: its graph takes too few inputs")
        scope.tensors.update(zip((info.name for info in self.graph.input), arguments))
        return scope.trace(self.graph)
