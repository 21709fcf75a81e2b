"""Each schedule, at sizes that leave tiles and teams partly filled."""

import ml_dtypes
import numpy as np
import pytest

import onnxc
from onnxc.driver.options import Options
from onnxc.driver.pipeline import build

from support import networks
from support.gpus import TARGET, check_on_device, needs_cuda
from support.models import assert_same, floats, parse
from support.single_node import codes

pytestmark = needs_cuda
DTYPES = {
    "float": "f4",
    "float16": "f2",
    "double": "f8",
    "int8": "i1",
    "int32": "i4",
    "int64": "i8",
}


def sources(model, **options):
    steps = build(model, Options("cuda-emulator", **options)).program.steps
    return [k.function.source for step in steps for k in step.kernel.stages]


def test_convolutions():
    check_on_device(networks.convnet(), *networks.convnet_feeds())


def test_attention_and_normalization():
    feeds = networks.encoder_feeds()
    compiled = check_on_device(networks.encoder(), *feeds)
    feeds[1]["ids"][1, 2] = 50  # its threads leave, while the others of their block wait
    with pytest.raises(onnxc.InputError, match="out of range"):
        compiled(**feeds[1])


@pytest.mark.parametrize(
    ("kind", "tokens", "tolerance"), [("float", 70, 2e-5), ("float16", "n", 4e-3)]
)
def test_attention_whose_weights_are_read_is_one_kernel(kind, tokens, tolerance):
    tall, wide = f"{kind}[3, {tokens}, 24]", f"{kind}[3, 24, {tokens}]"
    model = parse(
        f"""({tall} q, {wide} k, {tall} v) => (y, shares) {{
            scores = MatMul(q, k)
            shares = Softmax(scores)
            y = MatMul(shares, v)
        }}"""
    )
    lengths = [3, 70, 300] if tokens == "n" else [tokens]
    thirds = ((floats(3, 3, n, 24) / 2).astype(DTYPES[kind]) for n in lengths)
    feeds = [{"q": q, "k": k.reshape(3, 24, -1), "v": v} for q, k, v in thirds]
    check_on_device(model, *feeds, tolerance=tolerance)
    traits = [("mma(" in source, "scratch" in source) for source in sources(model)]
    assert traits == ([(True, False), (True, True)] if tokens == "n" else [(False, False)])


def test_halves_are_not_rounded_between_maps():
    model = parse("(float16[n] x, float16[n] big) => (y) { sum = Add(x, big) y = Sub(sum, big) }")
    x, big = np.float16([0.25, -0.5]), np.float16([4096, 4096])
    np.testing.assert_array_equal(onnxc.compile(model, TARGET)(x, big), x)


def test_halves_are_rounded_for_tensor_cores():
    text = "(float16[40, 32] x) => (y) { shares = Softmax(x) y = MatMul(shares, w) }"
    model = parse(text, w=floats(32, 32).astype(np.float16))
    check_on_device(model, {"x": floats(40, 32).astype(np.float16)}, tolerance=2e-3)
    assert "mma(" in sources(model)[-1]


def test_the_number_of_rows_picks_the_kernel():
    model = parse("(float[n, 36] x) => (float[n, 70] y) { y = MatMul(x, w) }", w=floats(36, 70))
    check_on_device(model, *({"x": floats(n, 36)} for n in (0, 1, 4, 5, 33, 20_001)))
    assert ["add_outer" in source for source in sources(model)] == [False, True, True]


@pytest.mark.parametrize(
    ("kind", "rows", "depth", "columns"),
    [
        ("float", 1100, 20, 1000),
        ("float", 9, 1000, 20),  # blocks share the steps
        ("double", 70, 17, 33),
        ("int32", 70, 17, 33),
    ],
)
def test_products(kind, rows, depth, columns):
    model = parse(
        f"({kind}[{rows}, {depth}] a, {kind}[{depth}, {columns}] b) => (y) {{ y = MatMul(a, b) }}"
    )
    dtype = DTYPES[kind]
    a, b = (floats(*shape) * 9 for shape in [(rows, depth), (depth, columns)])
    check_on_device(model, {"a": a.astype(dtype), "b": b.astype(dtype)})
    assert len(sources(model)) == 1


@pytest.mark.parametrize(
    ("dtype", "transposed", "rows", "depth", "columns"),
    [
        (np.float16, (0, 0), 520, 40, 1032),
        (np.float16, (1, 1), 37, 70, 21),
        (ml_dtypes.bfloat16, (0, 1), 40, 48, 72),
    ],
)
def test_tensor_cores(dtype, transposed, rows, depth, columns):
    """Sums of small integers are exact, so every element must be."""
    a, b = np.rint(floats(rows, depth)), np.rint(floats(depth, columns))
    given = [(x.T.copy() if flag else x).astype(dtype) for x, flag in zip((a, b), transposed)]
    kinds = [f"{x.dtype}{list(x.shape)}" for x in given]
    model = parse(
        f"({kinds[0]} a, {kinds[1]} b) => (y)"
        f" {{ y = Gemm<transA={transposed[0]}, transB={transposed[1]}>(a, b) }}"
    )
    assert_same([onnxc.compile(model, TARGET)(*given)], [(a @ b).astype(dtype)], tolerance=0)
    assert "mma(" in sources(model)[0]


@pytest.mark.parametrize(
    ("op", "shape", "weights"),
    [
        ("MatMulInteger", [150, 200], (200, 90)),
        ("ConvInteger<pads=[1, 0, 1, 2]>", [2, 3, 9, 11], (20, 3, 3, 3)),
    ],
)
@pytest.mark.parametrize("opt_level", [2, 3])  # which has a convolution's weights on the right
def test_bytes_on_tensor_cores(op, shape, weights, opt_level):
    text = f"(uint8{shape} x) => (y) {{ y = {op}(x, w, zero) }}"
    model = parse(text, w=codes(np.uint8, *weights, seed=1), zero=np.uint8(77))
    check_on_device(model, {"x": codes(np.uint8, *shape)}, tolerance=0, opt_level=opt_level)
    assert any("mma(" in source for source in sources(model, opt_level=opt_level))


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("ReduceMax<axes=[1]>", [3, 100_000]),  # blocks share the steps
        ("ReduceMean<axes=[0]>", [900, 44]),  # across memory
        ("ArgMax<axis=1>", [50, 1003]),
        ("ReduceMin<axes=[0, 2]>", [5, 6, 24]),
    ],
)
def test_reductions(op, shape):
    model = parse(f"(float{shape} x) => (y) {{ y = {op}(x) }}")
    check_on_device(model, {"x": np.rint(floats(*shape) * 3)})


@pytest.mark.parametrize("axis", [0, 1])
def test_scans(axis):
    model = parse("(int64[n, m] x) => (y) { y = CumSum(x, axis) }", axis=axis)
    shapes = (0, 3), (1, 1), (3, 700), (300, 5)
    check_on_device(model, *({"x": (floats(*shape) * 1e12).astype(np.int64)} for shape in shapes))


@pytest.mark.parametrize(
    ("reduction", "kind"), [("none", "float"), ("add", "float"), ("max", "int64"), ("add", "int8")]
)
def test_scatters_with_repeated_targets(reduction, kind):
    model = parse(
        f"({kind}[7] x, int64[n] at, {kind}[n] new) => (y)"
        f' {{ y = ScatterElements<reduction="{reduction}">(x, at, new) }}',
        opset=18,
    )
    x, new = (np.rint(floats(n) * 3).astype(DTYPES[kind]) for n in (7, 600))
    at = np.random.default_rng(0).integers(-3, 3, 600)
    compiled = check_on_device(model, {"x": x, "at": at, "new": new})
    with pytest.raises(onnxc.InputError, match="out of range"):
        compiled(x, at + 5, new)


@pytest.mark.parametrize(("length", "count"), [("n", 5), ("n", 100), (777, 100)])
def test_sorts_are_stable(length, count):
    model = parse(f"(float[2, {length}] x) => (y, at) {{ y, at = TopK(x, k) }}", k=[count])
    check_on_device(model, {"x": np.rint(floats(2, 777) * 9) + 0.5})


def test_a_slice_that_is_not_aligned_is_not_a_view():
    model = parse(
        """(float[65] x) => (y) {
            tail = Slice(x, one, end)
            y = Loop<body=g (int64 i, bool go, float[64] a) => (on, b) {
                on = Identity(go)
                b = Add(a, tail)
            }>(three, , tail)
        }""",
        one=[1],
        end=[65],
        three=3,
    )
    check_on_device(model, {"x": floats(65)}, opt_level=0)


def test_control_flow_and_python_steps():
    model = parse(
        """(float[n] x, bool flag) => (y, text) {
            y = If<then_branch=a () => (p) { p = Concat<axis=0>(x, x) },
                   else_branch=b () => (q) { q = Neg(x) }>(flag)
            whole = Cast<to=7>(y)
            words = Cast<to=8>(whole)
            text = Cast<to=7>(words)
        }"""
    )
    check_on_device(
        model, *({"x": floats(5) * 9, "flag": np.array(flag)} for flag in (True, False))
    )


def test_random_draws_are_not_replayed():
    model = onnxc.compile(parse("() => (y) { y = RandomUniform<shape=[8]>() }"), TARGET)
    assert len({model().tobytes() for _ in range(4)}) == 4


@pytest.mark.parametrize("op", ["Sin", "Cos", "Tan"])
def test_trigonometry_over_all_of_float32(op):
    anything = np.random.default_rng(0).integers(2**32, size=50_000, dtype=np.uint32)
    near_zeros = np.arange(20_000) * np.pi / 2
    x = np.concatenate([anything.view(np.float32), near_zeros, [np.inf]], dtype=np.float32)
    y = onnxc.compile(parse(f"(float[n] x) => (y) {{ y = {op}(x) }}"), TARGET)(x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y, getattr(np, op.lower())(x.astype(np.float64)), rtol=4e-7)


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_reduced_precision_rounds_as_on_the_cpu(precision):
    model = parse("(float[20, 128] x) => (y) { y = MatMul(x, w) }", w=floats(128, 96))
    x = floats(20, 128, seed=1)
    on_device, on_cpu = (onnxc.compile(model, t, precision=precision)(x) for t in (TARGET, "cpu"))
    assert_same([on_device], [on_cpu])
    assert "mma(" in "".join(sources(model, precision=precision))


@pytest.mark.parametrize("length", [512, 1 << 16])
def test_a_product_that_vanishes_stays_zero(length):
    x = np.tile(np.float32([1e-30, 1e10]), length // 2)
    model = parse(f"(float[{length}] x) => (float y) {{ y = ReduceProd<keepdims=0>(x) }}")
    assert onnxc.compile(model, TARGET)(x) == 0


def test_a_running_product_that_vanishes_stays_zero():
    x = np.repeat(np.float32([1e-30, 1e30]), 256)
    model = parse("(float[512] x) => (float[512] y) { y = CumProd(x, axis) }", 26, axis=0)
    np.testing.assert_array_equal(onnxc.compile(model, TARGET)(x), np.cumprod(x))
