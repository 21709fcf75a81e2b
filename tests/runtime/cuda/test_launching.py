"""Launches without Python, and graphs that follow their calls, on the mock driver."""

import gc
import sys
import threading
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

import onnxc
from onnxc.runtime.cuda import launching, services

from support import mock_driver, networks
from support.generators import Oracle, decoder, prompt_of, write_folder
from support.mock_driver import MockDriver, disguised
from support.mock_models import MODELS, expected, mocked, needs_mock
from support.models import assert_same, floats, require

pytestmark = needs_mock

RECORD = "cuGraphInstantiateWithFlags"


def python_calls(function, *arguments):
    """Count the calls of Python functions, apart from those within the mock."""
    count = depth = 0

    def profile(frame, event, _):
        nonlocal count, depth
        if frame.f_code.co_filename == mock_driver.__file__:
            depth += {"call": 1, "return": -1}.get(event, 0)
        count += event == "call" and not depth

    sys.setprofile(profile)
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return count


def test_python_is_entered_as_often_for_many_launches_as_for_few():
    counts, launches = [], []
    for trips in 2, 30:
        with mocked("scan") as (driver, run):
            run(floats(100, 3))  # so that memory has grown
            gc.collect()
            driver.calls.clear()
            counts.append([python_calls(run, floats(trips, 3)) for _ in range(3)])
            launches.append(driver.calls.count("cuLaunchKernel"))
            assert (driver.calls.count(RECORD), driver.calls.count("cuGraphLaunch")) == (1, 2)
    assert launches[1] > 5 * launches[0] > 0
    assert counts[0] == counts[1] and max(counts[0]) < 150


@pytest.mark.parametrize("name", ["layers", "scan"])
def test_a_repeated_shape_is_one_graph_launch(name):
    with mocked(name) as (driver, run):
        for seed in range(5):
            driver.calls.clear()
            assert_same(run(x := floats(6, 3, seed=seed)), expected(name, x))
        work = [call for call in driver.calls if not call.startswith(("cuCtx", "cuStream"))]
        downloads = ["cuMemcpyDtoHAsync"] * len(MODELS[name].graph.output)
        assert work == ["cuMemcpyHtoDAsync", "cuGraphLaunch", *downloads]


def test_one_graph_follows_sizes_and_growing_memory():
    with mocked("layers") as (driver, run):
        for rows in 40, 9, 400, 41, 41, 900, 9:
            assert_same(run(x := floats(rows, 3)), expected("layers", x))
        assert driver.calls.count(RECORD) == 1 and driver.calls.count("cuGraphLaunch") == 6


def test_graphs_are_bounded(monkeypatch):
    monkeypatch.setattr(launching, "MOST_GRAPHS", 3)
    with mocked("scan") as (driver, run):
        for trips in 50, 1, 2, 3, 4, 5, 1:
            for _ in range(3):
                assert_same(run(x := floats(trips, 3)), expected("scan", x))
        assert len(driver.live["executable"]) == len(driver.live["graph"]) == 3


def test_a_graph_that_cannot_be_updated_gives_way_to_launches():
    with mocked("layers") as (driver, run):
        driver.refuses_updates = True
        for rows in range(9, 14):
            assert_same(run(x := floats(rows, 3)), expected("layers", x))
        assert "cuGraphExecKernelNodeSetParams" in driver.calls


def test_a_long_call_goes_in_batches(monkeypatch):
    monkeypatch.setattr(services, "MOST_COMMANDS", 6)
    with mocked("scan") as (driver, run):
        assert_same(run(x := floats(40, 3)), expected("scan", x))
        assert "cuGraphExecMemcpyNodeSetParams" in driver.calls


def test_a_copy_is_cut_to_the_largest_pitch():
    with mocked("scan", largest_pitch=11) as (driver, run):
        for seed in range(4):
            assert_same(run(x := floats(3, 3, seed=seed)), expected("scan", x))
        assert "cuGraphAddMemcpyNode" in driver.calls


def test_an_endless_loop_can_be_ended(monkeypatch, tmp_path):
    monkeypatch.setattr(services, "MOST_COMMANDS", 50)
    emulated = onnxc.compile(networks.counter(), "cuda-emulator")._artifact
    (artifact := disguised(emulated)).save(tmp_path / "m.onnxc")
    with MockDriver(artifact, emulated):
        session, options = onnxc.InferenceSession(tmp_path / "m.onnxc"), onnxc.RunOptions()
        threading.Timer(0.1, setattr, (options, "terminate", True)).start()
        with pytest.raises(onnxc.Error, match="terminate"):
            session.run(None, {"trips": 2**62}, options)
        assert session.run(None, {"trips": 120}) == [120]
        del session
        gc.collect()


def test_work_may_depend_on_data():
    with mocked("counting") as (_, run):
        for x in np.float32([[1, 1, 1], [1, 1, 1], [1, 1, 1], [0, 2, 0], [0, 0, 0], [3, 0, 1]]):
            assert_same(run(x), expected("counting", x))


def test_a_bad_index_is_reported_from_a_graph_too():
    with mocked("lookup") as (driver, run):
        for _ in range(3):
            assert_same(run(x := np.array([4, -5])), expected("lookup", x))
        driver.calls.clear()
        with pytest.raises(onnxc.InputError, match=r"Gather node .* out of range"):
            run(np.array([0, 5]))
        assert "cuGraphLaunch" in driver.calls
        assert_same(run(x), expected("lookup", x))


def test_a_generator_replays_its_step_and_keeps_its_cache_on_the_device(tmp_path, monkeypatch):
    require(find_spec("tokenizers"), "tokenizers")
    monkeypatch.setattr("onnxc.generation.programs.caches._LEAST_SPARE", 1)
    folder = write_folder(tmp_path, {"model.onnx": decoder("concat")})
    bundle = onnxc.Generator(folder, "cuda-emulator")._bundle
    artifact = disguised(emulated := bundle.artifacts["decoder"])
    replace(bundle, artifacts={"decoder": artifact}).save(tmp_path / "m.onnxc")
    real = onnxc.Generator(tmp_path / "m.onnxc", device=1)
    oracle, prompt = Oracle(decoder("concat")), prompt_of(3)
    with MockDriver(artifact, emulated, gpu=1) as driver:
        oracle.check(prompt, real.generate(prompt, max_new_tokens=101, eos_token_id=None))
        assert driver.calls.count(RECORD) <= 3 and driver.calls.count("cuGraphLaunch") >= 97
        assert "cuMemcpy3DAsync" in driver.calls, "the cache never grew"
        beams = real.generate(prompt, max_new_tokens=6, num_beams=3, eos_token_id=None)
        rows = oracle.logprobs(prompt + beams.tokens)[2:-1]
        np.testing.assert_allclose(beams.logprobs, rows[range(6), beams.tokens], atol=2e-4)
        _weights, *others = driver.transfers
        assert max(others) <= 3 * rows[0].size * 4, "more than the logits was copied"
        del real
        gc.collect()
        assert not any(driver.live.values())
