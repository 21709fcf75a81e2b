"""ONNX Runtime's execution providers, as targets."""

from collections.abc import Iterable
from typing import Any

from onnxc.errors import InputError, TargetError
from onnxc.runtime.cuda.device import CUDA
from onnxc.runtime.cuda.driver import Driver, present_capability

CPU = "CPUExecutionProvider"
TARGETS = {"CUDAExecutionProvider": CUDA, CPU: "cpu"}

Provider = str | tuple[str, Any]


def get_available_providers() -> list[str]:
    return [name for name in TARGETS if name == CPU or present_capability()]


def get_device() -> str:
    return "CPU" if get_available_providers() == [CPU] else "GPU"


def provider_names(providers: Iterable[Provider] | None) -> list[str]:
    """The CPU comes last, whether or not it was asked for."""
    listed = [providers] if isinstance(providers, str) else providers or ()
    names = [entry[0] if isinstance(entry, tuple | list) and entry else entry for entry in listed]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"providers must be names, or pairs of a name and options: got {listed}")
    return list(dict.fromkeys([*map(str, names), CPU]))


def require_usable(name: str) -> None:
    if name not in TARGETS:
        raise TargetError(f"onnxc only has {' and '.join(TARGETS)}")
    if TARGETS[name] == CUDA:
        Driver()  # which says why, if there is no GPU to use


def provider_of(target: str) -> str:
    return next((name for name in TARGETS if TARGETS[name] == target), CPU)
