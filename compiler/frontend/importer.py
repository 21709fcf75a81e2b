"""Build the IR of an ONNX model, by tracing each node's definition."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import onnx

from onnxc.errors import InputError
from onnxc.frontend import protos
from onnxc.frontend.functions import Library
from onnxc.frontend.nodes import defined_in, walk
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
        symbols, arrays = self.bind(feed)
        return Frame(symbols, observer).run(graph or self.graph, arrays)

    def bind(self, feed: Mapping[str, Any]) -> tuple[dict[Atom, int], list[Array]]:
        """Return the sizes of the dynamic axes, and the graph's inputs."""
        arrays = [converted(feed.get(x.name, x.default), x.info) for x in self.inputs]
        symbols: dict[Atom, int] = {
            symbol: array.shape[axis]
            for entry, array in zip(self.inputs, arrays)
            for axis, symbol in entry.symbols.items()
        }
        return symbols, arrays


def import_model(
    model: onnx.ModelProto,
    shapes: Shapes | None = None,
    constants: Constants | None = None,
    extra_outputs: Iterable[str] = (),
) -> Imported:
    outputs = _with_extra_outputs(model.graph, extra_outputs)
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
            results = scope.trace(model.graph, outputs)
            graph = builder.graph(values, [result.value for result in results])
        if builder.merges == merges:
            break
        merges = builder.merges
        checks = {check: None for check in graph.checks if check.symbols <= set(parameters)}
    return Imported(graph, inputs, list(map(_output_info, outputs, graph.outputs)))


def _with_extra_outputs(graph: onnx.GraphProto, names: Iterable[str]) -> list[onnx.ValueInfoProto]:
    outputs = list(graph.output)
    if not (wanted := [names] if isinstance(names, str) else list(names)):
        return outputs
    defined, present = set(defined_in(graph)), {info.name for info in outputs}
    for name in wanted:
        if name not in defined:
            raise InputError(f"there is no tensor {name!r} to return{_advice(graph, str(name))}")
    extra = (name for name in dict.fromkeys(wanted) if name not in present)
    return [*outputs, *map(onnx.helper.make_empty_tensor_value_info, extra)]


def _advice(graph: onnx.GraphProto, name: str) -> str:
    if any(name in defined_in(body) for n in walk(graph.node) for body in protos.subgraphs(n)):
        return ": it exists only inside a branch or a loop"
    made = [output for node in graph.node if node.name == name for output in node.output if output]
    choices = made or get_close_matches(name, defined_in(graph))
    return f": did you mean {' or '.join(map(repr, choices))}?" if choices else ""


def _output_info(info: onnx.ValueInfoProto, value: Value) -> TensorInfo:
    declared = declared_shape(info) or ()
    names = declared if len(declared) == len(value.shape) else [None] * len(value.shape)
    shape = (
        size if isinstance(size, int) else name if isinstance(name, str) else None
        for size, name in zip(value.shape, names)
    )
    return TensorInfo(info.name, value.dtype, tuple(shape))
