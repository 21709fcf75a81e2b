"""Calling a model that has Python steps, or values that are not numeric tensors."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxc.runtime import abi
from onnxc.runtime.artifact import Artifact
from onnxc.runtime.native import linking
from onnxc.runtime.python_steps.handles import Table
from onnxc.runtime.python_steps.steps import PythonPart, PythonStep
from onnxc.runtime.strings.service import NativeService
from onnxc.runtime.tensors import (
    STRING,
    Array,
    TensorInfo,
    containers,
    converted,
    is_numeric,
    native_form,
)

_REFUSED: object = False  # by `encode_marked`
_Tensors = ctypes.POINTER(abi.Tensor)
StepService = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, _Tensors, _Tensors)


def as_compiled(artifact: Artifact, part: PythonPart) -> Artifact:
    """Return the artifact with the inputs and outputs that its code has."""
    operands = {position: step.inputs[0] for position, step in part.final_steps.items()}
    outputs = [operands.get(n) or native_form(info) for n, info in enumerate(artifact.outputs)]
    results = {position: step.outputs[0] for position, step in part.first_steps.items()}
    inputs = [results.get(n) or native_form(info) for n, info in enumerate(artifact.inputs)]
    return replace(artifact, inputs=inputs, outputs=outputs)


def with_python_steps(
    invoke: Callable[..., Any], call: abi.Call, artifact: Artifact, part: PythonPart
) -> Callable[..., Any]:
    """Wrap a workspace's `invoke`, so that it takes and returns Python's values."""
    table = part.table.sibling()
    if part.steps or not all(map(is_numeric, artifact.inputs)):
        return _Caller(invoke, call, artifact, part, table).invoke
    return _finishing(invoke, artifact, part, table)


def _finishing(
    invoke: Callable[..., Any], artifact: Artifact, part: PythonPart, table: Table
) -> Callable[..., Any]:
    """Wrap `invoke`, so that it returns Python's values."""

    def finisher(position: int, info: TensorInfo) -> Callable[[Array], Any]:
        if position in part.final_steps:
            return part.final_steps[position].function
        if containers(info):
            return lambda handles: _unshared(table.decode(handles, info))
        return table.decode_strings

    finishers = [(n, finisher(n, x)) for n, x in enumerate(artifact.outputs) if not is_numeric(x)]

    def finishing(*arrays: Any) -> Any:
        outputs = invoke(*arrays)
        if type(outputs) is list:
            for position, finish in finishers:
                outputs[position] = finish(outputs[position])
        return outputs

    return finishing if finishers else invoke


class _Caller:
    """Calls a model that has steps, or inputs that become handles."""

    def __init__(
        self,
        invoke: Callable[..., Any],
        call: abi.Call,
        artifact: Artifact,
        part: PythonPart,
        table: Table,
    ) -> None:
        self._table, self._finishing = table, _finishing(invoke, artifact, part, table)
        self._service = _Service(part, table)
        self._callback = StepService(self._service.run)
        call.python_step = linking.address_of(self._callback)
        if any(natives := [step.native_call() for step in part.steps]):
            self._native = NativeService(table.strings, natives, call.python_step)
            call.python_step = self._native.address
        # A device's workspace checks shapes itself, and would speak of handles if one is wrong.
        self._in_python = {
            position: _encoder(table, info, part.first_steps.get(position))
            for position, info in enumerate(artifact.inputs)
            if containers(info) or (artifact.device and not is_numeric(info))
        }
        self._is_text = bytes(
            not is_numeric(x) and n not in self._in_python for n, x in enumerate(artifact.inputs)
        )
        ports = (x for step in part.steps for x in (*step.inputs, *step.outputs) if x)
        has_strings = any(x.dtype == STRING for x in (*artifact.inputs, *ports))
        self._strings = table.strings if has_strings else None

    def invoke(self, *values: Any) -> Any:
        strings, service = self._strings, self._service
        try:
            arrays = self._encoded_in_python(values) if self._in_python else values
            if strings:
                arrays = strings.encode_marked(self._is_text, *arrays)
            outputs = abi.Status.WRONG_SHAPE if arrays is _REFUSED else self._finishing(*arrays)
            if type(outputs) is not list and strings:
                strings.check_memory()
            if service.errors:
                raise service.errors.pop()
            return outputs
        finally:
            self._table.objects.clear()
            service.results.clear()
            if strings:
                strings.clear()

    def _encoded_in_python(self, values: Sequence[Any]) -> Sequence[Any]:
        arrays = list(values)
        for position, encode in self._in_python.items():
            arrays[position] = encode(values[position])
        return arrays


def _encoder(table: Table, info: TensorInfo, step: PythonStep | None) -> Callable[[Any], Any]:
    if step is None:
        return lambda value: table.encode(converted(value, info), info)
    role = f"{step.node}, result"
    return lambda value: converted(step.call(converted(value, info)), step.outputs[0], role)


class _Service:
    """The `python_step` service. An exception cannot pass through native code, so it waits here."""

    def __init__(self, part: PythonPart, table: Table) -> None:
        self._steps, self._table = list(map(_with_forms, part.steps)), table
        self.results: list[Array] = []
        self.errors: list[BaseException] = []

    def run(self, call: int, number: int, inputs: Any, outputs: Any) -> bool:
        try:
            step, operand_forms, result_ranks = self._steps[number]
            operands = [_copied(inputs[n], *form) for n, form in enumerate(operand_forms)]
            shapes = [_shape(outputs[n], rank) for n, rank in enumerate(result_ranks)]
            self.results = step.run(self._table, operands, [shape[:] for shape in shapes])
            for position, (result, shape) in enumerate(zip(self.results, shapes)):
                outputs[position].data, shape[:] = result.ctypes.data, result.shape
        except BaseException as error:
            self.errors.append(error)
        return bool(self.errors)


def _with_forms(step: PythonStep) -> tuple[PythonStep, list[tuple[Any, int]], list[int]]:
    """Add the type and rank of each operand, and the rank of each result, as the code has them."""
    operands = [native_form(info) for info in step.inputs if info]
    ranks = [len(native_form(info).shape) for info in step.outputs]
    return step, [(info.dtype, len(info.shape)) for info in operands], ranks


def _shape(tensor: abi.Tensor, rank: int) -> Any:
    return (ctypes.c_int64 * rank).from_address(tensor.shape)


def _copied(tensor: abi.Tensor, dtype: np.dtype[Any], rank: int) -> Array:
    """A step may keep its operands, and the arena is soon used for others."""
    shape = _shape(tensor, rank)[:]
    memory = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(tensor.data or 0)
    return np.ndarray(shape, dtype, bytearray(memory))


def _unshared(value: Any) -> Any:
    """Items may be the caller's own inputs, constants, or in several outputs at once."""
    if isinstance(value, list):
        return list(map(_unshared, value))
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray) else value
