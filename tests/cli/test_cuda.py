"""The commands that take `--target`."""

import json
from importlib.util import find_spec
from pathlib import Path

import onnx

from support import planting
from support.gpus import HAS_GPU, TARGET, needs_cuda
from support.mock_models import artifact, mocked, needs_mock
from support.models import parse, require

pytestmark = needs_cuda


def test_verify_looks_into_the_kernels(cli, monkeypatch):
    assert cli(f"verify model.onnx --target {TARGET}").status == 0
    planting.in_kernel(monkeypatch, "clamp")
    result = cli(f"verify model.onnx --target {TARGET}")
    assert result.status == 1 and "clamp" in result.out


def test_debug_shows_the_kernels_even_without_a_gpu(cli):
    require(find_spec("fast_sugiyama"), "fast-sugiyama")
    assert cli("debug model.onnx --target cuda -o report.html").status == 0
    page = Path("report.html").read_text()
    assert "thread_index" in page and ("kernels were not run" in page) != HAS_GPU


@needs_mock
def test_device_chooses_the_gpu(cli):
    artifact("layers").save("gpu.onnxc")
    with mocked("layers", gpu=2) as (driver, _):
        assert cli("run gpu.onnxc --device 2").status == 0 and driver.launches
        assert "there is no GPU 3" in cli("run gpu.onnxc --device 3").err
    assert "chooses a GPU" in cli("run model.onnx --device 1").err


def test_profile_times_each_step(cli):
    [step] = json.loads(cli(f"profile model.onnx --json --target {TARGET}").out)["kernels"]
    assert step["launches"] == 1 and step["kernel"].startswith("contract")


def test_bench_compares_before_it_times(cli):
    result = cli(f"bench model.onnx --json --seconds 0 --target {TARGET}")
    engines = json.loads(result.out)["engines"]
    assert engines["onnxc"]["calls"] and engines["onnxruntime"]["error"] < 1e-5


def test_compile_and_inspect_say_what_runs_on_the_cpu(cli):
    assert "on the CPU" not in cli("compile model.onnx --target cuda-emulator").out
    onnx.save(parse("(float[2] x) => (y) { z = Neg(x) [spell] y = Cast<to=8>(z) }"), "text.onnx")
    for command in "compile text.onnx --target cuda-emulator", "inspect text.onnxc":
        assert "on the CPU Cast node 'spell'" in " ".join(cli(command).out.split())
