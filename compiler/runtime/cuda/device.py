"""What the driver and the emulator have in common."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol

from onnxc.errors import TargetError
from onnxc.runtime.tensors import Array

CUDA, EMULATOR = "cuda", "cuda-emulator"
PTX = "ptx"
DEFAULT_STREAM = 1  # the legacy one, which PyTorch and CuPy use unless they are told otherwise

WARP = 32
MOST_BLOCKS = 2**31 - 1
MOST_THREADS = 1024
DEFAULT_SHARED_BYTES = 48 << 10  # a kernel must opt in to more
MOST_SHARED_BYTES = 99 << 10  # that every GPU from sm_80 on gives a block

# The fault word is followed by counters of 32 bits, by which a kernel's blocks find the last of
# them to finish. They start at zero, and a kernel that meets no fault leaves them so.
COUNTERS = 1022
STATUS_BYTES = 8 + 4 * COUNTERS


class OutOfMemoryError(TargetError):
    """A device has too little memory left."""


@dataclass(frozen=True)
class KernelInfo:
    """Its parameters are the fault word's address, its first failure, the buffers and the sizes."""

    symbol: str
    threads: int
    shared_bytes: int
    buffers: int
    sizes: int

    @property
    def arguments(self) -> int:
        return 2 + self.buffers + self.sizes


@dataclass(frozen=True)
class DeviceCode:
    """`images` has the code of every kernel, for each format: "ptx", "sm_80" and so on."""

    kernels: Sequence[KernelInfo]
    images: Mapping[str, Sequence[bytes]]
    can_fault: bool

    @staticmethod
    def read(description: Mapping[str, Any], objects: Sequence[bytes]) -> DeviceCode:
        kernels, rest = [KernelInfo(**fields) for fields in description["kernels"]], iter(objects)
        images = {name: list(islice(rest, len(kernels))) for name in description["formats"]}
        return DeviceCode(kernels, images, description["can_fault"])


class Launch(NamedTuple):
    """`limits` are the sizes of the buffers, in bytes."""

    kernel: int
    blocks: int
    arguments: tuple[int, ...]
    limits: tuple[int, ...]


class Copy(NamedTuple):
    """Some rows of `size` bytes. A pitch is the distance from one row's start to the next one's."""

    target: int
    source: int
    size: int
    rows: int = 1
    target_pitch: int = 0
    source_pitch: int = 0

    def each_row(self) -> Iterator[tuple[int, int, int]]:
        for row in range(self.rows):
            yield (
                self.target + row * self.target_pitch,
                self.source + row * self.source_pitch,
                self.size,
            )


class Stream(Protocol):
    """Work is done in order. Arrays are row-major."""

    handle: int

    def run(self, commands: Array) -> None:
        """Start a call's commands, which are rows of int64 with unused words at their ends.

        A launch has the kernel, its blocks, its arguments and the sizes of its buffers. A copy has
        -1, its size, its target and its source.
        """

    def upload(self, target: int, source: Array) -> None:
        """The array may change once this returns."""

    def download(self, target: Array, source: int) -> None:
        """The array is filled by the next `synchronize`."""

    def copy(self, copy: Copy) -> None: ...
    def clear(self, target: int, size: int) -> None: ...

    def follow(self, other: int) -> None:
        """Have later work wait for what another stream has been given so far."""

    def synchronize(self) -> None: ...


class Fence(Protocol):
    """It passes when the work that a device had before it is done."""

    def has_passed(self) -> bool: ...
    def wait(self) -> None: ...


class Device(Protocol):
    """A device with a model's kernels loaded. All but `free` must be used while it is `current`.

    `identity` is DLPack's device type and number, if others can share its memory.
    """

    identity: tuple[int, int] | None
    largest_pitch: int

    def current(self) -> AbstractContextManager[Any]: ...
    def stream(self) -> Stream: ...
    def allocate(self, size: int) -> int: ...

    def free(self, address: int, is_in_use: bool = False) -> None:
        """If others' work may still use the memory, first wait for all the work on the device."""

    def fence(self) -> Fence:
        """Return a fence behind all the work on the device, whoever submitted it."""


class Allocation:
    """Device memory, which is freed with this object.

    `shared` has the addresses of the blocks in it that other libraries may still be using.
    """

    address = 0

    def __init__(self, device: Device, size: int) -> None:
        self.device, self.size = device, max(size, 1)
        self.shared: set[int] = set()
        self.address = device.allocate(self.size)

    def __del__(self) -> None:
        if self.address:
            self.device.free(self.address, is_in_use=bool(self.shared))
