"""Device memory that is kept for reuse, since the driver's own is slow to get and to give back."""

from __future__ import annotations

import threading
import weakref
from collections import Counter, defaultdict, deque
from typing import NamedTuple

from onnxc.runtime.cuda.device import Allocation, Device, Fence, OutOfMemoryError

_ALIGNMENT = 256  # as the driver's own
_STEPS_BITS = 3  # there are eight sizes of block between one power of two and the next
_LARGEST_CUT_CHUNK = 32 << 20
_MOST_SPARE_BYTES = 256 << 20
_pools: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()


class _Place(NamedTuple):
    """Where a block lies. A chunk is one allocation, cut into blocks of one size."""

    chunk: Allocation
    address: int
    size: int


class Block:
    """Memory that goes back to its pool with this object. Our own work on it must be done by then.

    After `share`, other libraries may have work that uses it, on streams that we do not know.
    """

    def __init__(self, pool: Pool, place: _Place) -> None:
        self._pool, self._place = weakref.ref(pool), place
        self.address, self.size = place.address, place.size

    def share(self) -> None:
        self._place.chunk.shared.add(self.address)

    def __del__(self) -> None:
        if pool := self._pool():  # this may be any thread, even one that has the pool's lock
            pool.returned.append(self._place)


class Pool:
    """It must be used while its device is current.

    A shared block is reused only after a fence, which is put behind all the work on the device.
    Nothing waits for that fence unless memory is short: other blocks serve meanwhile.
    """

    def __init__(self, device: Device) -> None:
        self.returned: deque[_Place] = deque()
        self._device, self._lock = device, threading.RLock()
        self._idle: defaultdict[int, list[_Place]] = defaultdict(list)
        self._counts: Counter[int] = Counter()  # of all the blocks of each size
        self._unfenced: list[_Place] = []
        self._fenced: list[_Place] = []
        self._fence: Fence | None = None
        _pools[id(self)] = self

    def block(self, size: int) -> Block:
        rounded = _round_up(size, 1 << max(size.bit_length() - 1 - _STEPS_BITS, 0))
        with self._lock:
            self._sort_returned()
            if not self._idle[rounded]:
                doubtful = sum(place.size for place in (*self._fenced, *self._unfenced))
                self._pass_fences(waits=doubtful > _MOST_SPARE_BYTES)
            if not self._idle[rounded]:
                rounded = self._grow(rounded, size)
            return Block(self, self._idle[rounded].pop())

    def allocation(self, size: int) -> Allocation:
        """Return memory of an exact size that is never reused. Idle blocks make way for it."""
        try:
            return Allocation(self._device, size)
        except OutOfMemoryError:
            self._trim_all()
            return Allocation(self._device, size)

    def trim(self) -> None:
        """Give the driver all the memory that nobody holds."""
        with self._lock:
            self._sort_returned()
            self._pass_fences(waits=True)
            self._free_idle_chunks()

    def _grow(self, size: int, least: int) -> int:
        """Add idle blocks, and return their size. That is smaller only if memory is short."""
        if sum(own * len(places) for own, places in self._idle.items()) > _MOST_SPARE_BYTES:
            self._free_idle_chunks()
        try:
            # Their number doubles, so that a caller who keeps outputs seldom reaches the driver.
            self._add(size, min(self._counts[size], _LARGEST_CUT_CHUNK // size))
        except OutOfMemoryError:
            self._trim_all()
            if not self._idle[size]:
                self._add(size := _round_up(least), 1)
        return size

    def _trim_all(self) -> None:
        """Other models on the device may have idle memory too. One that is busy is passed over."""
        for pool in filter(None, [reference() for reference in _pools.valuerefs()]):
            is_near = pool._device.identity == self._device.identity
            if is_near and pool._lock.acquire(blocking=False):
                try:
                    pool.trim()
                finally:
                    pool._lock.release()

    def _free_idle_chunks(self) -> None:
        for size, places in self._idle.items():
            counts, before = Counter(place.chunk for place in places), len(places)
            places[:] = [x for x in places if counts[x.chunk] * size < x.chunk.size]
            self._counts[size] -= before - len(places)

    def _add(self, size: int, count: int) -> None:
        chunk = Allocation(self._device, size * max(count, 1))
        starts = range(chunk.address, chunk.address + chunk.size, size)
        self._idle[size] += (_Place(chunk, start, size) for start in reversed(starts))
        self._counts[size] += len(starts)

    def _sort_returned(self) -> None:
        while self.returned:
            place = self.returned.popleft()
            is_shared = place.address in place.chunk.shared
            (self._unfenced if is_shared else self._idle[place.size]).append(place)

    def _pass_fences(self, waits: bool) -> None:
        """Make idle the blocks whose fence has passed, and set a fence for the newer ones."""
        while self._fence or self._unfenced:
            if not self._fence:
                self._fence, self._fenced, self._unfenced = self._device.fence(), self._unfenced, []
            if waits:
                self._fence.wait()
            elif not self._fence.has_passed():
                return
            for place in self._fenced:
                place.chunk.shared.remove(place.address)
                self._idle[place.size].append(place)
            self._fence, self._fenced = None, []


def _round_up(size: int, grain: int = 1) -> int:
    size = max(size, 1)
    return size + -size % max(grain, _ALIGNMENT)
