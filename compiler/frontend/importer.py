"""Build the IR of an ONNX model, by tracing each node's definition."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from onnxc.frontend import protos
from onnxc.frontend.functions import Library
from onnxc.frontend.scope import Scope
from onnxc.frontend.signature import Constants, Input, Shapes, declared_shape, read_inputs
from onnxc.ir.builder import Builder
from onnxc.ir.dims import Size
from onnxc.ir.dtypes import Array
from onnxc.ir.evaluator import Frame, Observer
from onnxc.ir.graph import Check, Graph
from onnxc.ir.polynomial import Atom
from onnxc.ir.tensor import Tensor
from onnxc.ir.values import Value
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
    Library(model).require_definitions(model.graph.node)
    inputs, pinned = read_inputs(model, shapes or {}, constants or {})
    parameters = [symbol for entry in inputs for symbol in entry.symbols.values()]
    fed = {entry.name for entry in inputs}
    stored = protos.initializers(model.graph).items()
    weights = {name: protos.tensor_data(tensor) for name, tensor in stored if name not in fed}

    # Operators reveal that sizes are equal. Tracing again with that knowledge from the start
    # spares the earlier nodes broadcasts that cannot happen.
    merges: dict[Atom, Size] = {}
    checks: dict[Check, None] = {}
    for _ in range(_MOST_ROUNDS):
        with Builder(parameters, merges).active() as builder:
            builder.checks.update(checks)
            values = [Value(x.dtype, tuple(map(builder.merged, x.shape)), x.name) for x in inputs]
            scope = Scope(Library(model), ChainMap({value.name: Tensor(value) for value in values}))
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
