"""Calling a model on a device: move the inputs there, run it, and hand over the outputs."""

import ctypes
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from ctypes import addressof, c_int64, c_void_p
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from onnxc.errors import TargetError
from onnxc.runtime import abi
from onnxc.runtime.artifact import Artifact
from onnxc.runtime.cuda.device import (
    DEFAULT_STREAM,
    EMULATOR,
    Copy,
    Device,
    DeviceCode,
    OutOfMemoryError,
)
from onnxc.runtime.cuda.dlpack import DeviceTensor, borrowed, fitted, is_on_gpu
from onnxc.runtime.cuda.emulator import Emulator
from onnxc.runtime.cuda.gpu import Gpu
from onnxc.runtime.cuda.services import IndexFault, Services, Table
from onnxc.runtime.cuda.storage import Storage
from onnxc.runtime.native import linking, system
from onnxc.runtime.tensors import Array, TensorInfo, converted

_ALIGNMENT = 16  # that kernels assume of a buffer
_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, c_void_p, c_void_p, c_void_p, c_void_p)


class Resident:
    """A model's kernels, weights and spare memory on a device, which all its calls share."""

    def __init__(self, artifact: Artifact, ordinal: int) -> None:
        assert artifact.device
        self.code = code = DeviceCode.read(artifact.device, artifact.objects[1:])
        self.device: Device = Emulator(code) if artifact.target == EMULATOR else Gpu(code, ordinal)
        self.storage = Storage(self.device)
        with self.storage.stream() as stream:
            self.weights = self.storage.pool.allocation(artifact.weights.size)
            stream.upload(self.weights.address, artifact.weights)


_residents: weakref.WeakKeyDictionary[linking.Library, Resident] = weakref.WeakKeyDictionary()
_moving_in = threading.Lock()
_outputs_stay: ContextVar[bool | None] = ContextVar("outputs_stay", default=None)


def resident_of(artifact: Artifact, library: linking.Library, ordinal: int) -> Resident:
    """Executables that share their linked code share this too."""
    with system.holding_off_forks(), _moving_in:
        if library not in _residents:
            _residents[library] = Resident(artifact, ordinal)
        return _residents[library]


@contextmanager
def placing_outputs(on_device: bool) -> Iterator[None]:
    """Choose where this thread's calls leave their outputs, wherever their inputs are."""
    token = _outputs_stay.set(on_device)
    try:
        yield
    finally:
        _outputs_stay.reset(token)


class DeviceWorkspace:
    """`invoke(*inputs)` returns the list of outputs, or else a status."""

    def __init__(
        self,
        artifact: Artifact,
        library: linking.Library,
        threads: int,
        draws: c_int64,
        ordinal: int,
    ) -> None:
        self._resident = resident = resident_of(artifact, library, ordinal)
        self._artifact, self._device, self._pool = artifact, resident.device, resident.storage.pool
        self._entry, self._keeps = _Entry(library[abi.ENTRY]), (library, draws)
        slots = artifact.slots + len(artifact.inputs)
        with self._device.current():
            self.services = Services(self._device, resident.code, self._pool, slots)
        self._table = Table(self.services)
        self.call = abi.Call(
            abi.SERVICES_VERSION,
            threads,
            state=addressof(self.services.state),
            device=addressof(self._table.native),
            draws=addressof(draws),
        )
        # An `abi.Tensor` for each input and then each output, and all their sizes end to end.
        starts = [0, *accumulate(len(x.shape) for x in (*artifact.inputs, *artifact.outputs))]
        self._sizes = np.zeros(starts[-1], np.int64)
        shapes = [(0, self._sizes.ctypes.data + 8 * start) for start in starts[:-1]]
        self._tensors = np.array(shapes, np.uint64).reshape(-1, 2)
        self._output_spans = list(pairwise(starts[len(artifact.inputs) :]))

    def invoke(self, *given: Any) -> Any:
        with self._device.current():
            inputs: list[DeviceTensor | Array] = []
            try:
                inputs += map(self._accept, given, self._artifact.inputs)
                if (status := self._run(inputs)) == 0:
                    return self._outputs(inputs)
                if status > 0:  # a kernel before the check that failed may have the real cause
                    self.services.wait()
            except IndexFault as fault:
                status = fault.args[0]
            except BaseException as error:
                # Its traceback keeps this workspace alive, perhaps while a smaller batch is tried.
                self.services.abandon()
                if isinstance(error, OutOfMemoryError):
                    with suppress(TargetError):
                        self._pool.trim()
                raise
            self.services.abandon()
            return status

    def _accept(self, given: Any, info: TensorInfo) -> DeviceTensor | Array:
        identity = self._device.identity
        if type(given) is DeviceTensor and given.identity == identity:
            return fitted(given, info)
        if identity and is_on_gpu(given):
            return fitted(borrowed(given, info, identity[1], self.services.stream.handle), info)
        array: Array = converted(given, info)
        return array

    def _place(self, tensor: DeviceTensor | Array, slot: int) -> int:
        """Return where an input is on the device, after copying it to a slot if need be."""
        if isinstance(tensor, DeviceTensor) and tensor.address % _ALIGNMENT == 0:
            return tensor.address
        address, stream = self.services.allocate(slot, tensor.nbytes), self.services.stream
        if not isinstance(tensor, DeviceTensor):
            stream.upload(address, tensor)
        elif tensor.nbytes:
            stream.copy(Copy(address, tensor.address, tensor.nbytes))
        return address

    def _run(self, inputs: list[DeviceTensor | Array]) -> int:
        """Run the host program, which lists the commands, and return its status."""
        services, count = self.services, len(inputs)
        if any(isinstance(x, DeviceTensor) and x.is_shared for x in inputs):
            services.stream.follow(DEFAULT_STREAM)
        slots = range(self._artifact.slots, self._artifact.slots + count)
        self._tensors[:count, 0] = list(map(self._place, inputs, slots))
        sizes = list(chain.from_iterable([x.shape for x in inputs]))
        self._sizes[: len(sizes)] = sizes
        services.begin(is_observed=bool(self.call.observe))
        tensors, weights = self._tensors.ctypes.data, self._resident.weights.address
        first_output = tensors + count * ctypes.sizeof(abi.Tensor)
        self._table.native.answer = True
        status = int(self._entry(addressof(self.call), weights, tensors, first_output))
        if services.error:
            try:
                raise services.error
            finally:
                services.error = None
        if not self._table.native.answer:  # a signal's handler raised as a service was entered
            raise KeyboardInterrupt
        return status

    def _outputs(self, inputs: list[DeviceTensor | Array]) -> list[Any]:
        """The memory of an output that stays leaves its slot, and later goes back to the pool."""
        services, infos, sizes = self.services, self._artifact.outputs, self._sizes.tolist()
        addresses = self._tensors[len(inputs) :, 0].tolist()
        shapes = [tuple(sizes[start:end]) for start, end in self._output_spans]
        count, identity = self._outputs_for_host(inputs), self._device.identity
        fetched = [services.fetch(addresses[n], shapes[n], infos[n].dtype) for n in range(count)]
        services.wait()
        staying = (
            DeviceTensor(addresses[n], infos[n].dtype, shapes[n], identity, services.take(n))
            for n in range(count, len(infos))
        )
        return [*fetched, *staying]

    def _outputs_for_host(self, inputs: list[DeviceTensor | Array]) -> int:
        """Return how many of the first outputs become arrays."""
        if (stay := _outputs_stay.get()) is None:
            stay = any(isinstance(x, DeviceTensor) for x in inputs)
        return 0 if stay and not self._artifact.python else len(self._artifact.outputs)
