"""What NVIDIA's compilers make of the kernels."""

import re

import numpy as np
import pytest

import onnxc
from onnxc.driver.options import Options
from onnxc.driver.pipeline import build
from onnxc.runtime.cuda.device import DeviceCode
from onnxc.targets.cuda.lowering.toolkit import assemble

from support import networks
from support.gpus import needs_cuda
from support.models import floats, parse

pytestmark = needs_cuda


def ptx_of(model, arch="sm_80"):
    artifact = build(model, Options("cuda", arch)).artifact
    assert artifact.python is None
    return DeviceCode.read(artifact.device, artifact.objects[1:]).images["ptx"]


def functions():
    ops = "Sin", "Cos", "Exp", "Log", "Tanh", "Erf", "Sqrt", "Softplus"
    nodes = " ".join(f"x{n + 1} = {op}(x{n})" for n, op in enumerate(ops))
    return parse(f"(float[n] x0) => (y) {{ {nodes} y = Pow(x{len(ops)}, x0) }}")


@pytest.mark.parametrize("model", [networks.encoder, networks.convnet, functions])
def test_float32_stays_float32_in_registers(model):
    for ptx in ptx_of(model()):
        assert b".f64" not in ptx and b"mma." not in ptx
        for report in (assemble(ptx, capability)[1] for capability in (80, 90)):
            assert re.findall(r"(\d+) bytes spill", report) == ["0", "0"], report


@pytest.mark.parametrize(("arch", "has_tensor_cores"), [("sm_80", True), ("sm_75", False)])
def test_half_precision_uses_tensor_cores_where_there_are_any(arch, has_tensor_cores):
    weights = floats(64, 64).astype(np.float16)
    [ptx] = ptx_of(parse("(float16[64, 64] x) => (y) { y = MatMul(x, w) }", w=weights), arch)
    assert (b"mma.sync.aligned.m16n8k16" in ptx) == has_tensor_cores
    assert (b"cp.async.cg" if has_tensor_cores else b"ld.global.nc.v2.u32") in ptx
    assert b".local" not in ptx


def test_bytes_use_tensor_cores():
    weights = np.arange(64 * 64).astype(np.int8).reshape(64, 64)
    [ptx] = ptx_of(parse("(uint8[64, 64] x) => (y) { y = MatMulInteger(x, w) }", w=weights))
    assert b"mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32" in ptx and b".local" not in ptx


def test_dumps_hold_the_source_and_the_ptx(tmp_path):
    onnxc.compile(functions(), "cuda", arch="sm_80", dump_dir=tmp_path)
    [ptx] = tmp_path.glob("*.ptx")
    assert ".target sm_80" in ptx.read_text()
    assert "thread_index()" in ptx.with_suffix(".py").read_text()
    assert "registers" in ptx.with_suffix(".txt").read_text()


def test_an_unknown_arch_lists_the_known():
    with pytest.raises(onnxc.TargetError, match="sm_80, sm_86"):
        onnxc.compile(functions(), "cuda", arch="x86-64-v3")
