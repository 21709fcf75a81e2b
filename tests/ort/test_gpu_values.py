"""Sessions, values and bindings on a GPU, against the mock driver."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import onnxc as ort

from support.mock_models import MODELS, artifact, at, expected, mocked, needs_mock, viewed
from support.models import assert_same, floats

pytestmark = needs_mock

CUDA, GPU = "CUDAExecutionProvider", 3
X = floats(9, 3)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    artifact("layers").save(saved := tmp_path_factory.mktemp("gpu") / "model.onnxc")
    return saved


def on_the_mock(check):
    """What a check makes is gone before the mock looks for leaks."""

    def test(path):
        with mocked("layers", gpu=GPU) as (driver, _):
            check(driver, partial(opened, path))

    return test


def opened(path, **settings):
    return ort.InferenceSession(path, providers=[(CUDA, {"device_id": GPU, **settings})])


def on_gpu(array):
    return ort.OrtValue.ortvalue_from_numpy(array, "cuda", GPU)


def pending(driver, stream, values):
    """Return the address of memory that a stream has yet to fill."""
    with driver.emulator.current():
        address = driver.emulator.allocate(values.nbytes)
    stream.append(partial(driver.emulator.upload, address, values))
    return address


def test_listing_the_providers_leaves_cuda_to_forked_workers():
    with mocked("layers") as (driver, _):
        assert ort.get_available_providers()[0] == CUDA and ort.get_device() == "GPU"
        assert set(driver.calls) == {"cuDriverGetVersion"}
    with mocked("layers", version=12040):
        assert CUDA not in ort.get_available_providers()


@on_the_mock
def test_device_id_chooses_the_gpu(driver, open_session):
    session = open_session()
    assert session.get_provider_options()[CUDA] == {"device_id": "3"}
    assert_same(session.run(None, {"x": X}), expected("layers", X))
    with pytest.warns(UserWarning, match="no GPU 4"):
        ort.InferenceSession(MODELS["layers"].SerializeToString(), None, [CUDA], [{"device_id": 4}])
    with pytest.raises(RuntimeError, match="no GPU 4"):
        ort.OrtValue.ortvalue_from_numpy(X, "cuda", 4)


@on_the_mock
def test_a_value_on_a_gpu(driver, open_session):
    value = on_gpu(np.asfortranarray(X))
    assert (value.device_name(), value.shape(), value.data_type()) == (
        "cuda",
        [9, 3],
        "tensor(float)",
    )
    assert value.tensor_size_in_bytes() == X.nbytes and viewed(value)[0].ptr == value.data_ptr()
    other = ort.OrtValue.ortvalue_from_shape_and_type([3, 9], np.float32, "cuda", GPU)
    assert_same([value.numpy(), other.numpy()], [X, np.zeros((3, 9), np.float32)])
    alias, host = ort.OrtValue.from_dlpack(other), ort.OrtValue.ortvalue_from_numpy(X * 0)
    ort.copy_tensors([value, alias], [other, host])
    assert alias.data_ptr() == other.data_ptr() and alias.device_name() == "cuda"
    value.update_inplace(-X)
    assert_same([host.numpy(), value.numpy()], [X, -X])
    narrow = X.astype(ml_dtypes.float8_e5m2)
    assert ort.OrtValue.from_dlpack(on_gpu(narrow)).numpy().tobytes() == narrow.tobytes()
    assert on_gpu(X[:0]).numpy().shape == (0, 3)
    for mistake in lambda: on_gpu(np.array(["a"])), lambda: value.update_inplace(X[1:]):
        with pytest.raises(RuntimeError):
            mistake()


@on_the_mock
def test_a_run_takes_values_from_a_gpu_and_returns_arrays(driver, open_session):
    for session in open_session(), ort.InferenceSession(MODELS["layers"].SerializeToString()):
        assert_same(session.run(None, {"x": on_gpu(X)}), expected("layers", X))
        [y] = session.run_with_ort_values(None, {"x": on_gpu(X)})
        assert y.device_name() == "cpu"
        assert_same([y.numpy()], expected("layers", X))
    with pytest.raises(ort.InputError, match="float64 on a GPU"):
        open_session().run(None, {"x": on_gpu(X.astype(np.float64))})


@on_the_mock
def test_a_binding_on_a_gpu_copies_nothing_through_the_host(driver, open_session):
    session, x = open_session(), on_gpu(X)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_output("y", "cuda", GPU)
    session.run_with_iobinding(binding)
    [y] = binding.get_outputs()
    x.update_inplace(-X)
    driver.calls.clear()
    session.run_with_iobinding(binding)
    assert "cuGraphLaunch" in driver.calls and y.device_name() == "cuda"
    assert {"cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuCtxSynchronize"}.isdisjoint(driver.calls)
    assert_same([y.numpy(), *binding.copy_outputs_to_cpu()], expected("layers", -X) * 2)


@on_the_mock
def test_inputs_and_outputs_may_be_on_different_devices(driver, open_session):
    for session in open_session(), ort.InferenceSession(MODELS["layers"].SerializeToString()):
        for x, place in (ort.OrtValue.ortvalue_from_numpy(X), "cuda"), (on_gpu(X), "cpu"):
            binding = session.io_binding()
            binding.bind_ortvalue_input("x", x)
            binding.bind_output("y", place, GPU)
            for _ in range(2):
                session.run_with_iobinding(binding)
                assert binding.get_outputs()[0].device_name() == place
                assert_same(binding.copy_outputs_to_cpu(), expected("layers", X))


@on_the_mock
def test_pointers_follow_the_work_that_fills_them(driver, open_session):
    driver.live["stream"][77] = []
    for stream, settings, synchronizes in [
        (driver.default_stream, {}, False),
        (driver.live["stream"][77], {"user_compute_stream": "77"}, False),
        (driver.live["stream"][77], {}, True),
    ]:
        session = open_session(**settings)
        binding, y = session.io_binding(), pending(driver, stream, floats(9, 4))
        binding.bind_input("x", "cuda", GPU, np.float32, X.shape, pending(driver, stream, X))
        binding.bind_output("y", "cuda", GPU, np.float32, (9, 4), y)
        if synchronizes:
            binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        assert not stream
        assert_same([at(y, np.float32, (9, 4))], expected("layers", X))
    del driver.live["stream"][77]
    binding.bind_cpu_input("x", X[:2])
    with pytest.raises(RuntimeError, match=r"output 'y' is float32\[9, 4\].*float32\[2, 4\]"):
        session.run_with_iobinding(binding)
