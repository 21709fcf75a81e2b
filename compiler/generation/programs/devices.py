"""The engine of a decoder on a GPU, where its caches stay between calls."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from onnxc.generation.programs.caches import CacheLayout, Shape
from onnxc.generation.programs.engines import Engine, Move, Tensor
from onnxc.runtime.cuda.dlpack import DeviceTensor
from onnxc.runtime.cuda.storage import Storage
from onnxc.runtime.cuda.workspace import DeviceWorkspace, resident_of
from onnxc.runtime.tensors import Array


class _Workspace(DeviceWorkspace):
    """Only the logits come to the host. The other outputs are states for the next call."""

    def _outputs_for_host(self, inputs: list[DeviceTensor | Array]) -> int:
        return 1


class DeviceEngine(Engine):
    def placed(self, array: Array) -> Tensor:
        return self._storage.placed(array)

    def fetched(self, tensor: Tensor) -> Array:
        if isinstance(tensor, DeviceTensor):
            return self._storage.fetched(tensor)
        return super().fetched(tensor)

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
        return self._storage.empty(shape, dtype)

    def zeros(self, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
        return self._storage.zeros(shape, dtype)

    def empty_caches(
        self, layouts: Collection[CacheLayout], batch: int, capacity: int
    ) -> Iterator[Tensor]:
        return (self.zeros(x.shape(batch, capacity), x.info.dtype) for x in layouts)

    def move(self, moves: Iterable[Move]) -> None:
        self._storage.copy_boxes(moves)

    @property
    def _storage(self) -> Storage:
        return resident_of(self.artifact, self._library, self.device).storage

    def _workspace_type(self) -> Any:
        return partial(_Workspace, ordinal=self.device)
