"""A quantized activation is one load from a table."""

import numpy as np
import pytest

import onnxc

from support.compiling import ARCHS, steps
from support.models import assert_same, floats, parse, reference

SWISH = """
    real = DequantizeLinear(x, scale, zero)
    gate = Sigmoid(real)
    product = Mul(real, gate)
"""


def checked_steps(model, feed):
    compiled = onnxc.compile(model, arch=ARCHS[-1])
    assert_same(compiled.run(None, feed), reference(model, feed), 1e-6)
    return "".join(steps(model, arch="x86-64-v3"))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("end", ["Identity(product)", "QuantizeLinear(product, step, zero)"])
def test_every_code(dtype, end):
    scales = {"scale": np.float32(0.07), "step": np.float32(0.0613)}
    model = parse(
        f"({dtype}[n] x) => (y) {{ {SWISH} y = {end} }}", zero=np.array(100, dtype), **scales
    )
    assert "exp" not in checked_steps(model, {"x": np.arange(259).astype(dtype)})


def test_only_what_one_byte_decides_is_looked_up():
    model = parse(
        f"""(uint8[n] x, float[n] other) => (y) {{ {SWISH}
            sum = Add(product, other)
            bent = Tanh(sum)
            y = Mul(bent, gate)
        }}""",
        scale=np.float32(0.07),
        zero=np.uint8(100),
    )
    text = checked_steps(model, {"x": np.arange(256).astype(np.uint8), "other": floats(256)})
    assert "exp" not in text and "tanh" in text


def test_a_scale_for_each_channel_needs_the_arithmetic():
    model = parse(
        f"(uint8[n, 3] x) => (y) {{ {SWISH} y = Identity(product) }}",
        scale=np.float32([0.07, 0.02, 0.1]),
        zero=np.uint8([100, 3, 250]),
    )
    assert "exp" in checked_steps(model, {"x": np.arange(258).astype(np.uint8).reshape(-1, 3)})
