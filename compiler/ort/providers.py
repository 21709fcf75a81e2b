"""ONNX Runtime's execution providers, as targets."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnxc.errors import InputError, TargetError
from onnxc.runtime.cuda.device import CUDA
from onnxc.runtime.cuda.driver import Driver, has_driver

CPU = "CPUExecutionProvider"
TARGETS = {"CUDAExecutionProvider": CUDA, CPU: "cpu"}

Settings = Mapping[Any, Any]
Provider = str | tuple[str, Settings | None]


def get_available_providers() -> list[str]:
    """Looking for a GPU would initialize CUDA, which forked workers could then not use."""
    return [name for name in TARGETS if name == CPU or has_driver()]


def get_device() -> str:
    return "CPU" if get_available_providers() == [CPU] else "GPU"


def get_all_providers() -> list[str]:
    return list(TARGETS)


def requested(
    providers: Sequence[Provider] | None, settings: Sequence[Settings] | None = None
) -> dict[str, Settings]:
    """Return the providers to try, with their settings. The CPU is there, asked for or not."""
    listed: Sequence[Provider] = [providers] if isinstance(providers, str) else providers or ()
    if listed and settings is not None:
        if len(listed) != len(settings):
            raise InputError("providers and provider_options must be of the same length")
        listed = [(x, own) if isinstance(x, str) else x for x, own in zip(listed, settings)]
    chosen: dict[str, Settings] = {}
    for entry in *listed, CPU:
        match entry:
            case str(name):
                chosen.setdefault(name, {})
            case str(name), Mapping() | None as own:
                chosen.setdefault(name, own or {})
            case _:
                raise InputError(
                    f"providers must be names, or pairs of a name and options: got {entry!r}"
                )
    return chosen


def usable_device(name: str, settings: Settings) -> int:
    """Return the device's number. A `TargetError` means that the next provider may be tried."""
    if name not in TARGETS:
        raise TargetError(f"onnxc only has {' and '.join(TARGETS)}")
    if TARGETS[name] != CUDA:
        return 0
    Driver(device := _number(settings, "device_id"))  # which says why, if that GPU is not usable
    return device


def callers_stream(name: str, settings: Settings) -> int:
    """Return the stream whose work a run must follow, or 0 if the settings name none."""
    return _number(settings, "user_compute_stream") if TARGETS[name] == CUDA else 0


def _number(settings: Settings, key: str) -> int:
    if not (text := str(settings.get(key, 0))).isdecimal():
        raise InputError(f"{key} must be a number, from 0, got {text!r}")
    return int(text)


def settings_in_use(name: str, device: int) -> dict[str, str]:
    return {"device_id": str(device)} if TARGETS[name] == CUDA else {}


def provider_of(target: str) -> str:
    return next((name for name in TARGETS if TARGETS[name] == target), CPU)
