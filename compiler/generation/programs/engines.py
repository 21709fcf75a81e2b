"""Executables whose inputs can stay where the kernels run, so that a call may update them."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxc.runtime.artifact import Artifact
from onnxc.runtime.executable import Executable
from onnxc.runtime.tensors import Array

Tensor = Any  # an array, or a tensor in a device's memory


class Engine(Executable):
    """On the CPU, a tensor is the array itself."""

    def placed(self, array: Array) -> Tensor:
        return array

    def fetched(self, tensor: Tensor) -> Array:
        return np.asarray(tensor)


def open_engine(artifact: Artifact, threads: int | None, device: int) -> Engine:
    if not artifact.device:
        return Engine(artifact, threads, device=device)
    from onnxc.generation.programs.devices import DeviceEngine

    return DeviceEngine(artifact, threads, device=device)
