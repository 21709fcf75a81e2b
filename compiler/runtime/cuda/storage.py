"""Tensors that stay on a device between calls, and copies to, from and among them."""

import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from onnxc.runtime.cuda.device import DEFAULT_STREAM, Copy, Device, Stream
from onnxc.runtime.cuda.dlpack import DeviceTensor
from onnxc.runtime.cuda.pool import Pool
from onnxc.runtime.tensors import Array

Shape = tuple[int, ...]


class Storage:
    """A device's memory, with a stream for copies. Each method returns when its work is done."""

    def __init__(self, device: Device) -> None:
        self.device, self.pool = device, Pool(device)
        self._lock = threading.Lock()
        with device.current():
            self._stream = device.stream()

    @contextmanager
    def stream(self) -> Iterator[Stream]:
        with self.device.current(), self._lock:
            try:
                yield self._stream
            finally:
                self._stream.synchronize()

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceTensor:
        with self.device.current():
            block = self.pool.block(math.prod(shape) * dtype.itemsize)
        return DeviceTensor(block.address, dtype, tuple(shape), self.device.identity, block)

    def zeros(self, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceTensor:
        tensor = self.empty(shape, dtype)
        if tensor.nbytes:
            with self.stream() as stream:
                stream.clear(tensor.address, tensor.nbytes)
        return tensor

    def placed(self, array: Array) -> DeviceTensor:
        self.transfer([(tensor := self.empty(array.shape, array.dtype), array)])
        return tensor

    def fetched(self, tensor: DeviceTensor) -> Array:
        self.transfer([(array := np.empty(tensor.shape, tensor.dtype), tensor)])
        return array

    def transfer(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        """Fill each target from its source, which is as large. One may be a row-major array."""
        with self.stream() as stream:
            if any(isinstance(x, DeviceTensor) and x.is_shared for pair in pairs for x in pair):
                stream.follow(DEFAULT_STREAM)
            for target, source in pairs:
                if not isinstance(source, DeviceTensor):
                    stream.upload(target.address, np.ascontiguousarray(source))
                elif not isinstance(target, DeviceTensor):
                    stream.download(target, source.address)
                elif source.nbytes and source.address != target.address:
                    stream.copy(Copy(target.address, source.address, source.nbytes))

    def copy_boxes(
        self, boxes: Iterable[tuple[DeviceTensor, Shape, DeviceTensor, Shape, Shape]]
    ) -> None:
        """Each box is a target and a corner in it, a source and a corner in that, and an extent."""
        with self.stream() as stream:
            for target, to, source, at, extent in boxes:
                geometry = target.shape, to, source.shape, at, extent, source.dtype.itemsize
                for to_offset, offset, *rest in _box_copies(*geometry):
                    stream.copy(Copy(target.address + to_offset, source.address + offset, *rest))


@lru_cache(maxsize=256)  # every layer of a decoder asks for the same ones
def _box_copies(
    target_shape: Shape, to: Shape, source_shape: Shape, at: Shape, extent: Shape, itemsize: int
) -> list[Copy]:
    """Return the fewest copies of evenly spaced rows that move a box, as if both began at 0."""
    if 0 in extent:
        return []
    steps = [
        [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        for shape in (target_shape, source_shape)
    ]
    axes = [(itemsize, 1, 1)]  # a count and its two steps, from the innermost on
    for count, to_step, step in reversed(list(zip(extent, *steps))):
        inner, inner_to_step, inner_step = axes[-1]
        if (to_step, step) == (inner * inner_to_step, inner * inner_step):
            axes[-1] = inner * count, inner_to_step, inner_step
        elif count > 1:
            axes.append((count, to_step, step))
    (width, _, _), *others = axes
    *looped, rows = sorted(others) or [(1, 0, 0)]
    starts = np.dot(to, steps[0]), np.dot(at, steps[1])
    return [
        Copy(
            int(starts[0] + sum(n * to_step for n, (_, to_step, _) in zip(point, looped))),
            int(starts[1] + sum(n * step for n, (_, _, step) in zip(point, looped))),
            width,
            *rows,
        )
        for point in itertools.product(*(range(count) for count, _, _ in looped))
    ]
