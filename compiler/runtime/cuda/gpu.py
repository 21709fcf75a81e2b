"""A real GPU: its kernels, its memory and its streams."""

import ctypes
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from onnxc.errors import TargetError
from onnxc.runtime.cuda.device import (
    DEFAULT_SHARED_BYTES,
    Copy,
    DeviceCode,
    KernelInfo,
    OutOfMemoryError,
)
from onnxc.runtime.cuda.dlpack import CUDA_MEMORY
from onnxc.runtime.cuda.driver import Context, Driver, best_format
from onnxc.runtime.cuda.launching import Launcher
from onnxc.runtime.tensors import Array

# Host copies go through pinned memory in pieces, so that one moves while the next is staged.
STAGING_BYTES, _PIECE_BYTES = 4 << 20, 1 << 20
_STAGING_ALIGNMENT = 256


class Gpu:
    """Without `code`, it only holds and moves tensors."""

    def __init__(self, code: DeviceCode | None, ordinal: int) -> None:
        self.identity: tuple[int, int] | None = CUDA_MEMORY, ordinal
        self.driver = driver = Driver(ordinal)
        self.largest_pitch = driver.attribute("MAX_PITCH")
        self.kernels = code.kernels if code else []
        images = code.images[best_format(list(code.images), driver.capability())] if code else []
        self.context = Context(driver)
        self.current = self.context.current
        with self.current():
            self.functions = list(map(self._loaded, self.kernels, images))

    def _loaded(self, kernel: KernelInfo, image: bytes) -> Any:
        driver = self.driver
        module = driver.cuModuleLoadData(image + b"\0")  # which PTX must end with
        self.context.tie(self, driver.cuModuleUnload, module)
        function = driver.cuModuleGetFunction(module, kernel.symbol.encode())
        if kernel.shared_bytes > DEFAULT_SHARED_BYTES:
            limit = driver.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.cuFuncSetAttribute(function, limit, kernel.shared_bytes)
        return function

    def stream(self) -> "GpuStream":
        return GpuStream(self)

    def allocate(self, size: int) -> int:
        return int(self.driver.cuMemAlloc(size))

    def free(self, address: int, is_in_use: bool = False) -> None:
        with suppress(TargetError), self.current():
            if is_in_use:
                self.driver.cuCtxSynchronize()
            self.driver.cuMemFree(address)

    def fence(self) -> "Event":
        event = Event(self.context)
        self.driver.cuCtxRecordEvent(self.context.handle, event.handle)
        return event


class Event:
    """A point in a GPU's work."""

    def __init__(self, context: Context) -> None:
        self._driver = driver = context.driver
        flags = int(driver.api.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self.handle = context.tie(self, driver.cuEventDestroy, driver.cuEventCreate(flags))

    def has_passed(self) -> bool:
        [status] = self._driver.api.cuEventQuery(self.handle)
        if status == self._driver.api.CUresult.CUDA_ERROR_NOT_READY:
            return False
        self._driver.check("cuEventQuery", status)
        return True

    def wait(self) -> None:
        self._driver.cuEventSynchronize(self.handle)


class GpuStream:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._driver = gpu, (driver := gpu.driver)
        flags = int(driver.api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._stream = gpu.context.tie(self, driver.cuStreamDestroy, driver.cuStreamCreate(flags))
        self.handle = int(self._stream)
        try:
            pinned = driver.cuMemAllocHost(STAGING_BYTES)
        except OutOfMemoryError as error:
            raise TargetError("the host has no more memory that can be pinned") from error
        self._pinned = gpu.context.tie(self, driver.cuMemFreeHost, pinned)
        self._staging = np.asarray((ctypes.c_uint8 * STAGING_BYTES).from_address(pinned))
        self._staged = 0
        self._arriving: list[tuple[Array, int]] = []  # pieces of arrays, and where they are staged

    @cached_property
    def _launcher(self) -> Launcher:
        return Launcher(self._gpu.context, self._gpu.kernels, self._gpu.functions, self._stream)

    @cached_property
    def _event(self) -> Event:
        return Event(self._gpu.context)

    def run(self, commands: Array) -> None:
        self._launcher.run(commands)

    def upload(self, target: int, source: Array) -> None:
        contents = source.reshape(-1).view(np.uint8)
        for start in range(0, contents.size, _PIECE_BYTES):
            piece = contents[start : start + _PIECE_BYTES]
            at = self._room_for(piece.size)
            self._staging[at : at + piece.size] = piece
            self._driver.cuMemcpyHtoDAsync(
                target + start, self._pinned + at, piece.size, self._stream
            )

    def download(self, target: Array, source: int) -> None:
        contents = target.reshape(-1).view(np.uint8)
        for start in range(0, contents.size, _PIECE_BYTES):
            piece = contents[start : start + _PIECE_BYTES]
            at = self._room_for(piece.size)
            self._driver.cuMemcpyDtoHAsync(
                self._pinned + at, source + start, piece.size, self._stream
            )
            self._arriving.append((piece, at))

    def _room_for(self, size: int) -> int:
        if self._staged + size > STAGING_BYTES:
            self.synchronize()
        start = self._staged
        self._staged += size + -size % _STAGING_ALIGNMENT
        return start

    def copy(self, copy: Copy) -> None:
        if copy.rows > 1 and max(copy.target_pitch, copy.source_pitch) <= self._gpu.largest_pitch:
            self._driver.cuMemcpy3DAsync(self._driver.described(copy), self._stream)
        else:
            for row in copy.each_row():
                self._driver.cuMemcpyDtoDAsync(*row, self._stream)

    def clear(self, target: int, size: int) -> None:
        self._driver.cuMemsetD8Async(target, 0, size, self._stream)

    def follow(self, other: int) -> None:
        self._driver.cuEventRecord(self._event.handle, other)
        self._driver.cuStreamWaitEvent(self._stream, self._event.handle, 0)

    def synchronize(self) -> None:
        arriving, self._arriving = self._arriving, []
        self._driver.cuStreamSynchronize(self._stream)
        for piece, at in arriving:
            piece[:] = self._staging[at : at + piece.size]
        self._staged = 0
