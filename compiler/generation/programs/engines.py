"""Executables whose inputs can stay where the kernels run, so that a call may update them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from onnxc.generation.programs.caches import CacheLayout, Shape, empty_caches
from onnxc.runtime.artifact import Artifact
from onnxc.runtime.executable import Executable
from onnxc.runtime.tensors import Array

Tensor = Any  # an array, or a tensor in a device's memory


class Move(NamedTuple):
    """A box of elements to copy. `to` and `at` are its first corner in each tensor."""

    target: Tensor
    to: Shape
    source: Tensor
    at: Shape
    extent: Shape


class Engine(Executable):
    """On the CPU, a tensor is the array itself."""

    def placed(self, array: Array) -> Tensor:
        return array

    def fetched(self, tensor: Tensor) -> Array:
        return np.asarray(tensor)

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
        return np.empty(shape, dtype)

    def zeros(self, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
        return np.zeros(shape, dtype)

    def empty_caches(
        self, layouts: Collection[CacheLayout], batch: int, capacity: int
    ) -> Iterator[Tensor]:
        """Yield a cache of zeros for each layout."""
        return empty_caches(layouts, batch, capacity)

    def move(self, moves: Iterable[Move]) -> None:
        """Make the copies in order. None may overlap its own target."""
        for target, to, source, at, extent in moves:
            target[_box(to, extent)] = source[_box(at, extent)]


@lru_cache(maxsize=256)  # every layer of a decoder asks for the same ones
def _box(corner: Shape, extent: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(corner, extent))


def open_engine(artifact: Artifact, threads: int | None, device: int) -> Engine:
    if not artifact.device:
        return Engine(artifact, threads, device=device)
    from onnxc.generation.programs.devices import DeviceEngine

    return DeviceEngine(artifact, threads, device=device)
