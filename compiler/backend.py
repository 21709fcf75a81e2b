"""The `onnx.backend` interface, by which onnx's own test runner drives onnxc."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from onnxc.driver import pipeline
from onnxc.errors import Error, TargetError
from onnxc.frontend.functions import NEWEST_OPSETS, Library
from onnxc.runtime.model import Model

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_TARGETS = {"CPU": "cpu", "CUDA": "cuda"}
_TOLERANCES = ("rtol", "atol")  # the runner passes a test's own settings on


class _Prepared(BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model
        self._outputs = namedtupledict("Outputs", [x.name for x in model.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take a list in the model's order, a dictionary, or the only input."""
        if isinstance(inputs, Mapping):
            return self._outputs(*self._model.run(None, inputs))
        outputs = self._model(*inputs) if isinstance(inputs, list | tuple) else self._model(inputs)
        return self._outputs(*outputs) if isinstance(outputs, tuple) else self._outputs(outputs)


def _placement(device: str) -> dict[str, Any]:
    """Return the options of `compile` for a device such as "CUDA:1"."""
    kind, _, number = device.partition(":")
    if kind not in _TARGETS or not (number or "0").isdecimal():
        raise TargetError(f"unknown device {device!r}: choose {' or '.join(_TARGETS)}")
    return {"target": _TARGETS[kind], "device": int(number or 0) if kind == "CUDA" else 0}


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
    """Compile a model. The options are those of `onnxc.compile`."""
    known = {name: value for name, value in options.items() if name not in _TOLERANCES}
    return _Prepared(pipeline.compile(model, **_placement(device), **known))


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Run one node, by default as the newest opset defines it."""
    feed = dict(zip(filter(None, node.input), inputs, strict=True))
    graph = helper.make_graph(
        [node],
        node.op_type,
        [helper.make_value_info(name, _type_of(value)) for name, value in feed.items()],
        [helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    versions = {node.domain: opset_version or NEWEST_OPSETS.get(node.domain, 1)}
    opsets = [helper.make_opsetid(*entry) for entry in (NEWEST_OPSETS | versions).items()]
    return run_model(helper.make_model(graph, opset_imports=opsets), feed, device, **options)


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return helper.make_sequence_type_proto(_type_of(value[0]))
    array = np.asarray(value)
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Return whether onnxc has all the model's operators."""
    try:
        Library(model).require_definitions(model.graph.node)
    except Error:
        return False
    return supports_device(device)


def supports_device(device: str) -> bool:
    """Return whether a model can run on it here."""
    try:
        run_node(helper.make_node("Neg", ["x"], ["y"]), [np.zeros(1, np.float32)], device)
    except TargetError:
        return False
    return True
