"""Small models that run on the mock driver, and other libraries' tensors for them."""

import ctypes
import gc
import os
import shutil
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec

import numpy as np
import pytest

import onnxc
from onnxc.driver.options import Options
from onnxc.driver.pipeline import build
from onnxc.ort.memory import gpus

from support.gpus import HAS_GPU, needs_cuda
from support.mock_driver import MockDriver, disguised
from support.models import floats, parse, reference


def _lacks_consumer():
    """A test that skipped midway would leave its tensors to be freed under the next mock."""
    return not os.environ.get("CI") and not find_spec("cuda.core")


needs_mock = pytest.mark.skipif(
    HAS_GPU or not shutil.which("cc") or needs_cuda.args[0] or _lacks_consumer(),
    reason="the mock needs the test-cuda extra, a C compiler, and no real driver in its place",
)

MODELS = {
    "layers": parse(
        "(float[n, 3] x) => (float[n, 4] y) { h = MatMul(x, w) y = Softmax(h) }", w=floats(3, 4)
    ),
    "lookup": parse("(int64[n] x) => (y, z) { y = Gather(table, x)  z = Neg(x) }", table=floats(5)),
    "counting": parse("(float[n] x) => (int64[1, m] y) { y = NonZero(x) }"),
    "scan": parse(
        """(float[n, 3] x) => (float[3] total, float[n, 3] y) {
            total, y = Scan<num_scan_inputs=1, body=g (float[3] a, float[3] b) => (c, d) {
                c = Add(a, b)
                d = Neg(c)
            }>(start, x)
        }""",
        start=floats(3),
    ),
}


@cache
def artifact(name, target="cuda"):
    if target == "cuda" and name != "layers":  # one with real cubins is enough
        return disguised(artifact(name, "cuda-emulator"))
    return build(MODELS[name], Options(target, "sm_80,sm_90")).artifact


@contextmanager
def mocked(name, **options):
    """Yield the driver, and a function that calls the model. Afterwards nothing may be left."""
    with MockDriver(artifact(name), artifact(name, "cuda-emulator"), **options) as driver:
        models = [onnxc.Model(artifact(name))]
        try:
            yield driver, lambda x: models[0].run(None, {"x": x})
        finally:
            models.clear()
            gpus._storage.cache_clear()
        gc.collect()
        assert not any(driver.live.values()) and not driver.retained


def expected(name, x):
    return reference(MODELS[name], {"x": x})


class Foreign:
    """Another library's tensor. It is written only when the stream that asked for it gets there."""

    def __init__(self, driver, values, skip=0, view=lambda x: x, device=(2, 0)):
        with driver.emulator.current():
            self.address = driver.emulator.allocate(skip + values.nbytes) + skip
        self.driver, self.values, self.device = driver, values, device
        self.array = view(at(self.address, values.dtype, values.shape))

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream, max_version=None):
        write = partial(self.driver.emulator.upload, self.address, self.values)
        self.driver.live["stream"][stream].append(write)
        return self.array.__dlpack__(max_version=max_version)


class Unversioned(Foreign):
    def __dlpack__(self, *, stream):
        return super().__dlpack__(stream=stream)


def at(address, dtype, shape):
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    return np.ndarray(shape, dtype, (ctypes.c_byte * size).from_address(address))


def viewed(tensor):
    """Read an output as NVIDIA's own consumer of DLPack describes it."""
    from cuda.core.utils import StridedMemoryView

    view = StridedMemoryView.from_dlpack(tensor, stream_ptr=-1)
    assert view.is_device_accessible and view.device_id == MockDriver.active.gpu
    return view, at(view.ptr, view.dtype, view.shape)
