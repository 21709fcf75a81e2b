"""Artifacts that earlier releases saved. If one stops working, mend the runtime, not the file."""

from pathlib import Path

import numpy as np
import pytest

import onnxc
from onnxc.runtime.artifact import FORMAT_VERSION
from onnxc.runtime.native import system

from support.models import assert_same, floats
from support.ptx import interpreting


@pytest.mark.skipif(
    system.host_platform() != "x86_64-linux" or "avx2" not in system.host_features(),
    reason="needs Linux on x86-64-v3",
)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_still_runs(version):
    path = Path(__file__).with_name("frozen") / f"format-{version}.onnxc"
    feed = dict(np.load(path.with_suffix(".npz")), words=["é"])
    expected = [feed.pop("rows"), feed.pop("history")]
    feed["x"] = np.tile(feed["x"], (2000, 1))  # enough to share between threads

    model = onnxc.load(path, threads=2)
    *numbers, loud, noise = model(**feed)
    assert_same(numbers, expected)
    assert loud.tolist() == ["éé", "é"]
    assert noise.tolist() == onnxc.load(path)(**feed)[-1].tolist() != model(**feed)[-1].tolist()
    with pytest.raises(onnxc.InputError, match="Gather node 'pick'"):
        model(**feed | {"at": [10_000]})

    session = onnxc.InferenceSession(path)
    assert session.get_modelmeta().producer_name == "freeze"
    assert_same(session.run(["rows", "history"], feed), expected)


@pytest.mark.skipif(system.host_platform() != "x86_64-linux", reason="needs Linux on x86-64")
def test_an_old_artifact_for_cuda_still_runs():
    """It has a Scan, a Gather and a NonZero, so that it allocates, launches, copies and reads."""
    model = onnxc.load(Path(__file__).with_name("frozen") / "format-1-cuda.onnxc")
    x, at = floats(5, 3), np.array([4, 0, 2])
    with interpreting():
        rows, places = model(x, at)
        assert_same(
            [rows, places], [-(x.cumsum(0) + np.float32([1, 2, 3]))[at], np.array([[0, 2]])]
        )
        with pytest.raises(onnxc.InputError, match="Gather node 'pick'"):
            model(x, at + 1)
