"""ONNX Runtime's execution providers, as targets."""

from collections.abc import Iterable
from typing import Any

from onnxc.errors import InputError, TargetError

CPU = "CPUExecutionProvider"
TARGETS = {CPU: "cpu"}

Provider = str | tuple[str, Any]


def get_available_providers() -> list[str]:
    return [name for name in TARGETS if not _obstacle(name)]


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
    if obstacle := _obstacle(name):
        raise TargetError(obstacle)


def _obstacle(name: str) -> str | None:
    if name not in TARGETS:
        return f"onnxc only has {' and '.join(TARGETS)}"
    return None
