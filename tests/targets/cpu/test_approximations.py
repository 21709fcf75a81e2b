import math

import numpy as np
import pytest

import onnxc

from compiling import ARCHS
from support import parse

TRUTH = {"Exp": np.exp, "Tanh": np.tanh, "Erf": np.vectorize(math.erf)}


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("op", TRUTH)
def test_error_bound(op, arch):
    bits = np.arange(0, 2**32, 20011).astype(np.uint32).view(np.float32)
    special = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 88.72, 88.73, -103.9, -104.1])
    x = np.concatenate([bits, np.linspace(-10, 10, 200001, dtype=np.float32), special])
    y = onnxc.compile(parse(f"(float[n] x) => (float[n] y) {{ y = {op}(x) }}"), arch=arch)(x)
    with np.errstate(all="ignore"):
        truth = TRUTH[op](x.astype(np.float64))
        truth = np.where(np.isinf(truth.astype(np.float32)), np.inf, truth)
    smallest = np.finfo(np.float32).smallest_subnormal
    np.testing.assert_allclose(y, truth, rtol=4e-7, atol=smallest)
    if op != "Exp":
        assert np.nanmax(abs(y)) == 1 and np.all(abs(y[abs(x) > 10]) == 1)
        assert np.signbit(y[-8])
