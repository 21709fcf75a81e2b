"""The engine of a decoder on a GPU, where its caches stay between calls."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

from onnxc.generation.programs.engines import Engine, Tensor
from onnxc.runtime.cuda.device import Allocation
from onnxc.runtime.cuda.dlpack import DeviceTensor
from onnxc.runtime.cuda.workspace import DeviceWorkspace
from onnxc.runtime.tensors import Array, TensorInfo


class _Resident(DeviceTensor):
    @property
    def address(self) -> int:
        return self._memory.address


class _Workspace(DeviceWorkspace):
    """It uses resident tensors where they lie, and still returns its outputs as arrays."""

    def _accept(self, given: Any, info: TensorInfo) -> Any:
        return given if isinstance(given, _Resident) else super()._accept(given, info)

    def _place(self, tensor: Any, slot: int) -> tuple[int, tuple[int, ...]]:
        if isinstance(tensor, _Resident):
            return tensor.address, tensor.shape
        return super()._place(tensor, slot)

    def upload(self, array: Array) -> _Resident:
        with self._device.current():
            memory = Allocation(self._device, array.nbytes)
            self.services.upload(memory.address, array.ctypes.data, array.nbytes)
        return _Resident(memory, array.dtype, array.shape)

    def download(self, tensor: _Resident) -> Array:
        with self._device.current():
            array = self.services.fetch(tensor.address, tensor.shape, tensor.dtype)
            self.services.wait()
        return array


class DeviceEngine(Engine):
    def placed(self, array: Array) -> Tensor:
        with self._borrowed() as workspace:
            return workspace.upload(array)

    def fetched(self, tensor: Tensor) -> Array:
        if not isinstance(tensor, _Resident):
            return super().fetched(tensor)
        with self._borrowed() as workspace:
            return workspace.download(tensor)

    def _workspace_type(self) -> Any:
        return partial(_Workspace, ordinal=self.device)

    @contextmanager
    def _borrowed(self) -> Iterator[_Workspace]:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._workspace()
        yield cast(_Workspace, workspace)
        self._idle.append(workspace)
