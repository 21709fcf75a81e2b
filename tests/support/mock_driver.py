"""A stand-in for NVIDIA's driver library, beneath the real `cuda-bindings`.

Each function has the signature that `cuda.h` gives it, and checks its arguments and its turn. Work
waits in its stream until something synchronizes, and then runs on the emulator.
"""

import ctypes
import gc
import itertools
import subprocess
import sys
import tempfile
import threading
import traceback
from collections import defaultdict
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

from onnxc.runtime.cuda.device import Copy, DeviceCode, Launch
from onnxc.runtime.cuda.emulator import Emulator

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, NOT_READY, UNKNOWN = 1, 2, 100, 600, 999
_DEVICE_MEMORY, _NON_BLOCKING, _MAJOR, _MINOR = 2, 1, 75, 76
_MOST_DYNAMIC_SHARED, _MAX_PITCH, _LEGACY_STREAM, _DISABLE_TIMING = 8, 11, 1, 2
_SHARED_KB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}  # else 99
_LIBRARY = """
void *(*resolve)(const char *);
int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    *function = resolve(name);
    return 0;
}
"""
Handle, Words = c_uint64, POINTER(POINTER(ctypes.c_int64))
Out, IntOut = POINTER(Handle), POINTER(c_int)


class KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", Handle),
        ("sizes", c_uint * 7),
        ("parameters", Words),
        *((name, c_void_p) for name in ("extra", "library_kernel", "context")),
    )


class CopySide(ctypes.Structure):
    _fields_ = (
        ("corner", c_size_t * 4),
        ("memory", c_int),
        *((name, Handle) for name in ("host", "device", "array", "reserved", "pitch", "height")),
    )


class CopyNode(ctypes.Structure):
    _fields_ = (("source", CopySide), ("target", CopySide), ("extent", c_size_t * 3))


SIGNATURES = {
    "cuDriverGetVersion": [IntOut],
    "cuInit": [c_uint],
    "cuGetProcAddress": [c_char_p, Out, c_int, c_uint64, IntOut],
    "cuDeviceGetCount": [IntOut],
    "cuDeviceGet": [IntOut, c_int],
    "cuDeviceGetName": [c_void_p, c_int, c_int],
    "cuDeviceGetAttribute": [IntOut, c_int, c_int],
    "cuDevicePrimaryCtxRetain": [Out, c_int],
    "cuDevicePrimaryCtxRelease": [c_int],
    "cuCtxPushCurrent": [Handle],
    "cuCtxPopCurrent": [Out],
    # The rest need a current context.
    "cuCtxSynchronize": [],
    "cuCtxRecordEvent": [Handle, Handle],
    "cuModuleLoadData": [Out, c_void_p],
    "cuModuleUnload": [Handle],
    "cuModuleGetFunction": [Out, Handle, c_char_p],
    "cuFuncSetAttribute": [Handle, c_int, c_int],
    "cuMemAlloc": [Out, c_size_t],
    "cuMemFree": [Handle],
    "cuMemAllocHost": [Out, c_size_t],
    "cuMemFreeHost": [Handle],
    "cuStreamCreate": [Out, c_uint],
    "cuStreamDestroy": [Handle],
    "cuStreamSynchronize": [Handle],
    "cuStreamWaitEvent": [Handle, Handle, c_uint],
    "cuEventCreate": [Out, c_uint],
    "cuEventRecord": [Handle, Handle],
    "cuEventQuery": [Handle],
    "cuEventSynchronize": [Handle],
    "cuEventElapsedTime": [POINTER(ctypes.c_float), Handle, Handle],
    "cuEventDestroy": [Handle],
    **{
        f"cuMemcpy{way}Async": [Handle, Handle, c_size_t, Handle]
        for way in ("HtoD", "DtoH", "DtoD")
    },
    "cuMemcpy3DAsync": [POINTER(CopyNode), Handle],
    "cuMemsetD8Async": [Handle, ctypes.c_ubyte, c_size_t, Handle],
    "cuLaunchKernel": [Handle, *[c_uint] * 7, Handle, Words, c_void_p],
    "cuGraphCreate": [Out, c_uint],
    "cuGraphAddKernelNode": [Out, Handle, Out, c_size_t, POINTER(KernelNode)],
    "cuGraphAddMemcpyNode": [Out, Handle, Out, c_size_t, POINTER(CopyNode), Handle],
    "cuGraphInstantiateWithFlags": [Out, Handle, c_uint64],
    "cuGraphExecKernelNodeSetParams": [Handle, Handle, POINTER(KernelNode)],
    "cuGraphExecMemcpyNodeSetParams": [Handle, Handle, POINTER(CopyNode), Handle],
    "cuGraphLaunch": [Handle, Handle],
    "cuGraphDestroy": [Handle],
    "cuGraphExecDestroy": [Handle],
}
_WITHOUT_CONTEXT = list(SIGNATURES)[: list(SIGNATURES).index("cuCtxSynchronize")]
_CONTEXT = 0xC0
_handles = itertools.count(0x1000, 0x10)


class MockDriver:
    """Runs the kernels of `artifact`, from those of the same model compiled for the emulator.

    The machine has `gpu + 1` GPUs, and only the last may be used. `default_stream` has the work of
    other libraries. `transfers` has the size of each copy to or from the host.
    """

    active = None

    def __init__(
        self,
        artifact,
        emulated,
        capability=80,
        version=13000,
        memory=1 << 30,
        gpu=0,
        largest_pitch=2**31 - 1,
    ):
        self.code = DeviceCode.read(artifact.device, artifact.objects[1:])
        self.emulator = Emulator(DeviceCode.read(emulated.device, emulated.objects[1:]))
        self.capability, self.version, self.memory = capability, version, memory
        self.gpu, self.largest_pitch = gpu, largest_pitch
        self.calls, self.violations, self.formats, self.launches = [], [], set(), []
        self.default_stream, self.transfers, self.refuses_updates = [], [], False
        self.live = defaultdict(dict)  # by kind, and then by handle
        self.retained, self._shared_limits = 0, {}
        self._clock, self._times = 0, {}
        self._is_initialized, self._depths = False, defaultdict(int)

    def __enter__(self):
        _install()
        gc.collect()  # or an earlier mock's garbage could free our memory at the same address
        MockDriver.active = self
        return self

    def __exit__(self, *_):
        MockDriver.active = None
        assert not self.violations, "\n".join(self.violations)
        assert not any(self._depths.values()), "a context was left current"

    def call(self, name, arguments):
        self.calls.append(name)
        try:
            assert self._is_initialized or name in ("cuDriverGetVersion", "cuInit")
            assert name in _WITHOUT_CONTEXT or self._depths[threading.get_ident()]
            return getattr(self, name)(*arguments) or 0
        except Exception:
            self.violations.append(f"{name}: {traceback.format_exc()}")
            return UNKNOWN

    def _create(self, kind, out, state):
        out[0] = next(_handles)
        self.live[kind][out[0]] = state

    def cuDriverGetVersion(self, out):
        out[0] = self.version

    def cuInit(self, flags):
        assert flags == 0
        self._is_initialized = bool(self.capability)
        return 0 if self.capability else NO_DEVICE

    def cuDeviceGetCount(self, out):
        out[0] = self.gpu + 1

    def cuDeviceGet(self, out, ordinal):
        assert ordinal == self.gpu, "another GPU was touched"
        out[0] = ordinal

    def cuDeviceGetName(self, out, room, device):
        ctypes.memmove(out, name := b"Mock GPU\0", min(len(name), room))

    def cuGetProcAddress(self, name, out, version, flags, status):
        """Earlier versions of some functions take other structures."""
        assert 12000 <= version <= self.version and flags == _LEGACY_STREAM
        out[0], status[0] = _install()[1](name), 0

    def cuDeviceGetAttribute(self, out, attribute, device):
        assert device == self.gpu
        major, minor = divmod(self.capability, 10)
        out[0] = {_MAJOR: major, _MINOR: minor, _MAX_PITCH: self.largest_pitch}[attribute]

    def cuDevicePrimaryCtxRetain(self, out, device):
        assert device == self.gpu
        self.retained, out[0] = self.retained + 1, _CONTEXT

    def cuDevicePrimaryCtxRelease(self, device):
        self.retained -= 1
        assert self.retained > 0 or (self.retained == 0 and not any(self.live.values()))

    def cuCtxPushCurrent(self, context):
        assert self.retained and context == _CONTEXT
        self._depths[threading.get_ident()] += 1

    def cuCtxPopCurrent(self, out):
        assert self._depths[threading.get_ident()]
        self._depths[threading.get_ident()] -= 1

    def cuCtxSynchronize(self):
        self._finish(self._marks(*self._queues()))

    def _queues(self):
        return self.default_stream, *self.live["stream"].values()

    def _queue(self, stream):
        return self.default_stream if stream == _LEGACY_STREAM else self.live["stream"][stream]

    def _marks(self, *queues):
        """Return the last work of each stream. What is queued must be unique."""
        return [(queue, queue[-1]) for queue in queues if queue]

    def _finish(self, marks):
        with self.emulator.current():
            for queue, last in marks:
                for _ in range(queue.index(last) + 1 if last in queue else 0):
                    queue.pop(0)()

    def cuEventCreate(self, out, flags):
        assert flags in (0, _DISABLE_TIMING)
        self._create("event", out, [])
        if not flags:
            self._times[out[0]] = None

    def cuEventElapsedTime(self, out, start, stop):
        assert not self.cuEventQuery(start) and not self.cuEventQuery(stop)
        out[0] = self._times[stop] - self._times[start]

    def milliseconds(self, kernel):
        """Return by how much a launch advances the clock that events read."""
        return 1

    def cuEventRecord(self, event, stream):
        if event in self._times:
            self._queue(stream).append(lambda: self._times.update({event: self._clock}))
        self.live["event"][event][:] = self._marks(self._queue(stream))

    def cuCtxRecordEvent(self, context, event):
        assert context == _CONTEXT
        self.live["event"][event][:] = self._marks(*self._queues())

    def cuEventQuery(self, event):
        return NOT_READY if any(last in queue for queue, last in self.live["event"][event]) else 0

    def cuEventSynchronize(self, event):
        self._finish(self.live["event"][event])

    def cuStreamWaitEvent(self, stream, event, flags):
        assert flags == 0
        self._queue(stream).append(partial(self._finish, list(self.live["event"][event])))

    def cuEventDestroy(self, event):
        del self.live["event"][event]

    def cuModuleLoadData(self, out, image):
        is_cubin = ctypes.string_at(image, 4) == b"\x7fELF"
        [(name, number)] = [
            (name, number)
            for name, images in self.code.images.items()
            for number, code in enumerate(images)
            if (_starts_with(image, code) if is_cubin else ctypes.string_at(image) == code)
        ]
        self.formats.add(name)
        self._create("module", out, number)

    def cuModuleUnload(self, module):
        del self.live["module"][module]

    def cuModuleGetFunction(self, out, module, name):
        assert name.decode() == self.code.kernels[self.live["module"][module]].symbol
        out[0] = module + 1

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == _MOST_DYNAMIC_SHARED and function - 1 in self.live["module"]
        assert value <= _SHARED_KB.get(self.capability, 99) << 10
        self._shared_limits[function] = value

    def cuMemAlloc(self, out, size):
        assert size > 0
        if size + sum(self.live["memory"].values()) > self.memory:
            return OUT_OF_MEMORY
        with self.emulator.current():
            out[0] = self.emulator.allocate(size)
        self.live["memory"][out[0]] = size
        return 0

    def cuMemFree(self, address):
        del self.live["memory"][address]
        self.emulator.free(address)

    def cuMemAllocHost(self, out, size):
        memory = np.empty(size, np.uint8)
        out[0] = memory.ctypes.data
        self.live["pinned"][out[0]] = memory

    def cuMemFreeHost(self, address):
        del self.live["pinned"][address]

    def _pinned(self, address, size):
        """The driver would take pageable memory too, but then copy it slowly, and block."""
        self.transfers.append(size)
        [view] = [
            memory[address - start :][:size]
            for start, memory in list(self.live["pinned"].items())
            if start <= address <= start + memory.size - size
        ]
        return view

    def cuStreamCreate(self, out, flags):
        assert flags == _NON_BLOCKING
        self._create("stream", out, [])

    def cuStreamDestroy(self, stream):
        self.cuStreamSynchronize(stream)
        del self.live["stream"][stream]

    def cuStreamSynchronize(self, stream):
        self._finish(self._marks(self._queue(stream)))

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self._queue(stream).append(
            partial(self.emulator.upload, target, self._pinned(source, size))
        )

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        pinned = self._pinned(target, size)
        self._queue(stream).append(partial(self.emulator.download, pinned, source))

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        self._queue(stream).append(partial(self.emulator.copy, Copy(target, source, size)))

    def cuMemcpy3DAsync(self, pointer, stream):
        self._queue(stream).append(partial(self.emulator.copy, self._copy(pointer[0])))

    def _copy(self, node):
        width, rows, depth = node.extent
        assert width and rows and depth == 1
        for side in node.source, node.target:
            assert side.memory == _DEVICE_MEMORY and not any(side.corner) and not side.reserved
            assert width <= side.pitch <= self.largest_pitch and side.height >= rows
        pitches = node.target.pitch, node.source.pitch
        return Copy(node.target.device, node.source.device, width, rows, *pitches)

    def cuMemsetD8Async(self, target, value, size, stream):
        assert value == 0
        self._queue(stream).append(partial(self.emulator.clear, target, size))

    def cuLaunchKernel(self, function, *rest):
        *sizes, stream, parameters, extra = rest
        self._queue(stream).append(self._launch(function, sizes, parameters, extra))

    def _launch(self, function, sizes, parameters, extra):
        number = self.live["module"][function - 1]
        kernel = self.code.kernels[number]
        assert sizes[1:] == [1, 1, kernel.threads, 1, 1, kernel.shared_bytes] and not extra
        assert kernel.shared_bytes <= self._shared_limits.get(function, 48 << 10)
        arguments = tuple(parameters[n][0] for n in range(2 + kernel.buffers + kernel.sizes))

        def run():
            self.launches.append(arguments)
            self._clock += self.milliseconds(kernel)
            limits = tuple(map(self.emulator.room_at, arguments[2 : 2 + kernel.buffers]))
            self.emulator.submit(Launch(number, sizes[0], arguments, limits))

        return run

    def cuGraphCreate(self, out, flags):
        assert flags == 0
        self._create("graph", out, {})

    def _add_node(self, out, graph, dependencies, count, work):
        nodes = self.live["graph"][graph]
        assert [dependencies[n] for n in range(count)] == list(nodes)[-1:], "not one chain"
        out[0] = next(_handles)
        nodes[out[0]] = work

    def _kernel_node(self, node):
        assert not node.library_kernel and not node.context
        return self._launch(node.function, list(node.sizes), node.parameters, node.extra)

    def _copy_node(self, node, context):
        copy = self._copy(node)
        assert context == _CONTEXT and copy.rows == 1, "only such a copy can be updated"
        return partial(self.emulator.copy, copy)

    def cuGraphAddKernelNode(self, out, graph, dependencies, count, pointer):
        self._add_node(out, graph, dependencies, count, self._kernel_node(pointer[0]))

    def cuGraphAddMemcpyNode(self, out, graph, dependencies, count, pointer, context):
        self._add_node(out, graph, dependencies, count, self._copy_node(pointer[0], context))

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        assert flags == 0
        self._create("executable", out, (graph, dict(self.live["graph"][graph])))

    def _update(self, executable, node, work):
        graph, works = self.live["executable"][executable]
        assert type(self.live["graph"][graph][node]) is type(work), "a node changed its kind"
        if self.refuses_updates:
            return INVALID_VALUE
        works[node] = work
        return 0

    def cuGraphExecKernelNodeSetParams(self, executable, node, pointer):
        return self._update(executable, node, self._kernel_node(pointer[0]))

    def cuGraphExecMemcpyNodeSetParams(self, executable, node, pointer, context):
        return self._update(executable, node, self._copy_node(pointer[0], context))

    def cuGraphLaunch(self, executable, stream):
        works = list(self.live["executable"][executable][1].values())
        self._queue(stream).append(lambda: [work() for work in works])

    def cuGraphDestroy(self, graph):
        del self.live["graph"][graph]

    def cuGraphExecDestroy(self, executable):
        del self.live["executable"][executable]


def disguised(emulated):
    """Return an artifact of the emulator as one for sm_80, which saves compiling it again."""
    return replace(emulated, target="cuda", device={**emulated.device, "formats": ["sm_80"]})


def _starts_with(address, code):
    """Read no further than the first difference, since the image may be shorter."""
    memory = ctypes.cast(address, POINTER(ctypes.c_ubyte))
    return all(memory[n] == byte for n, byte in enumerate(code))


@cache
def _install():
    """Load a library with the driver's name. It stays, but without a mock it finds no device."""
    if sys.platform != "linux":
        pytest.skip("the mock is a library for Linux")

    def forwarder(name):
        def forward(*arguments):
            return MockDriver.active.call(name, arguments) if MockDriver.active else NO_DEVICE

        return ctypes.CFUNCTYPE(c_int, *SIGNATURES[name])(forward)

    functions = {name.encode(): forwarder(name) for name in SIGNATURES}

    @ctypes.CFUNCTYPE(c_void_p, c_char_p)
    def resolve(name):
        return ctypes.cast(functions.get(name), c_void_p).value

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libcuda.so.1")
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-xc", "-", "-o", path]
        subprocess.run(command, input=_LIBRARY, text=True, check=True)
        library = ctypes.CDLL(path)
    c_void_p.in_dll(library, "resolve").value = ctypes.cast(resolve, c_void_p).value
    return library, resolve
