"""Each way in which a contraction reaches its tiles."""

import numpy as np
import pytest

from support.compiling import ARCHS, check, steps
from support.models import floats, parse
from support.networks import weights


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (5, 17), (64, 80), (2503, 150)])
def test_packed_weights_at_every_height(depth, columns, arch):
    text = f"(float[n, {depth}] x) => (float[n, {columns}] y) {{ y = Gemm(x, w, b) }}"
    model = parse(text, w=floats(depth, columns), b=floats(columns))
    check(model, *({"x": floats(rows, depth)} for rows in (*range(18), 450)), arch=arch, threads=2)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("rows", [2, 7, 8, 15, 20, "n"])
def test_equal_rows_get_equal_sums_in_tiles_of_any_height(rows, arch):
    text = f"(float[{rows}, 900] x) => (float[] y) {{ y = MatMul(x, w) }}"
    model, row = parse(text, w=floats(900, 330)), floats(1, 900)
    feeds = [{"x": row.repeat(n, 0)} for n in (range(1, 21) if rows == "n" else [rows])]
    compiled = check(model, {"x": floats(*feeds[-1]["x"].shape)}, arch=arch, threads=2)
    for feed in feeds:
        assert len(np.unique(compiled(feed["x"]), axis=0)) == 1


@pytest.mark.parametrize(
    ("name", "dtype"), [("double", np.float64), ("int32", np.int32), ("int64", np.int64)]
)
def test_other_types(name, dtype):
    text = f"({name}[n, 19] x) => ({name}[n, 37] y) {{ y = MatMul(x, w) }}"
    model = parse(text, w=(floats(19, 37) * 99).astype(dtype))
    check(model, {"x": (floats(11, 19) * 99).astype(dtype)}, tolerance=1e-13)


def test_batches_that_broadcast_at_run_time():
    model = parse("(float[p, m, k] a, float[q, k, n] b) => (float[?, m, n] y) { y = MatMul(a, b) }")
    batches = (1, 3), (3, 1), (3, 3)
    check(model, *({"a": floats(p, 9, 20), "b": floats(q, 20, 70)} for p, q in batches), threads=2)


CONVOLUTIONS = {
    "pointwise": ((24, 16, 1, 1), ""),
    "strided pointwise": ((24, 16, 1, 1), "strides=[2, 2]"),
    "padded": ((33, 16, 3, 3), "pads=[1, 1, 1, 1]"),
    "deep": ((40, 260, 3, 3), "pads=[1, 1, 1, 1]"),
    "lopsided": ((8, 16, 2, 3), "pads=[0, 2, 1, 0], strides=[1, 3]"),
    "dilated": ((8, 16, 3, 3), "pads=[2, 2, 2, 2], dilations=[2, 2]"),
    "few channels": ((16, 3, 5, 5), "pads=[2, 2, 2, 2], strides=[2, 2]"),
    "grouped": ((24, 4, 3, 3), "pads=[1, 1, 1, 1], group=4"),
    "grouped, deep": ((40, 24, 3, 3), "pads=[1, 1, 1, 1], group=2"),
    "few features": ((2, 16, 3, 3), "pads=[1, 1, 1, 1]"),
    "depthwise": ((20, 1, 3, 3), "pads=[1, 1, 1, 1], group=20"),
    "strided depthwise": ((32, 1, 5, 5), "pads=[2, 2, 2, 2], group=32, strides=[2, 2]"),
    "depthwise, doubling": ((12, 1, 3, 3), "group=6"),
}


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, arch):
    shape, attributes = CONVOLUTIONS[name]
    groups = int(attributes.partition("group=")[2].split(",")[0] or 1)
    channels, attributes = shape[1] * groups, attributes and f"<{attributes}>"
    model = parse(
        f"(float[n, {channels}, h, w] x) => (float[] y) {{ y = Conv{attributes}(x, k, b) }}",
        k=weights(*shape),
        b=floats(shape[0]),
    )
    feeds = ({"x": floats(n, channels, h, w)} for n, h, w in [(1, 3, 3), (2, 11, 18)])
    check(model, *feeds, arch=arch, threads=2)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("channels", "size", "pads", "places"),
    [(32, (30, 27), 1, "6, 6"), (64, (56, 56), 0, "6, 6"), (256, (13, 14), 1, "4, 4")],
)
def test_winograd(channels, size, pads, places, arch):
    model = parse(
        f"""(float[n, {channels}, {size[0]}, {size[1]}] x) => (float[] y) {{
            inner = Conv<pads={[pads] * 4}>(x, k, b)
            y = Relu(inner)
        }}""",
        k=weights(channels, channels, 3, 3),
        b=floats(channels),
    )
    assert f"{places}, {channels}] = contract" in "".join(steps(model))
    check(model, *({"x": floats(n, channels, *size)} for n in (1, 3)), arch=arch, threads=2)


@pytest.mark.parametrize("arch", ARCHS)
def test_attention_never_stores_its_scores(arch):
    model = parse(
        """(float[2, 3, s, 24] q, float[2, 3, t, 24] k, float[2, 3, t, 40] v) => (float[] y) {
            keys = Transpose<perm=[0, 1, 3, 2]>(k)
            scores = MatMul(q, keys)
            scaled = Div(scores, scale)
            shares = Softmax(scaled)
            y = MatMul(shares, v)
        }""",
        scale=np.float32(24**0.5),
    )
    [kernel] = steps(model)
    assert kernel.startswith("%y: f32[2, 3, n0, 40] = fused blocks")
    feeds = [
        {"q": floats(2, 3, s, 24), "k": floats(2, 3, t, 24, seed=1), "v": floats(2, 3, t, 40)}
        for s, t in [(1, 1), (1, 70), (2, 5), (25, 129), (200, 3001)]
    ]
    for threads in 1, 8, 64:
        check(model, *feeds, arch=arch, threads=threads)
