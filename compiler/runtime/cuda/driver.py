"""NVIDIA's driver API, and a GPU's context."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from onnxc.errors import TargetError
from onnxc.runtime.cuda.device import PTX, Copy, OutOfMemoryError

OLDEST_DRIVER = 13000  # that of CUDA 13.0, which made the cubins and the PTX
_CAUSES = {
    "CUDA_ERROR_NO_DEVICE": "there is no NVIDIA GPU, or CUDA_VISIBLE_DEVICES hides it",
    "CUDA_ERROR_STUB_LIBRARY": "there is no NVIDIA driver, only the toolkit's stub of one",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "the NVIDIA driver's library and kernel module differ",
    "CUDA_ERROR_OUT_OF_MEMORY": "the GPU is out of memory",
    "CUDA_ERROR_NO_BINARY_FOR_GPU": "the model was compiled for another GPU architecture",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "the NVIDIA driver is too old for the model's PTX",
    "CUDA_ERROR_NOT_INITIALIZED": "CUDA cannot be used in a process that was forked after using it",
}


class Driver:
    """The functions of `cuda.bindings.driver`, but they raise their errors.

    With no `ordinal`, it chooses no `device` and leaves CUDA uninitialized.
    """

    def __init__(self, ordinal: int | None = 0) -> None:
        try:
            self.api: Any = import_module("cuda.bindings.driver")
        except ImportError:
            message = "running on a GPU needs cuda-bindings: pip install 'onnxc[cuda-runtime]'"
            raise TargetError(message) from None
        try:
            version = self.cuDriverGetVersion()
        except RuntimeError as error:  # the bindings find no library to load
            raise TargetError(f"there is no NVIDIA driver: {error}") from None
        if version < OLDEST_DRIVER:
            raise TargetError(
                f"the NVIDIA driver is too old: it supports CUDA {version // 1000}."
                f"{version % 1000 // 10}, and the model needs CUDA {OLDEST_DRIVER // 1000}"
            )
        if ordinal is None:
            return
        self.cuInit(0)
        if ordinal >= (count := self.cuDeviceGetCount()):
            raise TargetError(
                f"there is no GPU {ordinal}: this process sees {count}, numbered from 0"
            )
        self.device = self.cuDeviceGet(ordinal)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self.api, name)

        def checked(*arguments: Any) -> Any:
            status, *results = function(*arguments)
            if status:
                self.check(name, status)
            return results[0] if results else None

        setattr(self, name, checked)
        return checked

    def check(self, what: str, status: int) -> None:
        if status:
            name = self.api.CUresult(status).name
            cause = _CAUSES.get(name, "the NVIDIA driver reported an error")
            kind = OutOfMemoryError if name == "CUDA_ERROR_OUT_OF_MEMORY" else TargetError
            raise kind(f"{cause} ({what} gave {name})")

    def address_of(self, name: str) -> int:
        """Return a function for native code to call, in the form that CUDA 13.0 declares."""
        flags = int(self.api.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM)
        if not (address := self.cuGetProcAddress(name.encode(), OLDEST_DRIVER, flags)):
            raise TargetError(f"the NVIDIA driver has no {name}")
        return int(address)

    def attribute(self, name: str) -> int:
        key = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.cuDeviceGetAttribute(key, self.device))

    def capability(self) -> int:
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        return 10 * major + minor

    def described(self, copy: Copy) -> Any:
        """Return a copy as a `CUDA_MEMCPY3D`."""
        fields = self.api.CUDA_MEMCPY3D()
        fields.srcMemoryType = fields.dstMemoryType = self.api.CUmemorytype.CU_MEMORYTYPE_DEVICE
        fields.dstDevice, fields.srcDevice = copy.target, copy.source
        fields.dstPitch, fields.srcPitch = copy.target_pitch, copy.source_pitch
        fields.Height = fields.srcHeight = fields.dstHeight = copy.rows
        fields.WidthInBytes, fields.Depth = copy.size, 1
        return fields


def has_driver() -> bool:
    """This leaves CUDA uninitialized, so that processes which are forked later can still use it."""
    with suppress(TargetError):
        Driver(ordinal=None)
        return True
    return False


def present_capability(ordinal: int = 0) -> int | None:
    """Return 86 for an sm_86, and None without a usable GPU."""
    with suppress(TargetError):
        return Driver(ordinal).capability()
    return None


def best_format(formats: Sequence[str], capability: int) -> str:
    """A cubin runs on later GPUs of its generation. The PTX is for the oldest, and all later."""
    compiled = sorted(int(name.removeprefix("sm_")) for name in formats if name != PTX)
    if capability < compiled[0]:
        raise TargetError(
            f"the model was compiled for sm_{compiled[0]} and later, and this GPU's architecture"
            f" is sm_{capability}: compile it again with another arch"
        )
    runnable = [c for c in compiled if c <= capability and c // 10 == capability // 10]
    return f"sm_{runnable[-1]}" if runnable else PTX


class Context:
    """The primary context, which PyTorch and CuPy use too. It lasts while anything is in it."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.handle = driver, driver.cuDevicePrimaryCtxRetain(driver.device)
        _at_release(self, driver.cuDevicePrimaryCtxRelease, driver.device)

    @contextmanager
    def current(self) -> Iterator[None]:
        self.driver.cuCtxPushCurrent(self.handle)
        try:
            yield
        finally:
            self.driver.cuCtxPopCurrent()

    def tie(self, owner: object, destroy: Callable[[Any], None], handle: Any) -> Any:
        """Return a handle, which is to be destroyed along with its owner."""

        def release() -> None:
            with self.current():
                destroy(handle)

        _at_release(owner, release)
        return handle


def _at_release(owner: object, function: Callable[..., None], *arguments: Any) -> None:
    def quietly() -> None:
        with suppress(TargetError):  # whatever broke the context has been reported
            function(*arguments)

    weakref.finalize(owner, quietly).atexit = False  # the end of the process frees it all
