"""The driver's adapter, graph replay and DLPack, against a mock of the driver's library."""

import ctypes
import gc
import pickle
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest

import onnxc
from onnxc.driver.options import Options
from onnxc.driver.pipeline import build
from onnxc.runtime.artifact import read_artifact
from onnxc.runtime.cuda.workspace import MOST_GRAPHS

import gpu_check
import gpu_models
from support.gpus import HAS_GPU, needs_cuda
from support.mock_driver import MockDriver
from support.models import assert_same, floats, parse, reference, require

pytestmark = [
    needs_cuda,
    pytest.mark.skipif(HAS_GPU, reason="the real driver has the mock's place"),
    pytest.mark.skipif(not shutil.which("cc"), reason="the mock needs a C compiler"),
]

MODELS = {
    "layers": parse(
        "(float[n, 3] x) => (float[n, 4] y) { h = MatMul(x, w) y = Softmax(h) }", w=floats(3, 4)
    ),
    "lookup": parse("(int64[n] x) => (float[n] y) { y = Gather(table, x) }", table=floats(5)),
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
    return build(MODELS[name], Options(target, "sm_80,sm_90")).artifact


@contextmanager
def mocked(name, **options):
    """Yield the driver, and a function that calls the model. Afterwards nothing may be left."""
    with MockDriver(artifact(name), artifact(name, "cuda-emulator"), **options) as driver:
        models = [onnxc.Model(artifact(name))]
        yield driver, lambda x: models[0].run(None, {"x": x})
        models.clear()
        gc.collect()
        assert not any(driver.live.values()) and not driver.retained


def expected(name, x):
    return reference(MODELS[name], {"x": x})


@pytest.mark.parametrize(
    ("capability", "image"), [(80, "sm_80"), (89, "sm_80"), (90, "sm_90"), (120, "ptx")]
)
def test_loads_the_code_that_suits_the_gpu(capability, image):
    with mocked("layers", capability=capability) as (driver, run):
        assert_same(run(x := floats(5, 3)), expected("layers", x))
        assert driver.formats == {image}


def test_device_chooses_the_gpu(tmp_path):
    x = floats(5, 3)
    artifact("layers").save(path := tmp_path / "model.onnxc")
    with mocked("layers", gpu=3):
        compiled = onnxc.compile(MODELS["layers"], "cuda", arch="sm_80,sm_90", device=3)
        for model in compiled, onnxc.load(path, device=3), pickle.loads(pickle.dumps(compiled)):
            assert_same([model(x)], expected("layers", x))
        del model, compiled
        with pytest.raises(onnxc.TargetError, match="no GPU 4: this process sees 4"):
            onnxc.load(path, device=4)(x)
    with pytest.raises(onnxc.InputError, match="device must be"):
        onnxc.load(path, device="cuda:0")
    with pytest.raises(onnxc.InputError, match="target is cpu"):
        onnxc.compile(MODELS["layers"], device=1)


def test_compiles_for_the_gpu_that_is_present():
    with mocked("lookup", capability=90, gpu=1):
        assert build(MODELS["lookup"], Options("cuda", device=1)).artifact.arch == "sm_90"
    assert build(MODELS["lookup"], Options("cuda")).artifact.arch == "sm_80,sm_90"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"capability": None}, "there is no NVIDIA GPU"),
        ({"capability": 75}, "architecture is sm_75"),
        ({"version": 12040}, "too old: it supports CUDA 12.4"),
        ({"memory": 4096}, "out of memory"),
    ],
)
def test_names_the_cause(options, cause):
    with mocked("layers", **options) as (_, run), pytest.raises(onnxc.TargetError, match=cause):
        run(floats(1000, 3))


@pytest.mark.parametrize(
    ("blocked", "cause"), [([], "there is no NVIDIA driver"), (["cuda"], "onnxc[cuda-runtime]")]
)
def test_an_artifact_loads_without_the_compiler_but_does_not_run(tmp_path, blocked, cause):
    artifact("layers").save(path := tmp_path / "model.onnxc")
    script = f"""
import sys
sys.modules.update(dict.fromkeys({["numba", "onnx", "networkx", *blocked]}))
import onnxc
try:
    onnxc.load({str(path)!r})([[1, 2, 3]])
except onnxc.TargetError as error:
    print(error)
"""
    assert cause in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.parametrize("name", ["layers", "scan"])
def test_a_repeated_shape_is_one_graph_launch(name):
    with mocked(name) as (driver, run):
        for seed in range(5):
            driver.calls.clear()
            assert_same(run(x := floats(6, 3, seed=seed)), expected(name, x))
        work = [call for call in driver.calls if not call.startswith(("cuCtx", "cuStream"))]
        downloads = ["cuMemcpyDtoHAsync"] * len(MODELS[name].graph.output)
        assert work == ["cuMemcpyHtoDAsync", "cuGraphLaunch", *downloads]


def test_graphs_are_bounded_and_survive_growing_memory():
    with mocked("layers") as (driver, run):
        for rows in (40, *range(MOST_GRAPHS + 4), 400, 5):
            for _ in range(3):
                assert_same(run(x := floats(rows, 3)), expected("layers", x))
        assert len(driver.live["executable"]) == MOST_GRAPHS


def test_work_that_depends_on_data_is_not_replayed():
    with mocked("counting") as (driver, run):
        for x in np.float32([[1, 1, 1], [1, 1, 1], [1, 1, 1], [0, 2, 0], [0, 0, 0]]):
            assert_same(run(x), expected("counting", x))
        assert "cuGraphLaunch" not in driver.calls


def test_a_bad_index_is_reported_from_a_graph_too():
    with mocked("lookup") as (driver, run):
        for _ in range(3):
            assert_same(run(x := np.array([4, -5])), expected("lookup", x))
        driver.calls.clear()
        with pytest.raises(onnxc.InputError, match=r"Gather node .* out of range"):
            run(np.array([0, 5]))
        assert "cuGraphLaunch" in driver.calls
        assert_same(run(x), expected("lookup", x))


def test_threads_share_the_weights():
    with mocked("layers") as (driver, run), ThreadPoolExecutor(4) as pool:
        inputs = [floats(n % 7, 3, seed=n) for n in range(40)]
        for x, y in zip(inputs, pool.map(run, inputs)):
            assert_same(y, expected("layers", x))
        assert driver.calls.count("cuDevicePrimaryCtxRetain") == 1


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_the_benchmark_runs_artifacts_that_were_built_elsewhere(tmp_path):
    network = gpu_models.perceptron()
    gpu_check.build(tmp_path, networks={"net": lambda: network})
    emulated = build(tmp_path / "net.onnx", Options("cuda-emulator")).artifact
    with MockDriver(read_artifact(tmp_path / "net.onnxc"), emulated, capability=90) as driver:
        assert gpu_check.describe_gpu()["gpu"] == "Mock GPU"
        assert gpu_check.measure(tmp_path, "net", network, 0)["onnxc"]["error"] < 1e-5
        assert driver.formats == {"sm_90"} and "cuGraphLaunch" in driver.calls
        gc.collect()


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
        write = (
            self.driver.emulator.upload,
            self.address,
            self.values.ctypes.data,
            self.values.nbytes,
        )
        self.driver.live["stream"][stream].append(lambda: write[0](*write[1:]))
        return self.array.__dlpack__(max_version=max_version)


class Unversioned(Foreign):
    def __dlpack__(self, *, stream):
        return super().__dlpack__(stream=stream)


def at(address, dtype, shape):
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    return np.ndarray(shape, dtype, (ctypes.c_byte * size).from_address(address))


def viewed(tensor):
    """Read an output as NVIDIA's own consumer of DLPack describes it."""
    require(find_spec("cuda.core"), "cuda-core")
    from cuda.core.utils import StridedMemoryView

    view = StridedMemoryView.from_dlpack(tensor, stream_ptr=-1)
    assert view.is_device_accessible and view.device_id == 0
    return view, at(view.ptr, view.dtype, view.shape)


@pytest.mark.parametrize("kind", [Foreign, Unversioned])
def test_device_tensors_go_in_and_out_without_a_copy(kind):
    with mocked("layers") as (driver, run):
        given = kind(driver, x := floats(5, 3))
        for _ in range(4):
            driver.calls.clear()
            view, y = viewed(*run(given))
            assert_same([y], expected("layers", x))
            assert view.ptr in driver.launches[-1]
        assert any(given.address in arguments for arguments in driver.launches)
        assert not any(call.startswith("cuMemcpy") for call in driver.calls)
        array = weakref.ref(given.array)
        del given
        assert array() is None, "the input was never given back"
        del view


def test_an_output_is_not_reused_until_it_is_released_and_idle():
    with mocked("layers") as (driver, run):
        inputs = [floats(5, 3, seed=seed) for seed in range(4)]
        held = [viewed(*run(Foreign(driver, x))) for x in inputs]
        assert_same([y for _, y in held], [expected("layers", x)[0] for x in inputs])
        held.clear()
        driver.calls.clear()
        run(Foreign(driver, inputs[0]))
        assert "cuMemAlloc" not in driver.calls
        assert driver.calls.index("cuCtxSynchronize") < driver.calls.index("cuLaunchKernel")


def test_a_misaligned_tensor_is_copied():
    with mocked("layers") as (driver, run):
        view, y = viewed(*run(Foreign(driver, x := floats(5, 3), skip=4)))
        assert_same([y], expected("layers", x))
        del view


@pytest.mark.parametrize(
    ("values", "options", "complaint"),
    [
        (floats(5, 3).astype(np.float64), {}, "float64 on a GPU"),
        (floats(5, 4), {}, r"got float32\[5, 4\]"),
        (floats(3), {}, r"got float32\[3\]"),
        (floats(3, 5), {"view": np.transpose}, "not contiguous"),
        (floats(5, 3), {"device": (2, 1)}, "on GPU 1"),
    ],
)
def test_refuses_device_tensors_that_do_not_fit(values, options, complaint):
    with mocked("layers") as (driver, run), pytest.raises(onnxc.InputError, match=complaint):
        run(Foreign(driver, values, **options))
