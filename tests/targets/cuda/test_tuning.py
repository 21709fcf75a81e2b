"""`tune=True`, on a mock driver whose clock makes the last contender the fastest."""

import gc
from dataclasses import replace

import pytest

import onnxc
from onnxc.codegen.cache import Cache
from onnxc.runtime.cuda.device import EMULATOR, DeviceCode
from onnxc.runtime.cuda.emulator import Emulator
from onnxc.targets.cuda import tuning
from onnxc.targets.cuda.arch import find_arch
from onnxc.targets.cuda.lowering.objects import Compiler

from support.gpus import needs_cuda
from support.mock_driver import MockDriver, disguised
from support.mock_models import artifact, needs_mock
from support.models import assert_same, floats, parse, reference

pytestmark = [needs_cuda, needs_mock]

MODEL = parse(
    "(float16[n, 24, 64] x) => (y) { h = MatMul(x, w) y = Add(h, b) }",
    w=floats(64, 32).astype("f2"),
    b=floats(32).astype("f2"),
)


class LearningDriver(MockDriver):
    """It runs each kernel that is compiled while it is active, after an `edit` of its source."""

    def __init__(self, monkeypatch, edit=lambda number, source: source):
        super().__init__(disguised(emulated := artifact("lookup", EMULATOR)), emulated)
        self.code, self._edited = DeviceCode([], {"sm_80": []}, False), []
        self._edit, self._compiler = edit, Compiler(find_arch(EMULATOR, None), Cache())
        monkeypatch.setattr(Compiler, "ptx", lambda *_: b"")
        monkeypatch.setattr(
            Compiler, "cubin", lambda _, function, capability: self._learn(function)
        )
        monkeypatch.setattr(tuning, "CONTENDERS", 2)
        monkeypatch.setattr(tuning, "LAUNCHES", 2)
        monkeypatch.setattr(tuning, "ROUNDS", 1)
        monkeypatch.setattr(tuning, "_MOST_POINTS", 2000)

    def _learn(self, function):
        kernels, images = self.code.kernels, self.code.images["sm_80"]
        if function.info not in kernels:
            edited = replace(function, source=self._edit(len(kernels), function.source))
            images.append(self._compiler.emulated(edited))
            kernels.append(function.info)
            self._edited.append(edited.info)
            old = self.emulator
            self.emulator = Emulator(DeviceCode(self._edited, {EMULATOR: images}, False))
            self.emulator._memory, self.emulator._addresses = old._memory, old._addresses
        return images[kernels.index(function.info)]

    def milliseconds(self, kernel):
        return 1 / (1 + self.code.kernels.index(kernel))


def test_the_fastest_plan_wins_and_is_remembered(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("onnxc.targets.cuda.schedules.gemm.planning._GROWTHS", [1])
    feed = {"x": floats(3, 24, 64).astype("f2")}
    with LearningDriver(monkeypatch) as driver:
        model = onnxc.compile(MODEL, "cuda", tune=True)
        _, fastest = driver.code.kernels
        assert model._artifact.device["kernels"] == [vars(fastest)]
        assert_same(model.run(None, feed), reference(MODEL, feed), 2e-3)
        driver.calls.clear()
        again = onnxc.compile(MODEL, "cuda", tune=True)
        assert again._artifact.device == model._artifact.device
        assert "cuModuleLoadData" not in driver.calls
        del model, again
        gc.collect()
        assert not any(driver.live.values()) and not driver.retained


def test_plans_that_disagree_are_an_error(monkeypatch, tmp_path):
    def edit(number, source):
        return source.replace("spread(f32(0)", f"spread(f32({number})")

    monkeypatch.setenv("ONNXC_CACHE_DIR", str(tmp_path))
    with LearningDriver(monkeypatch, edit):
        with pytest.raises(onnxc.TargetError, match="give different results"):
            onnxc.compile(MODEL, "cuda", tune=True)
        gc.collect()


def test_a_sum_may_round_to_either_side_of_zero(monkeypatch, tmp_path):
    def edit(number, source):
        return source.replace("spread(f32(0)", f"spread(f32({number * 1e-5})")

    model = parse("(float[24, 64] x) => (y) { h = MatMul(x, w) y = Sign(h) }", w=floats(64, 32))
    monkeypatch.setenv("ONNXC_CACHE_DIR", str(tmp_path))
    with LearningDriver(monkeypatch, edit) as driver:
        onnxc.compile(model, "cuda", tune=True)
        assert len(driver.launches) > 10  # so the plans did differ at first, and were run again
        gc.collect()


def test_tuning_needs_a_gpu():
    with pytest.raises(onnxc.TargetError, match=r"tuning times kernels on a GPU, but there is no"):
        onnxc.compile(MODEL, "cuda", tune=True)
    with pytest.raises(onnxc.InputError, match="needs target='cuda'"):
        onnxc.compile(MODEL, EMULATOR, tune=True)
