"""`pack-weights` and the schedule must agree, or a weight is packed again on every call."""

import numpy as np
import pytest

from onnxc.codegen.kernels.nests import nest_of
from onnxc.ir.dtypes import BFLOAT16
from onnxc.ir.patterns import is_weight, members
from onnxc.ir.primitives import Contract
from onnxc.ir.symbolic.indexing import Flattener
from onnxc.targets.cpu.arch import find_arch
from onnxc.targets.cpu.schedules.gemm.planning import plan_product

from support import networks
from support.compiling import check, optimized
from support.models import floats, parse

ARCHS = [
    "x86-64-v2",
    "x86-64-v3",
    "x86-64-v4+vnni+bf16",
    "x86-64-v4+amx",
    "aarch64+dotprod+i8mm+bf16",
]


def codes(*shape):
    return (floats(*shape) * 40).astype(np.int8)


def products():
    text = """(float[n, 70] x, uint8[n, 70] bytes, uint8[n, 30, 9, 9] image, bfloat16[n, 70] brief)
        => (plain, transposed, halves, whole, convolved, depthwise, short) {
        plain = MatMul(x, w)
        transposed = Gemm<transB=1>(x, flipped)
        wide = Cast<to=1>(half)
        halves = MatMul(x, wide)
        whole = MatMulInteger(bytes, q)
        convolved = ConvInteger<pads=[1, 1, 1, 1]>(image, k)
        depthwise = ConvInteger<group=30>(image, d)
        short = MatMul(brief, b)
    }"""
    return parse(
        text,
        w=floats(70, 100),
        flipped=floats(81, 70),
        half=floats(70, 90).astype(np.float16),
        q=codes(70, 50),
        k=codes(40, 30, 3, 3),
        d=codes(30, 1, 5, 5),
        b=floats(70, 60).astype(BFLOAT16),
    )


def plans_with_weights(model, arch, disable=()):
    nodes = [m for node in optimized(model, arch=arch, disable=disable) for m in members(node)]
    weighted = [x for x in nodes if isinstance(x.op, Contract) and is_weight(x.op.right)]
    plans = (plan_product(nest_of(x, Flattener()), find_arch(arch).machine) for x in weighted)
    return list(filter(None, plans))


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("network", [products, networks.convnet, networks.encoder])
def test_no_weight_is_packed_while_the_model_runs(network, arch):
    plans = plans_with_weights(network(), arch)
    assert len(plans) >= 3
    assert not [
        str(plan) for plan in plans if plan.panels == "copied" or plan.tile.form == "strided"
    ]


def test_the_plan_says_so_if_one_is():
    plans = plans_with_weights(products(), "x86-64-v3", disable=["pack-weights"])
    assert "M n0, N 100, K 70" in str(plans[0]) and "panels copied" in str(plans[0])


@pytest.mark.parametrize("columns", [128, 150, "n"])
def test_a_transposed_panel_is_packed_in_squares_however_wide(columns, tmp_path):
    model = parse(
        f"(float[40, 64] q, float[{columns}, 64] k) => (y) {{ y = Gemm<transB=1>(q, k) }}"
    )
    check(
        model,
        {"q": floats(40, 64), "k": floats(128 if columns == 128 else 150, 64)},
        dump_dir=tmp_path,
    )
    assert any("transpose(" in path.read_text("utf-8") for path in tmp_path.glob("*.py"))
