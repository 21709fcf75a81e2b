"""Everything that depends on the operating system or the processor."""

import math
import mmap
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from onnxc.runtime.tensors import Array

_HUGE_PAGE = 2 << 20


def host_platform() -> str:
    return platform_of(llvm.get_process_triple())


def platform_of(triple: str) -> str:
    """Return the processor family and the system, without the vendor."""
    family, _, system, *_ = triple.split("-")
    return f"{family.replace('arm64', 'aarch64')}-{system.rstrip('0123456789.')}"


@cache
def host_features() -> frozenset[str]:
    try:
        return frozenset(name for name, is_on in llvm.get_host_cpu_features().items() if is_on)
    except RuntimeError:  # LLVM cannot ask every system
        return frozenset()


def spin_hint(triple: str) -> str:
    """Return the LLVM IR of `relax`, which a thread calls while it waits."""
    instruction = "pause" if triple.startswith("x86_64") else "isb"
    body = f'call void asm sideeffect "{instruction}", ""()\n  ret void'
    return f"define internal void @relax() {{\n  {body}\n}}\n"


def default_threads(root: Path = Path("/sys")) -> int:
    """Return how many cores this process may keep busy. Hyper-threads of one core count once."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    siblings = "devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(root / siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)}
    group = root / "fs/cgroup"
    limit = _read(group / "cpu.max") or " ".join(
        _read(group / f"cpu/cpu.cfs_{name}_us") for name in ("quota", "period")
    )
    quota, period, *_ = [*limit.split(), "", ""]
    if quota.isdigit() and period.isdigit():
        return max(min(len(cores), math.ceil(int(quota) / int(period))), 1)
    return len(cores)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def after_fork(in_child: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)


def zeroed_pages(size: int) -> Array:
    """Return bytes that start on a page, in huge pages if the system has them."""
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else 1
    pages = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    room = np.frombuffer(pages, np.uint8)
    return room[-room.ctypes.data % alignment :][:size]
