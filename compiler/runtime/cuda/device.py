"""What the driver and the emulator have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol

CUDA, EMULATOR = "cuda", "cuda-emulator"
PTX = "ptx"

WARP = 32
MOST_BLOCKS = 2**31 - 1
MOST_THREADS = 1024
DEFAULT_SHARED_BYTES = 48 << 10  # a kernel must opt in to more
MOST_SHARED_BYTES = 99 << 10  # that every GPU from sm_80 on gives a block

# The fault word is followed by counters of 32 bits, by which a kernel's blocks find the last of
# them to finish. They start at zero, and a kernel that meets no fault leaves them so.
COUNTERS = 1022
STATUS_BYTES = 8 + 4 * COUNTERS


@dataclass(frozen=True)
class KernelInfo:
    """Its parameters are the fault word's address, its first failure, the buffers and the sizes."""

    symbol: str
    threads: int
    shared_bytes: int
    buffers: int
    sizes: int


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
    target: int
    source: int
    size: int


class Stream(Protocol):
    """Work is done in order. The host's side of a copy is in use until `synchronize`."""

    handle: int

    def submit(self, work: Launch | Copy) -> None: ...
    def upload(self, target: int, source: int, size: int) -> None: ...
    def download(self, target: int, source: int, size: int) -> None: ...
    def synchronize(self) -> None: ...

    def graph(self, works: Sequence[Launch | Copy]) -> Callable[[], None]:
        """Return a function that submits all the work at once."""


class Device(Protocol):
    """A device with a model's kernels loaded. All but `free` must be used while it is `current`.

    `identity` is DLPack's device type and number, if others can share its memory.
    """

    identity: tuple[int, int] | None

    def current(self) -> AbstractContextManager[Any]: ...
    def stream(self) -> Stream: ...
    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None:
        """Wait for all the work on the device, and then free the memory."""

    def synchronize(self) -> None:
        """Wait for all the work on the device, whoever submitted it."""


class Allocation:
    """Device memory, which is freed with this object."""

    address = 0

    def __init__(self, device: Device, size: int) -> None:
        self.device, self.size = device, max(size, 1)
        self.address = device.allocate(self.size)

    def __del__(self) -> None:
        if self.address:
            self.device.free(self.address)
