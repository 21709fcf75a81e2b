"""An interpreter of PTX, which runs in place of a GPU what NVVM made of the kernels.

It follows NVIDIA's PTX ISA, and shares no instruction with the kernels or the emulator. Each
register is a NumPy array over the threads of several blocks.
"""

import ctypes
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest.mock import patch

from onnxc.runtime.cuda import workspace
from onnxc.runtime.cuda.device import EMULATOR, PTX, KernelInfo
from onnxc.runtime.cuda.emulator import Emulator

from support.compiling import check
from support.ptx.grid import run
from support.ptx.parsing import PtxError

__all__ = ["PtxError", "check_ptx", "interpreting"]


@dataclass
class Launched:
    """`conflicts` has the extra passes through shared memory's banks, for each instruction."""

    kernel: KernelInfo
    blocks: int
    ptx: bytes
    conflicts: Counter = field(default_factory=Counter)


@contextmanager
def interpreting():
    """Models for the target "cuda" that are first called within run here. Yield their launches."""
    launches = []

    class Interpreter(Emulator):
        """It takes only its memory and its stream from the emulator."""

        def __init__(self, code, *_):
            super().__init__(replace(code, kernels=[], images={EMULATOR: []}))
            self._kernels, self._ptx = code.kernels, code.images[PTX]

        def _run(self, work):
            kernel, status = self._kernels[work.kernel], work.arguments[0]
            launches.append(launch := Launched(kernel, work.blocks, self._ptx[work.kernel]))
            buffers = [(status, self.room_at(status)), *zip(work.arguments[2:], work.limits)]
            grid = work.blocks, kernel.threads, kernel.shared_bytes
            try:
                launch.conflicts = run(launch.ptx.decode(), *grid, work.arguments, buffers)
            except PtxError as error:
                # A thread that meets a bad index leaves, and what others do then is of no account.
                if not ctypes.c_int64.from_address(status).value:
                    error.add_note(f"in {kernel.symbol}")
                    raise

    with patch.object(workspace, "Gpu", Interpreter):
        yield launches


def check_ptx(model, *feeds, arch="sm_80", **options):
    """Compile a model, compare its PTX with ONNX Runtime on each feed, and return the launches."""
    with interpreting() as launches:
        check(model, *feeds, target="cuda", arch=arch, **options)
    return launches
