"""Python steps: the nodes that Python runs. An artifact names each by its ONNX operator."""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from onnxc.errors import ArtifactError, InputError
from onnxc.runtime.python_steps.custom import find_custom_op
from onnxc.runtime.python_steps.handles import Table
from onnxc.runtime.python_steps.operators import IMPLEMENTATIONS
from onnxc.runtime.strings.operators import NativeCall, NativeOperator
from onnxc.runtime.tensors import (
    STRING,
    Array,
    TensorInfo,
    containers,
    converted,
    described,
    dtype_named,
    read_info,
)

ANY_SIZE = -1


@dataclass(frozen=True, eq=False)
class PythonStep:
    """`node` is how messages speak of it. An omitted input has None for its type.

    If it `takes_input`, the caller runs it on the input at that position, and passes its result.
    """

    domain: str
    op_type: str
    opset: int
    attributes: Mapping[str, Any]
    inputs: Sequence[TensorInfo | None]
    outputs: Sequence[TensorInfo]
    node: str
    takes_input: int | None = None

    def __repr__(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    @property
    def is_builtin(self) -> bool:
        return (self.domain, self.op_type) in IMPLEMENTATIONS

    @cached_property
    def function(self) -> Callable[..., Any]:
        if self.is_builtin:
            return IMPLEMENTATIONS[self.domain, self.op_type](**self.attributes)
        if custom := find_custom_op(self.domain, self.op_type):
            return partial(custom.function, **self.attributes)
        raise ArtifactError(
            f"the model needs the operator {self!r} for its {self.node}: register it first with"
            f" @onnxc.custom_op({self.domain!r}, {self.op_type!r})"
        )

    def native_call(self) -> NativeCall | None:
        """Return how to run it without Python, if it is one of the operators that can be."""
        if isinstance(self.function, NativeOperator) and self.inputs[0]:
            return self.function.step(len(self.inputs[0].shape), len(self.outputs[0].shape))
        return None

    def call(self, *values: Any) -> Any:
        """Call the function, and say which node any error is from."""
        try:
            return self.function(*values)
        except Exception as error:
            if self.is_builtin and isinstance(error, ValueError | OverflowError):
                raise InputError(f"{self.node}: {error}") from error
            error.add_note(f"raised in the {self.node}")
            raise

    def run(
        self, table: Table, operands: Sequence[Array], shapes: Sequence[Sequence[int]]
    ) -> list[Array]:
        """Map tensors as compiled code sees them to others, which it expects to have `shapes`."""
        given = iter(operands)
        results = self.call(*[info and table.decode(next(given), info) for info in self.inputs])
        if not isinstance(results, tuple):
            results = (results,)
        if len(results) < len(self.outputs):
            raise InputError(f"{self.node} gave {len(results)} results, not {len(self.outputs)}")
        return list(map(partial(self._encoded, table), results, self.outputs, shapes))

    def _encoded(self, table: Table, result: Any, info: TensorInfo, shape: Sequence[int]) -> Array:
        if not containers(info):  # compiled code relies on the shape, so nobody is trusted with it
            sizes = tuple(None if size == ANY_SIZE else size for size in shape)
            result = converted(
                result, TensorInfo(info.name, info.dtype, sizes), f"{self.node}, result"
            )
        encoded: Array = table.encode(result, info)
        return encoded

    def described(self) -> dict[str, Any]:
        return {
            "domain": self.domain,
            "op_type": self.op_type,
            "opset": self.opset,
            "attributes": {name: _to_json(value) for name, value in self.attributes.items()},
            "inputs": [info and described(info) for info in self.inputs],
            "outputs": list(map(described, self.outputs)),
            "node": self.node,
            **({} if self.takes_input is None else {"takes_input": self.takes_input}),
        }

    @staticmethod
    def read(fields: Mapping[str, Any]) -> PythonStep:
        parsed: dict[str, Any] = {
            "attributes": {name: _from_json(value) for name, value in fields["attributes"].items()},
            "inputs": [info and read_info(info) for info in fields["inputs"]],
            "outputs": list(map(read_info, fields["outputs"])),
        }
        return PythonStep(**{**fields, **parsed})


@dataclass(frozen=True, eq=False)
class PythonPart:
    """What a model needs of Python.

    The code calls `steps` by number. It leaves to its caller the `final_steps`, by the position
    of the output that each makes, and returns the step's operand in that place.
    """

    strings: Sequence[str]
    steps: list[PythonStep] = field(default_factory=list)
    final_steps: dict[int, PythonStep] = field(default_factory=dict)

    @property
    def first_steps(self) -> dict[int, PythonStep]:
        """The steps that the caller runs beforehand, by the position of the input of each."""
        return {step.takes_input: step for step in self.steps if step.takes_input is not None}

    @cached_property
    def table(self) -> Table:
        """Each workspace has a sibling of this."""
        return Table(self.strings)

    def described(self) -> dict[str, Any]:
        return {
            "strings": self.strings,
            "steps": [step.described() for step in self.steps],
            "final_steps": [(n, step.described()) for n, step in self.final_steps.items()],
        }

    @staticmethod
    def read(fields: Mapping[str, Any]) -> PythonPart:
        """Fails if an operator is not registered."""
        finals = {position: PythonStep.read(step) for position, step in fields["final_steps"]}
        part = PythonPart(fields["strings"], list(map(PythonStep.read, fields["steps"])), finals)
        for step in part.steps:
            step.function  # noqa: B018
        part.table  # noqa: B018
        return part


def _to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        is_text = value.dtype == STRING
        data = value.ravel().tolist() if is_text else base64.b64encode(value.tobytes()).decode()
        return {"dtype": value.dtype.name, "shape": value.shape, "data": data}
    if isinstance(value, dict):
        return {"items": [(key, _to_json(item)) for key, item in value.items()]}
    return list(map(_to_json, value)) if isinstance(value, list) else value


def _from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(_from_json, value)) if isinstance(value, list) else value
    if "items" in value:
        return {key: _from_json(item) for key, item in value["items"]}
    dtype, data = dtype_named(value["dtype"]), value["data"]
    flat = (
        np.array(data, dtype) if dtype == STRING else np.frombuffer(base64.b64decode(data), dtype)
    )
    return flat.reshape(value["shape"])
