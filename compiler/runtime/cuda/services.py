"""The device services of one running call: its memory, its stream, and its list of commands.

`services.ll` has the ones that every kernel needs. Python is entered only when memory must grow,
when the host program reads or writes a tensor itself, and when the list is full.
"""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from onnxc.errors import TargetError
from onnxc.runtime import abi
from onnxc.runtime.cuda.device import (
    MOST_BLOCKS,
    STATUS_BYTES,
    Copy,
    Device,
    DeviceCode,
    OutOfMemoryError,
)
from onnxc.runtime.cuda.pool import Block, Pool
from onnxc.runtime.native import linking
from onnxc.runtime.native.compiling import host_code
from onnxc.runtime.tensors import Array

MOST_COMMANDS = 1 << 14
_DONE = 1
_HEAD_WORDS = 4  # of a command: up to a kernel's first failure, or all of a copy


class IndexFault(Exception):
    """A kernel met a bad index. The argument is the number of the artifact's failure."""


class _State(ctypes.Structure):
    _fields_ = (
        ("commands", c_void_p),
        *((name, c_int64) for name in ("width", "count", "most_waiting")),
        *((name, c_void_p) for name in ("slots", "word_counts", "fault")),
        ("longest_copy", c_int64),
        *((name, c_void_p) for name in ("grow", "drain")),
    )


class Services:
    """Commands wait in a list until `flush`. In an observed call, each is finished at once."""

    def __init__(self, device: Device, code: DeviceCode, pool: Pool, slots: int) -> None:
        self.stream = device.stream()
        self.error: BaseException | None = None
        self._code, self._pool = code, pool
        self._is_observed = self._is_busy = False
        self._blocks: list[Block | None] = [None] * slots
        self._outgrown: list[Block] = []  # which unfinished work may still use
        self._downloads: list[Array] = []
        self._fault = pool.allocation(STATUS_BYTES)
        self.stream.clear(self._fault.address, STATUS_BYTES)
        self._slots = np.zeros((slots, 2), np.uint64)  # each a %Slot of `services.ll`
        self._word_counts = np.array([2 * x.buffers + x.sizes for x in code.kernels], np.int64)
        width = _HEAD_WORDS + int(self._word_counts.max(initial=0))
        self._commands = np.empty((MOST_COMMANDS, width), np.int64)
        self.state = _State(
            commands=self._commands.ctypes.data,
            width=width,
            slots=self._slots.ctypes.data,
            word_counts=self._word_counts.ctypes.data,
            fault=self._fault.address,
            longest_copy=1 << device.largest_pitch.bit_length() - 1,
        )

    def begin(self, is_observed: bool) -> None:
        self._is_observed = is_observed
        self._downloads.clear()
        self.state.most_waiting = 1 if is_observed else len(self._commands)

    def allocate(self, slot: int, size: int, kept: int = 0) -> int:
        address, limit = self._slots[slot].tolist()
        if max(size, 0) < limit:
            return int(address)
        if not kept:
            self._retire(slot)  # which may make room for the new block
        try:
            # Something that grew is likely to grow again, as a decoder's mask does.
            block = self._pool.block(size + max(kept, size // 4) if limit else size)
        except OutOfMemoryError:
            self.wait()  # which lets go of what was outgrown
            block = self._pool.block(size)
        if kept:
            self.flush()
            self._is_busy = True
            self.stream.copy(Copy(block.address, address, kept))
            self._retire(slot)
        self._blocks[slot], self._slots[slot] = block, (block.address, block.size + 1)
        return block.address

    def _retire(self, slot: int) -> None:
        if (block := self.take(slot)) and (self._is_busy or self.state.count):
            self._outgrown.append(block)

    def take(self, slot: int) -> Block | None:
        """Empty a slot, and return its memory."""
        self._slots[slot] = 0
        block, self._blocks[slot] = self._blocks[slot], None
        return block

    def upload(self, target: int, source: int, size: int) -> None:
        self.flush()
        if size:
            self._is_busy = True
            contents = (ctypes.c_uint8 * size).from_address(source)
            self.stream.upload(target, np.asarray(contents))

    def download(self, source: int, size: int) -> int:
        array = self.fetch(source, (size,), np.dtype(np.uint8))
        self._downloads.append(array)
        self.wait()
        return int(array.ctypes.data)

    def drain(self) -> None:
        """Empty the list, which is full."""
        if self._is_observed:
            self.wait()
        else:
            self.flush()

    def flush(self) -> None:
        commands, self.state.count = self._commands[: self.state.count], 0
        if not len(commands):
            return
        kernel, blocks = commands[commands[:, 1].argmax(), :2].tolist()
        if blocks > MOST_BLOCKS:
            symbol = self._code.kernels[kernel].symbol
            raise TargetError(f"the inputs are too large: {symbol} needs {blocks} blocks")
        self._downloads.clear()
        self._is_busy = True
        self.stream.run(commands)

    def fetch(self, source: int, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        """Return an array that will hold a tensor after the next `wait`."""
        self.flush()
        self.stream.download(array := np.empty(shape, dtype), source)
        return array

    def wait(self) -> None:
        """Finish the work so far, and raise if it met a bad index."""
        self.flush()
        failure = np.zeros((), np.int64)
        if self._code.can_fault:
            self.stream.download(failure, self._fault.address)
        self._synchronize()
        if failure:
            self.stream.clear(self._fault.address, STATUS_BYTES)
            raise IndexFault(int(failure))

    def abandon(self) -> None:
        """End a call that failed. It leaves no work that uses the caller's memory, and no slots."""
        self.state.count = 0
        with suppress(TargetError):  # whatever broke the device has been reported
            self._synchronize()
        for slot in range(len(self._blocks)):
            self.take(slot)

    def _synchronize(self) -> None:
        self.stream.synchronize()
        self._outgrown.clear()
        self._is_busy = False


class Table:
    """The services as native code calls them. An exception waits in their `error`."""

    def __init__(self, services: Services) -> None:
        self._callbacks: list[Any] = []
        self.native = table = abi.DeviceServices()
        table.upload = self._callback(services, services.upload, 3)
        table.download = self._callback(services, services.download, 2)
        services.state.grow = self._callback(services, services.allocate, 3)
        services.state.drain = self._callback(services, services.drain, 0)
        self._library = _library()
        for name in "allocate", "copy", "launch":
            setattr(table, name, self._library[f"onnxc_{name}"])

    def _callback(self, services: Services, service: Callable[..., int | None], arity: int) -> int:
        table = self.native

        def answer(call: int, *operands: int) -> None:
            try:
                table.answer = service(*operands) or _DONE
            except BaseException as error:
                services.error = error

        self._callbacks.append(ctypes.CFUNCTYPE(None, c_void_p, *[c_int64] * arity)(answer))
        return linking.address_of(self._callbacks[-1])


@cache
def _library() -> linking.Library:
    return linking.Library([host_code(Path(__file__).with_suffix(".ll").read_text("utf-8"))])
