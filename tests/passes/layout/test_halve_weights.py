"""Weights that fit 16 bits are stored so, and are the same numbers."""

import ml_dtypes
import numpy as np
import pytest

import onnxc

from support.compiling import optimized
from support.models import floats, parse

DEPTH, COLUMNS = 300, 250
PRODUCT = f"(float[M, {DEPTH}] x) => (float[M, {COLUMNS}] y) {{ y = MatMul(x, w) }}"


def weight(dtype, last=None):
    w = floats(DEPTH, COLUMNS).clip(0.01).astype(dtype).astype(np.float32)
    w[-1, -1] = w[-1, -1] if last is None else last
    return w


def stored(model):
    weights = [x for x in optimized(model, arch="x86-64-v3").captures if x.size >= DEPTH * COLUMNS]
    return sorted(x.dtype.name for x in weights)


@pytest.mark.parametrize(
    ("dtype", "last", "expected"),
    [
        (ml_dtypes.bfloat16, 2.0**100, "bfloat16"),
        (ml_dtypes.bfloat16, 1 + 2**-8, "float16"),
        (np.float16, 2**-24, "float16"),
        (np.float16, 2**-25, "float32"),
        (np.float16, 65536, "float32"),
        (np.float16, 1 + 2**-11, "float32"),
        (np.float32, None, "float32"),
    ],
)
def test_one_number_decides(dtype, last, expected):
    assert stored(parse(PRODUCT, w=weight(dtype, last))) == [expected]


def test_many_rows_gain_nothing():
    assert stored(parse(PRODUCT.replace("[M", "[500"), w=weight(np.float16))) == ["float32"]


def test_products_and_a_tied_embedding_see_the_same_numbers():
    a, b = weight(ml_dtypes.bfloat16, 2.0**100), weight(np.float16, 2**-24)
    model = parse(
        f"""(float[M, {DEPTH}] x, int64[N] ids) => (float[M, K] y, float[M, K] z, float[N, D] e) {{
            y = MatMul(x, a)  z = MatMul(x, b)  e = Gather(table, ids) }}""",
        a=a,
        b=b,
        table=a.T.copy(),
    )
    assert stored(model) == ["bfloat16", "float16"]
    compiled, ids = onnxc.compile(model), np.array([0, COLUMNS - 1, 17])
    for rows in [DEPTH - 1], [0, 5, 9], range(DEPTH):
        y, z, e = compiled(np.eye(DEPTH, dtype=np.float32)[rows], ids)
        for actual, expected in (y, a[rows]), (z, b[rows]), (e, a.T[ids]):
            np.testing.assert_array_equal(actual, expected)
