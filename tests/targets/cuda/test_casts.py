"""A float beyond an integer type gives one answer, on every target and when it is folded."""

import math

import numpy as np
from onnx import helper

import onnxc

from support.gpus import TARGET, needs_cuda
from support.models import evaluate, parse
from support.ptx import interpreting

TYPES = [np.dtype(f"{sign}int{bits}") for bits in (8, 16, 32, 64) for sign in ("", "u")]
SIZES = np.float64([0.9, 1.5, 200, 300, 4e4, 7e4, 2**31 - 128, 2**31, 3e9, 5e9, 2**63, 1.5e19])
EDGES = [2.0**64, 1e30, -1e30, np.inf, -np.inf, np.nan, 2**31 - 0.5, -(2**31) - 0.5, 2**32 - 1]
X = np.concatenate([SIZES, -SIZES, EDGES])
with np.errstate(over="ignore"):
    FEED = {"half": X.astype(np.float16), "single": X.astype(np.float32), "twice": X}


def expected(value, dtype):
    bits = 64 if dtype.itemsize == 8 or dtype == np.uint32 else 32
    if dtype == np.uint64 and value >= 2**63:
        return int(value) if value < 2**64 else 0
    whole = math.trunc(value) if abs(value) < 2 ** (bits - 1) else -(2 ** (bits - 1))
    return np.array(whole % 2 ** (8 * dtype.itemsize), f"u{dtype.itemsize}").view(dtype).item()


def model():
    """One output for each source, for few kernels. Wrapping to int64 loses nothing."""
    lines = []
    for name in FEED:
        for dtype in TYPES:
            to = helper.np_dtype_to_tensor_dtype(dtype)
            lines.append(
                f"{name}_{to} = Cast<to={to}>({name})  {name}_{dtype} = Cast<to=7>({name}_{to})"
            )
        lines.append(f"of_{name} = Concat<axis=0>({', '.join(f'{name}_{x}' for x in TYPES)})")
    inputs = "float16[{0}] half, float[{0}] single, double[{0}] twice".format(len(X))
    return parse(f"({inputs}) => (of_half, of_single, of_twice) {{ {' '.join(lines)} }}")


def check(outputs):
    for (name, x), output in zip(FEED.items(), outputs, strict=True):
        for dtype, row in zip(TYPES, output.reshape(len(TYPES), -1)):
            assert row.astype(dtype).tolist() == [expected(v, dtype) for v in x.tolist()], name


def test_folded_and_on_the_cpu():
    check(evaluate(model(), FEED))
    check(onnxc.compile(model()).run(None, FEED))


def test_in_whole_vectors():
    x = np.resize(FEED["single"], 128)
    y = onnxc.compile(parse("(float[128] x) => (y) { y = Cast<to=2>(x) }"))(x)
    assert y.tolist() == [expected(v, y.dtype) for v in x.tolist()]


@needs_cuda
def test_on_a_device_and_in_its_ptx():
    check(onnxc.compile(model(), TARGET).run(None, FEED))
    with interpreting():
        check(onnxc.compile(model(), "cuda", arch="sm_80").run(None, FEED))
