"""A real GPU, through NVIDIA's driver API."""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from onnxc.errors import TargetError
from onnxc.runtime.cuda.device import DEFAULT_SHARED_BYTES, PTX, Copy, DeviceCode, Launch
from onnxc.runtime.cuda.dlpack import CUDA_MEMORY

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
    """The functions of `cuda.bindings.driver`, but they raise their errors."""

    def __init__(self, ordinal: int = 0) -> None:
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
                cause = _CAUSES.get(status.name, "the NVIDIA driver reported an error")
                raise TargetError(f"{cause} ({name} gave {status.name})")
            return results[0] if results else None

        setattr(self, name, checked)
        return checked

    def capability(self) -> int:
        attributes = self.api.CUdevice_attribute
        major = self.cuDeviceGetAttribute(
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, self.device
        )
        minor = self.cuDeviceGetAttribute(
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, self.device
        )
        return int(10 * major + minor)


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


class _Context:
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


class Gpu:
    def __init__(self, code: DeviceCode, ordinal: int) -> None:
        self.identity: tuple[int, int] | None = CUDA_MEMORY, ordinal
        self.driver = driver = Driver(ordinal)
        self.kernels, self.functions = code.kernels, []
        images = code.images[best_format(list(code.images), driver.capability())]
        self.context = _Context(driver)
        self.current = self.context.current
        with self.current():
            for kernel, image in zip(code.kernels, images):
                module = driver.cuModuleLoadData(image + b"\0")  # which PTX must end with
                self.context.tie(self, driver.cuModuleUnload, module)
                function = driver.cuModuleGetFunction(module, kernel.symbol.encode())
                if kernel.shared_bytes > DEFAULT_SHARED_BYTES:
                    attributes = driver.api.CUfunction_attribute
                    limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    driver.cuFuncSetAttribute(function, limit, kernel.shared_bytes)
                self.functions.append(function)

    def stream(self) -> "GpuStream":
        return GpuStream(self)

    def allocate(self, size: int) -> int:
        return int(self.driver.cuMemAlloc(size))

    def free(self, address: int) -> None:
        with suppress(TargetError), self.current():
            self.synchronize()
            self.driver.cuMemFree(address)

    def synchronize(self) -> None:
        self.driver.cuCtxSynchronize()


class GpuStream:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._driver = gpu, gpu.driver
        flags = int(gpu.driver.api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._stream = gpu.context.tie(
            self, gpu.driver.cuStreamDestroy, gpu.driver.cuStreamCreate(flags)
        )
        self.handle = int(self._stream)

    def upload(self, target: int, source: int, size: int) -> None:
        self._driver.cuMemcpyHtoDAsync(target, source, size, self._stream)

    def download(self, target: int, source: int, size: int) -> None:
        self._driver.cuMemcpyDtoHAsync(target, source, size, self._stream)

    def synchronize(self) -> None:
        self._driver.cuStreamSynchronize(self._stream)

    def submit(self, work: Launch | Copy) -> None:
        if isinstance(work, Copy):
            self._driver.cuMemcpyDtoDAsync(*work, self._stream)
            return
        kernel, parameters = self._gpu.kernels[work.kernel], _Parameters(work.arguments)
        self._driver.cuLaunchKernel(
            self._gpu.functions[work.kernel],
            *(work.blocks, 1, 1),
            *(kernel.threads, 1, 1),
            kernel.shared_bytes,
            self._stream,
            parameters.address,
            0,
        )

    def graph(self, works: Sequence[Launch | Copy]) -> Callable[[], None]:
        """It is built node by node, since other threads' calls could break a stream's capture."""
        driver, previous = self._driver, list[Any]()
        graph = driver.cuGraphCreate(0)
        try:
            for work in works:
                add = self._add_copy if isinstance(work, Copy) else self._add_launch
                previous = [add(graph, previous, work)]  # type: ignore[arg-type]
            executable = driver.cuGraphInstantiate(graph, 0)
        finally:
            driver.cuGraphDestroy(graph)

        def replay() -> None:
            driver.cuGraphLaunch(executable, self._stream)

        self._gpu.context.tie(replay, driver.cuGraphExecDestroy, executable)
        return replay

    def _add_launch(self, graph: Any, previous: list[Any], work: Launch) -> Any:
        kernel, parameters = self._gpu.kernels[work.kernel], _Parameters(work.arguments)
        node = self._driver.api.CUDA_KERNEL_NODE_PARAMS()
        node.func = self._gpu.functions[work.kernel]
        node.gridDimX, node.gridDimY, node.gridDimZ = work.blocks, 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = kernel.threads, 1, 1
        node.sharedMemBytes, node.kernelParams = kernel.shared_bytes, parameters.address
        return self._driver.cuGraphAddKernelNode(graph, previous, len(previous), node)

    def _add_copy(self, graph: Any, previous: list[Any], work: Copy) -> Any:
        api, context = self._driver.api, self._gpu.context.handle
        node = api.CUDA_MEMCPY3D()
        node.srcMemoryType = node.dstMemoryType = api.CUmemorytype.CU_MEMORYTYPE_DEVICE
        node.srcDevice, node.dstDevice = work.source, work.target
        node.WidthInBytes = node.srcPitch = node.dstPitch = work.size
        node.Height = node.srcHeight = node.dstHeight = node.Depth = 1
        return self._driver.cuGraphAddMemcpyNode(graph, previous, len(previous), node, context)


class _Parameters:
    """The driver takes an array of pointers to a kernel's arguments, and copies them."""

    def __init__(self, arguments: Sequence[int]) -> None:
        self._words = (ctypes.c_int64 * len(arguments))(*arguments)
        start = ctypes.addressof(self._words)
        self._pointers = (ctypes.c_void_p * len(arguments))(
            *range(start, start + 8 * len(arguments), 8)
        )
        self.address = ctypes.addressof(self._pointers)
