"""The GPUs that code can be compiled for."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxc.errors import TargetError
from onnxc.ir.codes import BYTES
from onnxc.ir.dtypes import INT32
from onnxc.ir.expr import Expr
from onnxc.ir.machine import Machine, Packing
from onnxc.ir.patterns import stored_as
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index
from onnxc.runtime.cuda.device import EMULATOR, MOST_SHARED_BYTES, WARP
from onnxc.runtime.cuda.driver import present_capability
from onnxc.targets.cpu import arch as cpu

WIDEST_ACCESS = 16  # bytes that one thread loads at once, from a multiple of as many

_CAPABILITIES = (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)
_WITHOUT_A_GPU = (80, 90)
_SM_75_SHARED_BYTES = 64 << 10


@dataclass(frozen=True, kw_only=True)
class Gpu(Machine):
    """A warp takes the place of a vector, and a fused row must fit a block's shared memory."""

    vector_bytes: int = 4 * WARP
    has_masks: bool = True
    cache_bytes: int = 1 << 19
    alignment: int = WIDEST_ACCESS
    longest_row: int = 1 << 14
    multiplies_halves: bool = True

    def packing(self, left: Expr, right: Expr, column: Index, steps: Sequence[Index]) -> Packing:
        """A panel is as wide as one warp reads at once, or as two do.

        Tensor cores need each column's bytes together, since `ldmatrix` cannot transpose those.
        """
        is_bytes = right.dtype == INT32 and any(stored_as(right, x) is not None for x in BYTES)
        if is_bytes and column not in left.variables:
            return Packing(1)
        lanes = self.lanes(right.dtype)
        return Packing(lanes if dims.at_most(column.extent, lanes) else 2 * lanes)


@dataclass(frozen=True)
class Arch:
    """`capabilities` rise, and 86 stands for sm_86. The host program runs on the CPU `host`."""

    capabilities: tuple[int, ...]
    host: cpu.Arch
    is_emulated: bool
    machine: Gpu = field(default_factory=Gpu)
    rounds_to_tf32: bool = False

    @property
    def name(self) -> str:
        return ",".join(f"sm_{capability}" for capability in self.capabilities)

    @property
    def has_tensor_cores(self) -> bool:
        return self.capabilities[0] >= 80

    @property
    def shared_bytes(self) -> int:
        """The most that a block may use. Some GPUs have more, but later ones must run it too."""
        return MOST_SHARED_BYTES if self.capabilities[0] >= 80 else _SM_75_SHARED_BYTES

    @property
    def runs_on(self) -> str:
        if self.is_emulated:
            return f"the CUDA emulator, on {self.host.runs_on}"
        return f"NVIDIA GPUs of compute capability {self.capabilities[0] / 10} and later"


def find_arch(target: str, name: str | None, device: int = 0) -> Arch:
    """Return GPUs such as "sm_80" or "sm_80,sm_90". By default, that of GPU `device`."""
    known = {f"sm_{capability}": capability for capability in _CAPABILITIES}
    is_emulated = target == EMULATOR
    if name is None:
        present = None if is_emulated else present_capability(device)
        usable = [c for c in _CAPABILITIES if present and c <= present]
        capabilities = tuple(usable[-1:]) or _WITHOUT_A_GPU
    elif known.keys() >= (names := set(str(name).split(","))):
        capabilities = tuple(sorted(known[part] for part in names))
    else:
        raise TargetError(f"unknown arch {name!r}: join any of {', '.join(known)} with commas")
    host = cpu.without_unused_extensions(cpu.find_arch(None), [])
    if not is_emulated and host.triple.startswith("x86_64"):
        host = cpu.find_arch("x86-64-v2")  # it only counts, so it may as well run anywhere
    return Arch(capabilities, host, is_emulated)
