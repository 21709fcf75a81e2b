import ctypes
import json
import logging
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import onnxc as ort
from onnxc.ort import environment

from support import networks
from support.hub import Hub
from support.models import assert_same, floats, onnxruntime, parse

CPU = "CPUExecutionProvider"
X = floats(3, 8)


def small():
    text = """(float[batch, 8] x) => (float[batch, 4] y, int64[batch, 1] best) {
        [product] h = MatMul(x, w)
        [clamp] y = Relu(h)
        best = ArgMax<axis=1>(h)
    }"""
    model = parse(text, w=floats(8, 4))
    model.producer_name, model.domain, model.model_version = "maker", "org.example", 7
    model.doc_string, model.graph.doc_string = "of the model", "of the graph"
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    onnx.helper.set_model_props(model, {"labels": "a\nb", "domain": "another"})
    return model.SerializeToString()


@pytest.fixture(scope="module")
def session():
    return ort.InferenceSession(small())


@pytest.fixture(scope="module")
def expected():
    return onnxruntime.InferenceSession(small()).run(None, {"x": X})


def with_options(**settings):
    options = ort.SessionOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    return options


def described(session):
    ports = [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()]
    meta = session.get_modelmeta()
    return ports, {name: getattr(meta, name) for name in dir(meta) if not name.startswith("_")}


def test_it_describes_and_runs_a_model_as_onnx_runtime_does(session, expected):
    for ours in session, ort.InferenceSession(small()), pickle.loads(pickle.dumps(session)):
        assert described(ours) == described(onnxruntime.InferenceSession(small()))
        assert_same(ours.run(None, {"x": X}), expected)
        assert_same(ours.run(["best"], {"x": X}, ort.RunOptions()), expected[1:])


@pytest.mark.parametrize(
    ("text", "feed"),
    [
        ("(string[n] a) => (seq(string[n]) b) { b = SequenceConstruct(a) }", np.array(["é"], "O")),
        ("(float[] a) => (float[] b) { b = Neg(a) }", floats(2, 2)),
    ],
    ids=["Python steps", "no rank"],
)
def test_models_that_need_more_than_machine_code(text, feed, tmp_path):
    model = parse(text).SerializeToString()
    theirs = onnxruntime.InferenceSession(model)
    profiled = with_options(enable_profiling=True, profile_file_prefix=str(tmp_path / "p"))
    for options in None, None, profiled:
        ours = ort.InferenceSession(model, options)
        assert described(ours)[0] == described(theirs)[0]
        results = ours.run(None, {"a": feed}, ort.RunOptions())
        np.testing.assert_equal(results, theirs.run(None, {"a": feed}))


def test_every_option_of_onnx_runtime_is_accepted(expected):
    for name in "SessionOptions", "RunOptions":
        kind, ours = getattr(onnxruntime, name), getattr(ort, name)()
        settings = {key for key, value in vars(kind).items() if isinstance(value, property)}
        assert settings - {"training_mode"} <= set(dir(ours))
    for name in "GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder":
        members = getattr(onnxruntime, name).__members__.items()
        assert {key: int(value) for key, value in members} == getattr(ort, name).__members__
    options = with_options(execution_mode=ort.ExecutionMode.ORT_PARALLEL, inter_op_num_threads=4)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    session = ort.InferenceSession(small(), options, [(CPU, {})], disabled_optimizers=["Any"])
    assert_same(session.run(None, {"x": X}), expected)
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


def test_what_packages_call_around_a_session():
    text = "(float[2] x, float[2] bias) => (float[2] y) { y = Add(x, bias) }"
    model = parse(text, bias=np.float32([1, 2])).SerializeToString()

    def use(engine):
        engine.disable_telemetry_events()
        options = engine.SessionOptions()
        options.intra_op_num_threads = 1
        session = engine.InferenceSession(model, options, [CPU])
        session.disable_fallback()
        session.set_providers([CPU])
        feed = {"x": engine.OrtValue.ortvalue_from_numpy(np.float32([3, 4]))}
        [bias] = session.get_overridable_initializers()
        assert isinstance(bias, engine.NodeArg)
        assert isinstance(session.io_binding(), engine.IOBinding)
        return (
            [value.numpy().tolist() for value in session.run_with_ort_values(None, feed)],
            (bias.name, bias.type, bias.shape),
            session.get_session_options().intra_op_num_threads,
            session.get_provider_options(),
        )

    assert use(ort) == use(onnxruntime)


def test_arguments_of_the_wrong_kind():
    model = parse("(float[1] x) => (float[1] minus) { minus = Neg(x) }").SerializeToString()
    assert ort.InferenceSession(model).run("minus", {"x": [2]}) == [-2]
    with pytest.raises(ort.InputError, match=r"expected onnxc's SessionOptions, got .*list"):
        ort.InferenceSession(model, [CPU])
    with pytest.raises(ort.ArtifactError, match="path, got bytes"):
        ort.load(model)


def test_level_and_threads(session, expected):
    level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options = with_options(graph_optimization_level=level, intra_op_num_threads=3)
    plain = ort.InferenceSession(small(), options)
    assert_same(plain.run(None, {"x": X}), expected)
    assert plain._sess.model._engine.threads == 3
    assert plain._sess.model._artifact.objects != session._sess.model._artifact.objects


@pytest.mark.parametrize(("way", "key"), [("name", "batch"), ("denotation", "data_batch")])
def test_free_dimension_overrides(way, key, expected):
    options = ort.SessionOptions()
    getattr(options, f"add_free_dimension_override_by_{way}")(key, 3)
    options.add_free_dimension_override_by_name("absent", 5)
    session = ort.InferenceSession(small(), options)
    assert [session.get_inputs()[0].shape, session.get_outputs()[0].shape] == [[3, 8], [3, 4]]
    assert_same(session.run(None, {"x": X}), expected)


def test_providers_are_tried_in_order():
    with pytest.warns(UserWarning, match="passing over CoreMLExecutionProvider: onnxc only has"):
        session = ort.InferenceSession(small(), providers=["CoreMLExecutionProvider"])
    assert session.get_providers() == [CPU] == ort.get_available_providers()[-1:]
    assert ort.get_device() == ("CPU" if ort.get_available_providers() == [CPU] else "GPU")
    with pytest.raises(ort.InputError, match="providers must be names"):
        ort.InferenceSession(small(), providers=[3])


@pytest.mark.skipif(ort.get_device() == "GPU", reason="needs a machine without a GPU")
def test_cuda_is_passed_over_with_its_reason():
    with pytest.warns(UserWarning, match="over CUDAExecutionProvider: .*(NVIDIA|cuda-bindings)"):
        session = ort.InferenceSession(small(), providers=[("CUDAExecutionProvider", {}), CPU])
    assert session.get_providers() == [CPU]


def test_the_optimized_model_is_standard_onnx(tmp_path):
    model = parse("(float[n, 8] x) => (float[n, 8] y) { v = Neg(w)  y = Add(x, v) }", w=X[0])
    path = str(tmp_path / "optimized.onnx")
    ort.InferenceSession(model.SerializeToString(), with_options(optimized_model_filepath=path))
    assert [node.op_type for node in onnx.load(path).graph.node] == ["Add"]
    assert_same(onnxruntime.InferenceSession(path).run(None, {"x": X}), [X - X[0]])


def test_an_artifact_is_written_and_opened(tmp_path, session, expected):
    ort.InferenceSession(small(), with_options(optimized_model_filepath=tmp_path / "m.onnxc"))
    loaded = ort.InferenceSession(tmp_path / "m.onnxc")
    assert described(loaded) == described(session)
    assert_same(loaded.run(None, {"x": X}), expected)


def test_io_binding(session, expected):
    binding, x = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(np.zeros_like(X))
    y = ort.OrtValue.ortvalue_from_shape_and_type([3, 4], onnx.TensorProto.FLOAT)
    assert (y.shape(), y.data_type(), y.device_name()) == ([3, 4], "tensor(float)", "cpu")
    binding.bind_ortvalue_input("x", x)
    with pytest.raises(ort.InputError, match="no output is bound"):
        session.run_with_iobinding(binding)
    binding.bind_output("best")
    binding.bind_ortvalue_output("y", y)
    x.update_inplace(X)
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), expected[::-1])
    assert binding.get_outputs()[1].data_ptr() == y.data_ptr()
    assert_same(session.run(None, {"x": x}), expected)

    memory = (ctypes.c_float * 12)()
    binding.clear_binding_outputs()
    binding.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, (3, 4), ctypes.addressof(memory))
    session.run_with_iobinding(binding)
    assert_same([np.asarray(memory).reshape(3, 4)], expected[:1])
    binding.bind_cpu_input("x", X[:2])
    with pytest.raises(ort.InputError, match=r"output 'y' is float32\[3, 4\].*float32\[2, 4\]"):
        session.run_with_iobinding(binding)
    with pytest.raises(ort.UnsupportedError, match="dml memory"):
        binding.bind_input("x", "dml", 0, np.float32, X.shape, 4096)


def test_profiling(tmp_path, session, expected):
    options = with_options(enable_profiling=True, profile_file_prefix=str(tmp_path / "run"))
    profiled = ort.InferenceSession(small(), options)
    assert_same(profiled.run(None, {"x": X}), expected)
    with open(profiled.end_profiling()) as file:
        start, *kernels, run = json.load(file)
    assert (start["name"], run["name"]) == ("session_initialization", "model_run")
    assert any("product" in x["name"] and "MatMul" in x["args"]["op_name"] for x in kernels)
    assert all(run["ts"] <= x["ts"] <= run["ts"] + run["dur"] + 1 for x in kernels)
    assert profiled.end_profiling() == session.end_profiling() == ""
    assert_same(profiled.run(None, {"x": X}), expected)


def test_terminate_ends_a_run_from_another_thread():
    session = ort.InferenceSession(networks.counter().SerializeToString())
    options = ort.RunOptions()
    with ThreadPoolExecutor(1) as pool:
        endless = pool.submit(session.run, None, {"trips": 2**62}, options)
        threading.Timer(0.2, setattr, (options, "terminate", True)).start()
        with pytest.raises(ort.Error, match="terminate"):
            endless.result()
    with pytest.raises(ort.Error, match="terminate"):
        session.run(None, {"trips": 3}, options)
    options.terminate = False
    assert session.run(None, {"trips": 3}, options) == [3]


def test_it_logs_and_never_prints(capfd, caplog):
    with caplog.at_level(logging.NOTSET, "onnxc"):
        ort.set_default_logger_severity(3)
        ort.InferenceSession(small())
        assert not caplog.records
        ort.set_default_logger_severity(1)
        ort.InferenceSession(small()).run(None, {"x": X})
        assert "loaded the compiled model" in caplog.text
    assert capfd.readouterr() == ("", "")


class Labelled(ort.InferenceSession):
    def __init__(self, model, labels):
        super().__init__(model)
        self._model = self._options = self.labels = labels


def test_a_subclass_is_pickled_with_its_own_attributes(expected):
    original = Labelled(small(), ["a", "b"])
    original.run(None, {"x": X}, ort.RunOptions())
    copy = pickle.loads(pickle.dumps(original))
    assert (type(copy), copy.labels) == (Labelled, ["a", "b"])
    assert_same(copy.run(None, {"x": X}), expected)


def test_an_output_without_memory_follows_its_shape(session, expected):
    binding = session.io_binding()
    binding.bind_output("y")
    for rows in 3, 1:
        binding.bind_cpu_input("x", X[:rows])
        session.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), [expected[0][:rows]])


def test_what_would_change_results_is_refused(session, tmp_path, monkeypatch):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    options.add_session_config_entry("an.unknown.key", "1")
    for key in "session.set_denormal_as_zero", "optimization.enable_gelu_approximation":
        with pytest.raises(ort.UnsupportedError, match=f"cannot honour {key}=1"):
            options.add_session_config_entry(key, "1")
    with pytest.raises(ort.UnsupportedError, match="LoRA"):
        ort.RunOptions().add_active_adapter(object())
    with pytest.raises(ort.UnsupportedError, match="cann memory"):
        session.io_binding().bind_output("y", "cann")
    with pytest.raises(ort.UnsupportedError, match="stores int4 unlike ONNX Runtime"):
        session.io_binding().bind_input("x", "cpu", 0, onnx.TensorProto.INT4, [8], X.ctypes.data)

    options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(np.zeros((8, 4), np.int32)))
    with pytest.raises(ort.ModelError, match="'w' is float32, but was given int32"):
        ort.InferenceSession(small(), options)
    session._sess.model.save(tmp_path / "m.onnxc")
    with pytest.raises(ort.InputError, match="takes no initializers"):
        ort.InferenceSession(tmp_path / "m.onnxc", options)

    with pytest.raises(ort.InputError, match="device_id must be"):
        ort.InferenceSession(small(), None, ["CUDAExecutionProvider"], [{"device_id": -1}])


def test_a_seed_makes_random_operators_repeatable(monkeypatch):
    monkeypatch.setattr(environment.settings, "seed", None)
    text = """() => (float[9] a, float[9] b) {
        a = RandomUniform<shape=[9]>()
        b = RandomUniform<shape=[9]>()
    }"""
    draws = []
    for seed in 1, 1, 2:
        ort.set_seed(seed)
        session = ort.InferenceSession(parse(text).SerializeToString())
        draws.append([x.tolist() for x in session.run(None, {})])
    assert draws[0] == draws[1] != draws[2]
    assert draws[0][0] != draws[0][1]


def test_a_model_on_the_hub_comes_with_its_data(tmp_path, monkeypatch, expected):
    place, model = Hub(tmp_path, monkeypatch).place("me/it", "onnx/m.onnx"), small()
    how = {"save_as_external_data": True, "location": "m.onnx_data", "size_threshold": 0}
    onnx.save(onnx.load_from_string(model), place, **how)
    session = ort.InferenceSession("hf://me/it")
    assert_same(session.run(None, {"x": X}), expected)
    assert onnx.load(session._model_path).producer_name == "maker"
