"""The driver's adapter and DLPack, against a mock of the driver's library."""

import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxc
from onnxc import backend
from onnxc.driver.options import Options
from onnxc.driver.pipeline import build

from support.mock_models import (
    MODELS,
    Foreign,
    Unversioned,
    artifact,
    expected,
    mocked,
    needs_mock,
    viewed,
)
from support.models import assert_same, floats

pytestmark = needs_mock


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
        prepared = backend.prepare(MODELS["layers"], "CUDA:3", arch="sm_80,sm_90")
        assert_same(prepared.run([x]), expected("layers", x))
        for model in compiled, onnxc.load(path, device=3), pickle.loads(pickle.dumps(compiled)):
            assert_same([model(x)], expected("layers", x))
        del model, compiled, prepared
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
        ({"memory": 8192}, "out of memory"),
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


def test_threads_share_the_weights():
    with mocked("layers") as (driver, run), ThreadPoolExecutor(4) as pool:
        inputs = [floats(n % 7, 3, seed=n) for n in range(40)]
        for x, y in zip(inputs, pool.map(run, inputs)):
            assert_same(y, expected("layers", x))
        assert driver.calls.count("cuDevicePrimaryCtxRetain") == 1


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
