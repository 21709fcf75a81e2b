"""The arrays that a decoder updates in place, with a row for each token of each sequence."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from onnxc.runtime.native import system
from onnxc.runtime.tensors import Array, TensorInfo

Shape = tuple[int, ...]

_GRAIN = 64  # attention reads whole blocks of so many keys
_LEAST_SPARE = 256
_SLAB_BYTES, _ALIGNMENT = 32 << 20, 64


def capacity_for(rows: int) -> int:
    """Leave room in proportion, so that growing copies each row only a few times."""
    return -(-(rows + max(rows // 4, _LEAST_SPARE)) // _GRAIN) * _GRAIN


@dataclass(frozen=True)
class CacheLayout:
    """Each step along `axis` has `lanes` rows. If that is several, they lie along `lane_axis`."""

    info: TensorInfo
    axis: int
    lanes: int
    lane_axis: int | None

    def shape(self, batch: int, capacity: int) -> Shape:
        sizes = (x if isinstance(x, int) else capacity // self.lanes for x in self.info.shape[1:])
        return batch, *sizes

    def boxes(self, rows: range, shift: int = 0) -> Iterator[tuple[Shape, Shape, Shape]]:
        """Yield the boxes that move some rows of a sequence `shift` rows on, in whole steps.

        Each is its corner in the target, its corner in the source, and its extent.
        """
        steps, lanes = divmod(shift, self.lanes)
        staying = self.lanes - lanes  # the other lanes wrap around to the next step
        for ahead, to, at, count in (steps, lanes, 0, staying), (steps + 1, 0, staying, lanes):
            first, end = max(rows.start // self.lanes, -ahead), -(-rows.stop // self.lanes)
            if count and first < end:
                corner, whole = (0,) * (len(self.info.shape) - 1), self.shape(1, 0)[1:]
                yield (
                    self._with(corner, first + ahead, to),
                    self._with(corner, first, at),
                    self._with(whole, end - first, count),
                )

    def _with(self, sizes: Shape, step: int, lane: int) -> Shape:
        """Set two of the axes that follow the batch."""
        own = {self.axis: step, self.lane_axis: lane}
        return tuple(own.get(axis, size) for axis, size in enumerate(sizes, 1))


def empty_caches(layouts: Collection[CacheLayout], batch: int, capacity: int) -> Iterator[Array]:
    """Yield a cache of zeros for each layout. They share slabs, which get huge pages."""
    shapes = [layout.shape(batch, capacity) for layout in layouts]
    sizes = [math.prod(shape) * x.info.dtype.itemsize for shape, x in zip(shapes, layouts)]
    room = np.empty(0, np.uint8)
    for number, (layout, shape, size) in enumerate(zip(layouts, shapes, sizes)):
        if size > room.size:
            rest = sum(sizes[number:]) + _ALIGNMENT * len(sizes)
            room = system.zeroed_pages(max(min(rest, _SLAB_BYTES // size * size), size))
        yield room[:size].view(layout.info.dtype).reshape(shape)
        room = room[size + -size % _ALIGNMENT :]
