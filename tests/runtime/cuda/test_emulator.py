"""The emulator must catch the mistakes that are planted here in correct kernels."""

import re
from dataclasses import replace

import numpy as np
import pytest

import onnxc
from onnxc.runtime.cuda.emulator import Emulator, EmulatorError
from onnxc.targets.cuda.schedules.source import BlockSource

from support.gpus import needs_cuda
from support.models import floats, parse

pytestmark = needs_cuda

TOTAL = parse("(float[1024] x) => (float[1] y) { y = ReduceSum(x) }")
NEGATION = parse("(float[1000] x) => (float[1000] y) { y = Neg(x) }")


def planted(monkeypatch, model, pattern="^def", replacement="def", **fields):
    """Compile a model with a change to the source of its kernel, or to its launch."""
    launch = BlockSource.launch

    def changed(self, *arguments):
        kernel = launch(self, *arguments)
        source, count = re.subn(pattern, replacement, kernel.function.source)
        assert count, kernel.function.source
        return replace(kernel, function=replace(kernel.function, source=source, **fields))

    with monkeypatch.context() as patch:
        patch.setattr(BlockSource, "launch", changed)
        return onnxc.compile(model, "cuda-emulator")


def in_both_orders(monkeypatch, model, x):
    results = [model(x)]
    with monkeypatch.context() as patch:
        patch.setattr(Emulator, "runs_backwards", True)
        return [*results, model(x)]


def test_the_order_of_warps_exposes_a_missing_barrier(monkeypatch):
    x = np.ones(1024, np.float32)
    assert in_both_orders(monkeypatch, planted(monkeypatch, TOTAL), x) == [1024, 1024]
    racy = planted(monkeypatch, TOTAL, r"barrier\(\)", "pass")
    forwards, backwards = in_both_orders(monkeypatch, racy, x)
    assert np.isnan(forwards) and backwards == 1024


@pytest.mark.parametrize(
    ("model", "pattern", "replacement", "complaint"),
    [
        (NEGATION, "< 250", "< 251", "thread 122 of block 1 touches byte 4000 of buffer 0"),
        (NEGATION, r"store\(out0, ", "store(out0, 4 + ", "thread 121 .* byte 4000 of buffer 1"),
        (NEGATION, r"store\(out0, ", "store(out0, -4 + ", "byte -16 of buffer 1"),
        (NEGATION, r"load\(x0, ", "load(x0, 1 + ", "misaligned access at byte 4"),
        (TOTAL, r"store\(posted0, ", "store(posted0, 1 + ", "byte 1024 of shared memory"),
        (TOTAL, "barrier", "if thread < 64: barrier", "not at the barrier"),
        (TOTAL, "barrier", "if thread != 7: barrier", "thread 7 .* not at the barrier"),
        (TOTAL, r"range\(5\)", "range(5 - thread % 2)", "others of its warp"),
    ],
)
def test_catches_undefined_behaviour(monkeypatch, model, pattern, replacement, complaint):
    compiled = planted(monkeypatch, model, pattern, replacement)
    with pytest.raises(EmulatorError, match=complaint):
        compiled(floats(*compiled.inputs[0].shape))


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [({"threads": 2048}, "2048 threads"), ({"shared_bytes": 102400}, "102400 bytes of shared")],
)
def test_enforces_the_limits_of_a_launch(monkeypatch, fields, complaint):
    with pytest.raises(EmulatorError, match=complaint):
        planted(monkeypatch, NEGATION, **fields)(floats(1000))


STAGED = """
    staged = shared_array("f32", 1024, 65536)
    copy_async(staged, thread * 4, x0, point * 4, 4, point < 249)
    commit_copies()
    {}
    if point < 250:
        store(out0, point * 4, 4, -load(staged, thread * 4, 4))
    return 0
"""


@pytest.mark.parametrize(
    ("wait", "has_landed"),
    [
        ("wait_copies(0)", True),
        ("commit_copies(); wait_copies(1)", True),
        ("wait_copies(1)", False),
        ("barrier()", False),
    ],
)
def test_an_asynchronous_copy_lands_only_at_its_wait(monkeypatch, wait, has_landed):
    body = r"(?s)\n    if point < 250.*"
    model = planted(monkeypatch, NEGATION, body, STAGED.format(wait), shared_bytes=68 << 10)
    x = floats(1000)
    expected = np.where(np.arange(1000) < 996, -x, 0) if has_landed else np.nan
    np.testing.assert_array_equal(model(x), expected)
