"""The plans of products: their answers, their real PTX, and the code that is assembled from it."""

import gc
import re

import gpu_dry_run
import numpy as np
import pytest

import onnxc
from onnxc.driver.options import Options
from onnxc.driver.pipeline import build
from onnxc.runtime.cuda.emulator import Emulator
from onnxc.targets.cuda.lowering.toolkit import assemble
from onnxc.targets.cuda.schedules.gemm.planning import Problem
from onnxc.targets.cuda.schedules.gemm.plans import Plan

from support.gpus import TARGET, needs_cuda
from support.mock_driver import MockDriver, disguised
from support.mock_models import needs_mock
from support.models import assert_same, floats, parse, require
from support.ptx import check_ptx, interpreting
from support.single_node import codes

pytestmark = needs_cuda


def force(monkeypatch, plan):
    monkeypatch.setattr(Problem, "ranked", [plan])
    monkeypatch.setattr(Problem, "cycles", lambda *_: 1)


def gemm(kind, rows, depth, columns, transposed=0):
    """Sums of small integers are exact, even in TensorFloat-32."""
    shapes = [[rows, depth], [depth, columns]]
    shapes = [shape[::-1] if transposed else shape for shape in shapes]
    model = parse(
        f"({kind}{shapes[0]} a, {kind}{shapes[1]} b) => (y)"
        f" {{ y = Gemm<transA={transposed}, transB={transposed}>(a, b) }}"
    )
    dtype = {"float": "f4", "float16": "f2"}[kind]
    return model, {name: np.rint(floats(*shape)).astype(dtype) for name, shape in zip("ab", shapes)}


def convolution():
    text = "(float16[n, 32, 5, 6] x) => (y) { h = Conv(x, v) y = Conv<pads=[1, 1, 1, 1]>(h, w) }"
    v, w, x = (
        np.rint(floats(*shape) * 0.5).astype("f2")
        for shape in [(32, 32, 1, 1), (24, 32, 3, 3), (2, 32, 5, 6)]
    )
    return parse(text, v=v, w=w), {"x": x}


@pytest.mark.parametrize(
    ("case", "plan", "precision"),
    [
        (gemm("float16", 136, 168, 264), Plan(128, 256, 32, 64, 64, stages=4), None),
        (convolution(), Plan(32, 32, 64, 32, 32, slices=4, stages=3, splits=2), None),
        (gemm("float", 40, 100, 72), Plan(64, 64, 32, 8, 8, slices=2, stages=3, splits=3), None),
        (gemm("float", 40, 100, 72, transposed=1), Plan(64, 64, 16, 32, 32, stages=3), "tf32"),
    ],
)
def test_the_ptx_is_right_and_has_no_bank_conflicts(monkeypatch, case, plan, precision):
    force(monkeypatch, plan)
    launches = check_ptx(*case, tolerance=0, precision=precision)
    products = [launch for launch in launches if b"cp.async.cg" in launch.ptx]
    assert products and not any(launch.conflicts for launch in products)
    assert (b".tf32.tf32" in products[0].ptx) == (precision == "tf32")


@needs_mock
def test_a_kernel_with_much_shared_memory_opts_in(monkeypatch):
    force(monkeypatch, Plan(32, 32, 256, 16, 16, stages=3))
    model, feed = gemm("float16", 8, 16, 8)
    emulated = build(model, Options("cuda-emulator")).artifact
    with MockDriver(disguised(emulated), emulated, capability=86) as driver:
        [y] = onnxc.Model(disguised(emulated)).run(None, feed)
        gc.collect()
    assert driver.code.kernels[0].shared_bytes == 96 << 10 and "cuFuncSetAttribute" in driver.calls
    np.testing.assert_array_equal(y, feed["a"] @ feed["b"])


def test_the_large_float16_product_keeps_tensor_cores_busy():
    require(gpu_dry_run.disassembler(), "nvdisasm")
    ptx = gpu_dry_run.large_product("float16")
    for cubin, report in (assemble(ptx, capability) for capability in (80, 90)):
        assert re.findall(r"(\d+) bytes spill", report) == ["0", "0"]
        loop = gpu_dry_run.inner_loop(cubin)
        assert loop["HMMA"] >= 32 * loop["BAR"] and not loop["LDG"] and not loop["LD"]


@pytest.mark.parametrize(
    ("sides", "before", "after"), [("4096, 4096", "Relu", "Softmax"), ("m, m", "Relu", "Neg")]
)
def test_its_neighbours_do_not_cost_a_product_its_large_tiles(sides, before, after):
    model = parse(
        f"""(float16[{sides}] x, float16[{sides}] w) => (y) {{
            a = {before}(x)  h = MatMul(a, w)  y = {after}(h)
        }}"""
    )
    steps = build(model, Options("cuda-emulator")).program.steps
    plans = [plan for step in steps for stage in step.kernel.stages for plan in stage.plans]
    assert any("tile 128x" in plan for plan in plans), plans


def four_bits(kind, depth, block, level=0):
    """Return a model with zero points, and its weights as real numbers."""
    blocks, dtype = -(-depth // block), {"float": "f4", "float16": "f2"}[kind]
    packed, zeros = codes(np.uint8, 40, blocks, block // 2), codes(np.uint8, 40, -(-blocks // 2))
    scales = floats(40, blocks).astype(dtype)
    w, z = ((x[..., None] >> [0, 4] & 15).reshape(40, -1) for x in (packed, zeros))
    weights = (w - z[:, :blocks].repeat(block, 1)) * scales.astype("f8").repeat(block, 1)
    sizes = f"K={depth}, N=40, bits=4, block_size={block}, accuracy_level={level}"
    text = (
        f"({kind}[20, {depth}] x) => (y) {{ y = com.microsoft.MatMulNBits<{sizes}>(x, w, s, z) }}"
    )
    return parse(text, w=packed, s=scales, z=zeros), weights[:, :depth].T


def test_four_bit_weights_on_tensor_cores_keep_all_of_float32():
    model, weights = four_bits("float", 104, 16)
    x = floats(20, 104)
    x[1, 3], x[2, 50], x[3] = np.inf, np.nan, x[3] * 1e30
    with interpreting() as launches:
        y = onnxc.compile(model, "cuda", arch="sm_80")(x)
    assert b"f32.bf16.bf16" in launches[0].ptx and not launches[0].conflicts
    with np.errstate(invalid="ignore"):
        expected, magnitudes = (
            (a[..., None] * b).sum(1) for a, b in [(x, weights), (abs(x), abs(weights))]
        )
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(y[~finite], expected[~finite])
    assert (abs(y[finite] - expected[finite]) < 2**-23 * magnitudes[finite]).all()


def test_four_bit_weights_with_float16_inputs():
    model, weights = four_bits("float16", 192, 64)
    built = build(model, Options(TARGET))
    assert "f16_f16, scaled every 32" in built.program.steps[-1].kernel.plans[0]
    x = floats(20, 192).astype("f2")
    assert_same([onnxc.Model(built.artifact)(x)], [(x @ weights).astype("f2")], 1e-3)


def test_split_sums_need_no_second_kernel_and_no_order_of_blocks(monkeypatch):
    model = parse("(float[n, 2048] x) => (y) { y = MatMul(x, w) }", w=(w := floats(2048, 64)))
    compiled, run, grids = onnxc.compile(model, "cuda-emulator"), Emulator._run, []
    monkeypatch.setattr(Emulator, "_run", lambda *x: (grids.append(x[1].blocks), run(*x)))
    for x in floats(1, 2048), floats(20, 2048):
        results = []
        for is_backwards in False, True, False:
            monkeypatch.setattr(Emulator, "runs_backwards", is_backwards)
            results.append(compiled(x))
        assert len({y.tobytes() for y in results}) == 1
        assert_same(results[:1], [(x.astype("f8") @ w).astype("f4")], 1e-6)
    assert len(grids) == 6 and min(grids) >= 16


def test_tf32_rounds_all_products_but_those_that_are_kept():
    model = parse(
        "(float[8, 16] x) => (y, z) { y = MatMul(x, v) z = MatMul(x, w) }",
        v=floats(16, 8),
        w=floats(16, 8, seed=1),
    )
    report = onnxc.verify(
        model, {"x": floats(8, 16)}, target=TARGET, precision="tf32", keep_float="z"
    )
    assert report and 1e-4 < report.output_errors["y"] < 1e-3 and report.output_errors["z"] == 0
    with pytest.raises(onnxc.InputError, match="needs target='cuda'"):
        onnxc.compile(model, precision="tf32")
    with pytest.raises(onnxc.TargetError, match="needs sm_80"):
        onnxc.compile(model, "cuda", arch="sm_75", precision="tf32")


def test_dynamic_lengths_are_copied_in_runs_where_they_are_aligned(monkeypatch):
    force(monkeypatch, Plan(32, 32, 32, 16, 16, stages=3))
    model = parse("(float16[m, k] a, float16[k, n] b) => (y) { y = MatMul(a, b) }")
    feeds = [gemm("float16", 9, k, n)[1] for k, n in [(72, 40), (70, 40), (72, 36)]]
    launches = check_ptx(model, *feeds, tolerance=0)
    assert [b"cp.async" in launch.ptx for launch in launches] == [True, False, False]
