"""A device that runs the kernels' own code on the CPU, and checks what a GPU would let pass."""

import ctypes
import threading
from bisect import bisect_right, insort
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np

from onnxc.errors import TargetError
from onnxc.runtime.cuda.device import (
    EMULATOR,
    MOST_BLOCKS,
    MOST_SHARED_BYTES,
    MOST_THREADS,
    WARP,
    Copy,
    DeviceCode,
    Fence,
    Launch,
    OutOfMemoryError,
)
from onnxc.runtime.native import linking, system
from onnxc.runtime.native.compiling import host_code
from onnxc.runtime.native.triples import family_of, host_triple
from onnxc.runtime.tensors import Array

_STACK_BYTES = (72 << 10) + 320  # the odd part keeps the stacks out of each other's cache sets
_ALLOCATION_ALIGNMENT = 256
_PROBLEMS = {
    1: "touches byte {offset} of {buffer}, which is outside it",
    2: "makes a misaligned access at byte {offset} of {buffer}",
    3: "is not at the barrier where others of its block wait",
    4: "is not at the instruction where others of its warp wait",
    5: "has more than 255 asynchronous copies that it has not waited for",
}
_one_at_a_time = threading.RLock()  # all kernels share the stacks


class EmulatorError(TargetError):
    """A kernel, or the host program, did something that is undefined on a GPU."""


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("kernel", "arguments", "limits")),
        ("blocks", ctypes.c_int32),
        ("threads", ctypes.c_int32),
        ("shared_bytes", ctypes.c_int64),
        ("backwards", ctypes.c_int32),
        ("stacks", ctypes.c_void_p),
        ("report", ctypes.c_int64 * 5),
    )


class Emulator:
    """It is its own stream, and does all work at once.

    Each warp runs alone up to its next barrier. If `runs_backwards`, then blocks, warps and lanes
    go in the opposite order, which changes the results of a kernel that has a race.
    """

    identity: tuple[int, int] | None = None
    largest_pitch = 2**31 - 1
    handle = 0
    runs_backwards = False

    def __init__(self, code: DeviceCode) -> None:
        self._kernels = code.kernels
        self._memory: dict[int, Array] = {}
        self._addresses: list[int] = []
        scheduler, self._stacks = _scheduler()
        symbols = [kernel.symbol for kernel in code.kernels]
        self._library = linking.Library([scheduler, *code.images[EMULATOR]], symbols)
        self._launch = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._library["emulator_launch"])

    @contextmanager
    def current(self) -> Iterator[None]:
        with system.holding_off_forks(), _one_at_a_time:
            yield

    def stream(self) -> "Emulator":
        return self

    def synchronize(self) -> None:
        """There is never anything to wait for."""

    def follow(self, other: int) -> None:
        """There is no other stream."""

    def fence(self) -> Fence:
        raise AssertionError("the emulator's memory is never shared")

    def allocate(self, size: int) -> int:
        try:
            room = np.full(size + _ALLOCATION_ALIGNMENT, 0xFF, np.uint8)  # NaNs, until written
        except (MemoryError, ValueError):
            raise OutOfMemoryError(
                f"the emulator is out of memory: it needs {size} more bytes"
            ) from None
        memory = room[-room.ctypes.data % _ALLOCATION_ALIGNMENT :][:size]
        self._memory[memory.ctypes.data] = memory
        insort(self._addresses, memory.ctypes.data)
        return int(memory.ctypes.data)

    def free(self, address: int, is_in_use: bool = False) -> None:
        with self.current():
            self._addresses.remove(address)
            del self._memory[address]

    def room_at(self, address: int) -> int:
        """Return how many bytes there are from an address to the end of its allocation."""
        if not (position := bisect_right(self._addresses, address)):
            return 0
        start = self._addresses[position - 1]
        return max(start + self._memory[start].size - address, 0)

    def _require_allocated(self, address: int, size: int, what: str) -> None:
        if size > self.room_at(address):
            raise EmulatorError(f"{what}, of {size} bytes at {address:#x}, is not in device memory")

    def upload(self, target: int, source: Array) -> None:
        self._require_allocated(target, source.nbytes, "a copy's target")
        ctypes.memmove(target, source.ctypes.data, source.nbytes)

    def download(self, target: Array, source: int) -> None:
        self._require_allocated(source, target.nbytes, "a copy's source")
        ctypes.memmove(target.ctypes.data, source, target.nbytes)

    def copy(self, copy: Copy) -> None:
        for target, source, size in copy.each_row():
            self._require_allocated(source, size, "a copy's source")
            self._require_allocated(target, size, "a copy's target")
            if abs(target - source) < size:
                raise EmulatorError(f"a copy of {size} bytes at {source:#x} overlaps its target")
            ctypes.memmove(target, source, size)

    def clear(self, target: int, size: int) -> None:
        self._require_allocated(target, size, "what is cleared")
        ctypes.memset(target, 0, size)

    def run(self, commands: Array) -> None:
        for number, extent, *words in commands.tolist():
            if number < 0:
                self.copy(Copy(words[0], words[1], extent))
            else:
                count, buffers = self._kernels[number].arguments, self._kernels[number].buffers
                self.submit(Launch(number, extent, (*words[:count],), (*words[count:][:buffers],)))

    def submit(self, work: Launch) -> None:
        self._check_limits(work)
        self._run(work)

    def _check_limits(self, work: Launch) -> None:
        kernel = self._kernels[work.kernel]
        limits = {
            "blocks": (work.blocks, range(1, MOST_BLOCKS + 1)),
            "threads in a block": (kernel.threads, range(WARP, MOST_THREADS + 1, WARP)),
            "bytes of shared memory": (kernel.shared_bytes, range(MOST_SHARED_BYTES + 1)),
        }
        for what, (count, allowed) in limits.items():
            if count not in allowed:
                raise EmulatorError(f"{kernel.symbol} cannot be launched with {count} {what}")
        for number, (address, size) in enumerate(zip(work.arguments[2:], work.limits)):
            self._require_allocated(address, size, f"buffer {number} of {kernel.symbol}")

    def _run(self, work: Launch) -> None:
        kernel = self._kernels[work.kernel]
        arguments, limits = ((ctypes.c_int64 * len(x))(*x) for x in (work.arguments, work.limits))
        launch = _Launch(
            self._library[kernel.symbol],
            ctypes.addressof(arguments),
            ctypes.addressof(limits),
            work.blocks,
            kernel.threads,
            kernel.shared_bytes,
            self.runs_backwards,
            self._stacks.ctypes.data,
        )
        self._launch(ctypes.addressof(launch))
        problem, buffer, offset, block, thread = launch.report
        # A thread that meets a bad index leaves, and what the others do then is of no account.
        if problem and not ctypes.c_int64.from_address(work.arguments[0]).value:
            name = "shared memory" if buffer < 0 else f"buffer {buffer}"
            text = _PROBLEMS[problem].format(offset=offset, buffer=name)
            raise EmulatorError(f"in {kernel.symbol}, thread {thread} of block {block} {text}")


def _x86_64() -> tuple[list[str], int, int]:
    registers = "rbp", "rbx", "r12", "r13", "r14", "r15"
    saving, restoring = [f"pushq %{r}" for r in registers], [f"popq %{r}" for r in registers[::-1]]
    # A new frame ends with the 32 bytes that Windows lends to a function.
    return [*saving, "movq %rsp, (%rdi)", "movq %rsi, %rsp", *restoring, "retq"], 96, 48


def _aarch64() -> tuple[list[str], int, int]:
    pairs = [
        *(f"x{n}, x{n + 1}" for n in range(19, 31, 2)),
        *(f"d{n}, d{n + 1}" for n in (8, 10, 12, 14)),
    ]
    saving, restoring = (
        [f"{op} {p}, [sp, #{16 * n}]" for n, p in enumerate(pairs)] for op in ("stp", "ldp")
    )
    swap = ["mov x9, sp", "str x9, [x0]", "mov sp, x1"]
    return ["sub sp, sp, #160", *saving, *swap, *restoring, "add sp, sp, #160", "ret"], 160, 88


def scheduler_source(triple: str) -> str:
    """`switch` saves the registers that calls preserve, and goes on with another stack's."""
    is_x86 = family_of(triple) == "x86_64"
    lines, frame_bytes, return_offset = _x86_64() if is_x86 else _aarch64()
    instructions, convention = r"\0A".join(lines), "x86_64_sysvcc" * is_x86  # on Windows too
    return f"""
%Stack = type [{_STACK_BYTES} x i8]
@emulator_shared = global [{MOST_SHARED_BYTES} x i8] zeroinitializer, align 128
{Path(__file__).with_suffix(".ll").read_text("utf-8")}
define internal void @switch(ptr %saved, ptr %other) alwaysinline {{
  call {convention} void @switch_stacks(ptr %saved, ptr %other)
  ret void
}}

define weak {convention} void @switch_stacks(ptr %saved, ptr %other) naked noinline {{
  call void asm sideeffect "{instructions}", "~{{memory}}"()
  unreachable
}}

; Windows' own probe would take these stacks for the thread's, and try to grow that down to them.
define void @__chkstk() naked {{
  call void asm sideeffect "ret", ""()
  unreachable
}}

define internal ptr @new_frame(ptr %top, ptr %function) {{
  %frame = getelementptr i8, ptr %top, i64 -{frame_bytes}
  %return.at = getelementptr i8, ptr %frame, i64 {return_offset}
  store ptr %function, ptr %return.at
  ret ptr %frame
}}
"""


@cache
def _scheduler() -> tuple[bytes, Array]:
    """Return the object that runs a kernel's threads, and their stacks."""
    code = host_code(scheduler_source(host_triple()), optimize=True)
    return code, np.empty(MOST_THREADS * _STACK_BYTES, np.uint8)
