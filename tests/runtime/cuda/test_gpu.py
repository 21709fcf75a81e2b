"""What only a GPU can show, and the script that measures one."""

import shutil

import numpy as np
import pytest

import onnxc

from gpu.jobs import Jobs
from support.gpus import HAS_GPU, needs_cuda, needs_gpu
from support.models import assert_same, floats, parse, reference

pytestmark = needs_cuda


@needs_gpu
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_exchanges_tensors_with(name):
    library = pytest.importorskip(name)
    source = parse("(float[n, 3] x) => (y) { y = MatMul(x, w) }", w=floats(3, 4))
    model = onnxc.compile(source, "cuda")
    place = {"device": "cuda"} if name == "torch" else {}
    inputs = [floats(5, 3, seed=seed) for seed in range(6)]
    # The doubling is still queued, on the library's stream, when the model gets its result.
    outputs = [library.from_dlpack(model(library.asarray(x, **place) * 2)) for x in inputs]
    for x, y in zip(inputs, outputs):
        assert_same([np.float32(y.tolist())], reference(source, {"x": x * 2}))


@pytest.mark.skipif(not (HAS_GPU or shutil.which("cc")), reason="the mock needs a C compiler")
def test_the_check_of_a_gpu_notices_wrong_results(tmp_path):
    jobs, name = Jobs(is_rehearsal=not HAS_GPU), "product-float16"
    jobs.build(tmp_path, name)
    assert list(jobs.verify(tmp_path, name)) == ["error"]
    saved = dict(np.load(path := tmp_path / f"{name}.npz"))
    saved["expected"][5, 7] = np.nan
    np.savez(path, **saved)
    assert "wrong results" in jobs.verify(tmp_path, name)["problem"]
