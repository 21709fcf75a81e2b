"""The state spaces. Each checks its accesses, which are rows of `size` bytes, one for a thread."""

import ctypes

import numpy as np

from support.ptx.parsing import PtxError
from support.ptx.warps import WARP

UNWRITTEN = 0xFF  # as floats, NaNs
_SEVERAL = 0xFF
_BANKS, _BANK_BYTES = 32, 4


def _rows(memory, size):
    return memory[: len(memory) // size * size].reshape(-1, size)


def _require(holds, addresses, problem):
    if not holds.all():
        raise PtxError(f"the address {addresses[~holds][0]:#x} is {problem}")


class Global:
    """The buffers of one launch, each an address and a size, in this process's own memory."""

    def __init__(self, buffers):
        spans = []
        for start, size in sorted(buffer for buffer in buffers if buffer[1]):
            if spans and start < spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], start + size)
            else:
                spans.append([start, start + size])
        self._starts, self._ends = np.array(spans).T
        self._base = spans[0][0] // 16 * 16
        extent = ctypes.c_char * (spans[-1][1] - self._base)
        self._bytes = np.frombuffer(extent.from_address(self._base), np.uint8)
        self._written, self._cached = np.zeros((2, len(spans)), bool)

    def _locate(self, addresses, size, marks=None):
        span = np.searchsorted(self._starts, addresses, "right") - 1
        _require((span >= 0) & (addresses + size <= self._ends[span]), addresses, "in no buffer")
        _require(addresses % size == 0, addresses, "misaligned")
        if marks is not None:
            marks[span] = True
            if (self._written & self._cached).any():
                raise PtxError("ld.global.nc reads a buffer that this launch writes")
        return (addresses - self._base) // size

    def read(self, threads, addresses, size, is_coherent=True):
        marks = None if is_coherent else self._cached
        return _rows(self._bytes, size)[self._locate(addresses, size, marks)]

    def write(self, threads, addresses, data):
        size = data.shape[1]
        _rows(self._bytes, size)[self._locate(addresses, size, self._written)] = data


class Local:
    """Each of `owners` has `size` bytes, and `team` neighbouring threads make an owner."""

    def __init__(self, owners, size, team=1):
        self._size, self._pitch, self._team = size, -(-size // 128) * 128, team
        self._bytes = np.full(owners * self._pitch, UNWRITTEN, np.uint8)

    def _locate(self, threads, addresses, size):
        _require((addresses >= 0) & (addresses + size <= self._size), addresses, "out of bounds")
        _require(addresses % size == 0, addresses, "misaligned")
        return (addresses + threads // self._team * self._pitch) // size

    def read(self, threads, addresses, size):
        return _rows(self._bytes, size)[self._locate(threads, addresses, size)]

    def write(self, threads, addresses, data):
        size = data.shape[1]
        _rows(self._bytes, size)[self._locate(threads, addresses, size)] = data


class Shared(Local):
    """Warps run in step here, so races are found by who touched each byte since the barrier."""

    def __init__(self, blocks, size, threads):
        super().__init__(blocks, size, threads)
        self._writers, self._readers = np.zeros((2, len(self._bytes)), np.uint8)

    def barrier(self):
        self._writers[:] = self._readers[:] = 0

    def _touch(self, threads, addresses, size, is_write):
        rows = self._locate(threads, addresses, size)
        warp = (threads % self._team // WARP + 1).astype(np.uint8)[:, None]
        writers, readers = _rows(self._writers, size), _rows(self._readers, size)

        def is_foreign(marks):
            return (marks != 0) & (marks != warp)

        marks = writers if is_write else readers
        is_contested = is_foreign(marks[rows])
        marks[rows] = warp
        is_contested |= marks[rows] != warp
        races = is_foreign((readers if is_write else writers)[rows]) | is_contested & is_write
        if races.any():
            _require(~races.any(1), addresses, "used by another warp, with no barrier between")
        contested, byte = is_contested.nonzero()
        marks[rows[contested], byte] = _SEVERAL
        return rows

    def read(self, threads, addresses, size):
        return _rows(self._bytes, size)[self._touch(threads, addresses, size, False)]

    def write(self, threads, addresses, data):
        size = data.shape[1]
        _rows(self._bytes, size)[self._touch(threads, addresses, size, True)] = data


def bank_conflicts(threads, addresses, size):
    """Return the extra passes of an access. One pass serves lanes that move 128 bytes in all."""
    unit = max(size, _BANK_BYTES)
    lanes = _BANKS * _BANK_BYTES // unit
    distinct = np.unique(threads // lanes << 32 | addresses // unit)
    groups = threads[-1] // lanes + 1
    uses = np.bincount((distinct >> 32) * lanes + distinct % lanes, minlength=groups * lanes)
    return int(np.maximum(uses.reshape(-1, lanes).max(1) - 1, 0).sum())
