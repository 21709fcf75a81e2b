"""Calling a model on a device: move the inputs there, run or replay, and hand over the outputs."""

import ctypes
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from ctypes import addressof, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any

from onnxc.runtime import abi
from onnxc.runtime.artifact import Artifact
from onnxc.runtime.cuda.device import EMULATOR, Allocation, Copy, Device, DeviceCode, Launch
from onnxc.runtime.cuda.dlpack import Borrowed, DeviceTensor, is_on_gpu
from onnxc.runtime.cuda.driver import Gpu
from onnxc.runtime.cuda.emulator import Emulator
from onnxc.runtime.cuda.services import IndexFault, Services, Table
from onnxc.runtime.native import linking, system
from onnxc.runtime.tensors import Array, TensorInfo, converted

MOST_GRAPHS = 16
_ALIGNMENT = 16  # that kernels assume of a buffer
_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, c_void_p, c_void_p, c_void_p, c_void_p)


_Place = tuple[int, tuple[int, ...]]  # a tensor's address and shape


@dataclass
class _Recording:
    works: list[Launch | Copy]
    outputs: list[_Place]
    replay: Callable[[], None] | None = None


class Resident:
    """A model's kernels and weights on a device, which all its calls share."""

    def __init__(self, artifact: Artifact, ordinal: int) -> None:
        assert artifact.device
        self.code = code = DeviceCode.read(artifact.device, artifact.objects[1:])
        self.device: Device = Emulator(code) if artifact.target == EMULATOR else Gpu(code, ordinal)
        with self.device.current():
            self.weights = Allocation(self.device, size := artifact.weights.size)
            if size:
                stream = self.device.stream()
                stream.upload(self.weights.address, artifact.weights.ctypes.data, size)
                stream.synchronize()


_residents: weakref.WeakKeyDictionary[linking.Library, Resident] = weakref.WeakKeyDictionary()
_moving_in = threading.Lock()


class DeviceWorkspace:
    """`invoke(*inputs)` returns the list of outputs, or else a status.

    What a call submits depends only on the shapes and addresses of its memory, unless the host
    program reads or writes that memory. So the work is recorded, and next time becomes a graph.
    """

    def __init__(
        self,
        artifact: Artifact,
        library: linking.Library,
        threads: int,
        draws: c_int64,
        ordinal: int,
    ) -> None:
        with system.holding_off_forks(), _moving_in:
            if library not in _residents:
                _residents[library] = Resident(artifact, ordinal)
            self._resident = resident = _residents[library]
        self._artifact, self._device = artifact, resident.device
        self._entry, self._keeps = _Entry(library[abi.ENTRY]), (library, draws)
        with self._device.current():
            self.services = Services(
                self._device, resident.code, artifact.slots + len(artifact.inputs)
            )
        self._table = Table(self.services)
        self.call = abi.Call(
            abi.SERVICES_VERSION,
            threads,
            device=addressof(self._table.native),
            draws=addressof(draws),
        )
        self._graphs: OrderedDict[Hashable, _Recording] = OrderedDict()
        self._returned: dict[int, Allocation] = {}

    def invoke(self, *given: Any) -> Any:
        services = self.services
        with self._device.current():
            inputs = [self._accept(*pair) for pair in zip(given, self._artifact.inputs)]
            stays = not self._artifact.python and any(isinstance(x, Borrowed) for x in inputs)
            try:
                places = [
                    self._place(x, slot) for slot, x in enumerate(inputs, self._artifact.slots)
                ]
                outputs = self._run(places)
                if isinstance(outputs, int):
                    services.wait()
                    return outputs
                results = self._lend(outputs) if stays else self._fetch(outputs)
                services.wait()
                return results
            except IndexFault as fault:
                return fault.args[0]
            finally:
                services.end()

    def _accept(self, given: Any, info: TensorInfo) -> Borrowed | Array:
        if (identity := self._device.identity) and is_on_gpu(given):
            return Borrowed(given, info, identity[1], self.services.stream.handle)
        array: Array = converted(given, info)
        return array

    def _place(self, tensor: Borrowed | Array, slot: int) -> _Place:
        """Return where an input is on the device, after copying it to a slot if need be."""
        if isinstance(tensor, Borrowed) and tensor.address % _ALIGNMENT == 0:
            return tensor.address, tensor.shape
        address = self.services.allocate(slot, tensor.nbytes)
        if isinstance(tensor, Borrowed):
            self.services.copy(address, tensor.address, tensor.nbytes)
        elif tensor.nbytes:
            self.services.stream.upload(address, tensor.ctypes.data, tensor.nbytes)
        return address, tensor.shape

    def _run(self, inputs: list[_Place]) -> list[_Place] | int:
        services = self.services
        self._take_back()
        memory = (slot and (slot.address, slot.size) for slot in services.slots)
        key = tuple(inputs), tuple(memory)
        if (known := self._graphs.get(key)) and not self.call.observe:
            self._graphs.move_to_end(key)
            known.replay = known.replay or services.stream.graph(known.works)
            known.replay()
            return known.outputs
        services.begin(is_observed=bool(self.call.observe))
        outputs = self._run_host_program(inputs)
        if services.record and not isinstance(outputs, int):
            self._graphs[key] = _Recording(services.record, outputs)
            if len(self._graphs) > MOST_GRAPHS:
                self._graphs.popitem(last=False)
        services.record = None
        return outputs

    def _run_host_program(self, inputs: list[_Place]) -> list[_Place] | int:
        places = [*inputs, *((0, (0,) * len(info.shape)) for info in self._artifact.outputs)]
        shapes = [(c_int64 * len(shape))(*shape) for _, shape in places]
        pairs = (
            abi.Tensor(address, addressof(shape)) for (address, _), shape in zip(places, shapes)
        )
        tensors, count = (abi.Tensor * len(places))(*pairs), len(inputs)
        first_output = addressof(tensors) + count * ctypes.sizeof(abi.Tensor)
        weights = self._resident.weights.address
        self._table.native.answer = True
        status = int(self._entry(addressof(self.call), weights, addressof(tensors), first_output))
        error, self.services.error = self.services.error, None
        if error:
            raise error
        if not self._table.native.answer:  # a signal's handler raised as a service was entered
            raise KeyboardInterrupt
        return status or [
            (x.data, tuple(shape)) for x, shape in zip(tensors[count:], shapes[count:])
        ]

    def _fetch(self, outputs: list[_Place]) -> list[Any]:
        pairs = zip(outputs, self._artifact.outputs)
        return [self.services.fetch(address, shape, info.dtype) for (address, shape), info in pairs]

    def _lend(self, outputs: list[_Place]) -> list[Any]:
        """Each output's memory leaves its slot, and comes back once nobody uses the tensor."""
        tensors, slots = [], self.services.slots
        for slot, ((_, shape), info) in enumerate(zip(outputs, self._artifact.outputs)):
            memory, slots[slot] = slots[slot], None
            assert memory
            tensors.append(DeviceTensor(memory, info.dtype, shape))
            weakref.finalize(tensors[-1], self._returned.setdefault, slot, memory).atexit = False
        return tensors

    def _take_back(self) -> None:
        slots = self.services.slots
        returned = {
            slot: self._returned.pop(slot) for slot in list(self._returned) if not slots[slot]
        }
        if returned:
            self._device.synchronize()  # a borrower may have left work that reads the memory
        for slot, memory in returned.items():
            slots[slot] = memory
