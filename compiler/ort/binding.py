"""`IOBinding`: inputs and outputs that are named ahead of a run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from onnxc.errors import Error, InputError
from onnxc.ort.exceptions import also
from onnxc.ort.memory import gpus
from onnxc.ort.memory.gpus import Tensor
from onnxc.ort.memory.host import array_at
from onnxc.ort.options import RunOptions
from onnxc.ort.running import Runner
from onnxc.ort.values import OrtValue, checked_shape, gpu_named, memory_dtype, misfit, misuse
from onnxc.runtime.cuda.dlpack import CUDA_MEMORY, DeviceTensor
from onnxc.runtime.tensors import is_numeric

if TYPE_CHECKING:
    from onnxc.ort.session import InferenceSession


class IOBinding:
    """A run copies each output into the memory that is bound to it.

    An output that was bound without memory keeps what its first run gave it, until its shape
    changes or it is bound again.
    """

    def __init__(self, session: InferenceSession) -> None:
        self._runner = session._sess
        self._feed: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._places: dict[str, int | None] = {}  # the GPU, if any, that each output is bound to
        self._given_memory: set[str] = set()

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._runner.inputs:
            raise misuse(f"there is no input {name!r}: the inputs are {list(self._runner.inputs)}")
        self._feed[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue._contents)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        gpu = gpu_named(device_type, device_id)
        self.bind_cpu_input(name, _buffer(name, element_type, shape, buffer_ptr, gpu))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._require_output(name)
        self._outputs[name], self._places[name] = ortvalue, gpus.gpu_of(ortvalue._contents)
        if ortvalue.is_tensor():
            self._given_memory.add(name)
        else:
            self._given_memory.discard(name)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        gpu = gpu_named(device_type, device_id)
        self._require_output(name)
        if buffer_ptr is None:
            tensor = None
        elif element_type is None or shape is None:
            raise InputError(f"binding output {name!r} to a buffer needs its type and its shape")
        else:
            tensor = _buffer(name, element_type, shape, buffer_ptr, gpu)
        self.bind_ortvalue_output(name, OrtValue(tensor, self._runner.outputs[name]))
        self._places[name] = gpu if is_numeric(self._runner.outputs[name]) else None

    def clear_binding_inputs(self) -> None:
        self._feed.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._places.clear()
        self._given_memory.clear()

    def synchronize_inputs(self) -> None:
        """Wait for all the work on the GPUs that have bound tensors, whoever gave it."""
        for gpu in {*map(gpus.gpu_of, self._feed.values()), *self._places.values()}:
            if gpu is not None:
                gpus.synchronize(gpu)

    def synchronize_outputs(self) -> None:
        """There is nothing to wait for: a run returns only when its outputs are ready."""

    def get_outputs(self) -> list[OrtValue]:
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        values = self._outputs.values()
        return [deepcopy(x._contents) if x.device_name() == "cpu" else x.numpy() for x in values]

    def _run(self, runner: Runner, options: RunOptions | None) -> None:
        if runner is not self._runner:
            raise InputError("an IOBinding only works with the session that it was made for")
        if not self._outputs:
            raise misuse("no output is bound: call `bind_output` first")
        on_device = any(gpu is not None for gpu in self._places.values())
        try:
            results = runner.run_values(list(self._outputs), self._feed, options, on_device)
        except Error as error:
            raise also(error, RuntimeError) from error.__cause__
        copies = []
        for (name, bound), result in zip(list(self._outputs.items()), results, strict=True):
            value = OrtValue(result, self._runner.outputs[name])
            if _fits(value, bound):
                copies.append((bound._tensor, result))
            elif name in self._given_memory:
                raise misfit(f"the memory bound to output {name!r}", bound._tensor, value._tensor)
            else:
                self._outputs[name] = OrtValue(gpus.moved(result, self._places[name]), value._info)
        gpus.fill(copies)

    def _require_output(self, name: str) -> None:
        if name not in (outputs := self._runner.outputs):
            raise misuse(f"there is no output {name!r}: the outputs are {list(outputs)}")


def _fits(value: OrtValue, place: OrtValue) -> bool:
    if not (value.is_tensor() and place.is_tensor()):
        return False
    source, target = value._tensor, place._tensor
    return (source.dtype, source.shape) == (target.dtype, target.shape)


def _buffer(name: str, element: Any, shape: Sequence[int], address: int, gpu: int | None) -> Tensor:
    if math.prod(shape) and not address:
        raise misuse(f"{name!r} is bound to a null pointer")
    if gpu is None:
        return array_at(address, memory_dtype(element), shape)
    identity = CUDA_MEMORY, gpu
    return DeviceTensor(
        address, memory_dtype(element), checked_shape(shape), identity, is_shared=True
    )
