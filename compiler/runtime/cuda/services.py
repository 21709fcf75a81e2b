"""The device services of one running call: its memory, its stream, and a record of its work."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import c_int64, c_void_p
from typing import Any

import numpy as np

from onnxc.errors import TargetError
from onnxc.runtime import abi
from onnxc.runtime.cuda.device import (
    MOST_BLOCKS,
    STATUS_BYTES,
    Allocation,
    Copy,
    Device,
    DeviceCode,
    Launch,
)
from onnxc.runtime.native import linking
from onnxc.runtime.tensors import Array

_DONE = 1
_MOST_RECORDED = 1 << 14


class IndexFault(Exception):
    """A kernel met a bad index. The argument is the number of the artifact's failure."""


class Services:
    """`record` is the work since `begin`, or None if the same shapes may need other work.

    While it `is_observed`, each kernel has finished before the host program goes on.
    """

    def __init__(self, device: Device, code: DeviceCode, slots: int) -> None:
        self.stream = device.stream()
        self.slots: list[Allocation | None] = [None] * slots
        self.record: list[Launch | Copy] | None = None
        self.error: BaseException | None = None
        self.is_observed = False
        self._device, self._code = device, code
        self._downloads: list[Array] = []
        self._fault = Allocation(device, STATUS_BYTES)
        self._clear_fault()

    def begin(self, is_observed: bool) -> None:
        self.record, self.is_observed = [], is_observed

    def allocate(self, slot: int, size: int, kept: int = 0) -> int:
        old = self.slots[slot]
        if old and size <= old.size:
            return old.address
        # Something that grew is likely to grow again, as a decoder's cache does.
        room = size + max(kept, size // 4) if old else size
        self.record = self.slots[slot] = None
        old = old if kept else None
        new = self.slots[slot] = Allocation(self._device, room)
        if old:
            self.copy(new.address, old.address, kept)
        return new.address

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self._submit(Copy(target, source, size))

    def upload(self, target: int, source: int, size: int) -> None:
        self.record = None
        if size:
            self.stream.upload(target, source, size)
            self.stream.synchronize()

    def download(self, source: int, size: int) -> int:
        self.record = None
        self._downloads.append(self.fetch(source, (size,), np.dtype(np.uint8)))
        self.wait()
        return int(self._downloads[-1].ctypes.data)

    def launch(self, number: int, blocks: int, failures: int, words: int) -> None:
        if blocks <= 0:
            return
        kernel = self._code.kernels[number]
        if blocks > MOST_BLOCKS:
            raise TargetError(f"the inputs are too large: {kernel.symbol} needs {blocks} blocks")
        count = kernel.buffers + kernel.sizes
        values = tuple((c_int64 * (count + kernel.buffers)).from_address(words))
        arguments = self._fault.address, failures, *values[:count]
        self._submit(Launch(number, blocks, arguments, values[count:]))
        if self.is_observed:
            self.wait()

    def _submit(self, work: Launch | Copy) -> None:
        self._downloads.clear()
        self.stream.submit(work)
        if self.record is not None:
            self.record.append(work)
            if len(self.record) > _MOST_RECORDED:
                self.record = None

    def fetch(self, source: int, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        """Return an array that will hold a tensor after the next `wait`."""
        array = np.empty(shape, dtype)
        if array.nbytes:
            self.stream.download(array.ctypes.data, source, array.nbytes)
        return array

    def wait(self) -> None:
        """Wait for the work so far, and raise if it met a bad index."""
        failure = c_int64()
        if self._code.can_fault:
            self.stream.download(ctypes.addressof(failure), self._fault.address, 8)
        self.stream.synchronize()
        if failure:
            self._clear_fault()
            raise IndexFault(failure.value)

    def _clear_fault(self) -> None:
        zeros = ctypes.create_string_buffer(STATUS_BYTES)
        self.upload(self._fault.address, ctypes.addressof(zeros), STATUS_BYTES)

    def end(self) -> None:
        """Even a call that failed must leave no work that uses the caller's memory."""
        self._downloads.clear()
        with suppress(TargetError):
            self.stream.synchronize()


class Table:
    """The services as native code calls them. An exception waits in their `error`."""

    def __init__(self, services: Services) -> None:
        self.native = table = abi.DeviceServices()
        self._callbacks = []
        for name, count in {
            "allocate": 3,
            "copy": 3,
            "upload": 3,
            "download": 2,
            "launch": 4,
        }.items():
            function = _answering(table, services, getattr(services, name))
            self._callbacks.append(ctypes.CFUNCTYPE(None, c_void_p, *[c_int64] * count)(function))
            setattr(table, name, linking.address_of(self._callbacks[-1]))


def _answering(
    table: abi.DeviceServices, services: Services, service: Callable[..., int | None]
) -> Callable[..., None]:
    def answer(call: int, *operands: int) -> None:
        try:
            table.answer = service(*operands) or _DONE
        except BaseException as error:
            services.error = error

    return answer
