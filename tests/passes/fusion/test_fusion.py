import numpy as np
import pytest

from support import networks
from support.compiling import check, optimized, steps
from support.models import floats, parse
from support.networks import gelu, layer_norm, scalars, weights


def test_conv_batch_norm_residual_and_relu_are_one_kernel():
    model = parse(
        """(float[2, 32, 5, 5] x, float[2, 32, 5, 5] skip) => (float[2, 32, 5, 5] y) {
            inner = Conv<pads=[1, 1, 1, 1]>(x, w)
            normal = BatchNormalization(inner, scale, shift, mean, variance)
            joined = Add(normal, skip)
            y = Relu(joined)
        }""",
        w=weights(32, 32, 3, 3),
        **networks.batch_norm(32),
    )
    [kernel] = steps(model, opt_level=2)
    assert "fused epilogue" in kernel and "contract over" in kernel
    assert "%skip[" in kernel and "map max(" in kernel
    check(model, {"x": floats(2, 32, 5, 5), "skip": floats(2, 32, 5, 5, seed=1)}, opt_level=2)


def test_a_convnet_keeps_one_layout():
    kernels = steps(networks.convnet(), disable=["use-winograd"])
    copies = [kernel for kernel in kernels if " = map " in kernel.splitlines()[0]]
    assert len(copies) == 1 and "%x[" in copies[0]
    [block] = [kernel for kernel in kernels if "[3, 3, 20]" in kernel]
    assert "fused epilogue" in block and "map max(" in block
    assert len(kernels) == 6


def test_matmul_bias_and_gelu_are_one_kernel():
    model = parse(
        f"""(float[n, 8] x) => (float[n, 24] y) {{
            product = MatMul(x, w)
            biased = Add(product, beta)
            {gelu("biased", "y")}
        }}""",
        w=floats(8, 24),
        **scalars(24),
    )
    [kernel] = steps(model)
    assert "contract over [8]" in kernel and "erf(" in kernel


@pytest.mark.parametrize("norm", [layer_norm("r", "y"), "y = LayerNormalization(r, gamma, beta)"])
def test_residual_and_layer_norm_are_one_kernel(norm):
    text = f"(float[n, 24] x, float[n, 24] skip) => (float[n, 24] y) {{ r = Add(x, skip) {norm} }}"
    [kernel] = steps(parse(text, **scalars(24)))
    assert "fused rows" in kernel and kernel.count("reduce") == 2 and "%skip[" in kernel


def test_embedding_lookups_and_layer_norm_are_one_kernel():
    model = parse(
        f"""(int64[n, s] ids, int64[n, s] kinds) => (float[n, s, 24] y) {{
            a = Gather(words, ids)
            b = Gather(types, kinds)
            r = Add(a, b)
            {layer_norm("r", "y")}
        }}""",
        words=floats(9, 24),
        types=floats(2, 24),
        **scalars(24),
    )
    [kernel] = steps(model)
    assert "fused rows" in kernel and "@words[checked(" in kernel and "@types[checked(" in kernel


def test_masked_softmax_is_one_kernel():
    model = parse(
        """(float[n, 4, s, s] x, bool[n, 1, 1, s] mask) => (float[n, 4, s, s] y) {
            scaled = Mul(x, half)
            masked = Where(mask, scaled, lowest)
            y = Softmax(masked)
        }""",
        **scalars(1),
    )
    [kernel] = steps(model)
    assert "fused rows" in kernel and "select(%mask[" in kernel and "exp(" in kernel
    check(model, {"x": floats(2, 4, 19, 19), "mask": floats(2, 1, 1, 19) > 0})


def test_shape_arithmetic_leaves_no_kernel():
    model = parse(
        """(float[n, s, 6] x) => (float[m, 6] y) {
            shape = Shape(x)
            batch = Gather(shape, first)
            length = Gather(shape, second)
            rows = Mul(batch, length)
            flat_shape = Concat<axis=0>(rows, width)
            flat = Reshape(x, flat_shape)
            y = Neg(flat)
        }""",
        first=[0],
        second=[1],
        width=[6],
    )
    [kernel] = steps(model)
    assert kernel.startswith("%y: f32[n0 * n1, 6] = map neg(%x[")


def test_a_refused_fusion_says_why():
    model = parse(
        "(float[4, 8] x) => (float[4, 8] y) { [act] a = Exp(x) [product] y = MatMul(a, w) }",
        w=floats(8, 8),
    )
    [refusal] = optimized(model).refusals[:1]
    assert [origin.name for origin in refusal.producer + refusal.consumer] == ["act", "product"]
    assert "many times" in refusal.reason


def test_fusion_never_makes_a_cycle():
    model = parse(
        """(float[n, 8] x) => (float[n, 8] y) {
            a = MatMul(x, w)
            b = MatMul(a, w)
            peak = ReduceMax<axes=[0]>(b)
            shifted = Sub(a, peak)
            y = Softmax(shifted)
        }""",
        w=weights(8, 8),
    )
    optimized(model)
    check(model, {"x": floats(5, 8)})


def test_a_long_chain_is_cut_into_kernels():
    body = " ".join(f"x{n + 1} = {['Sin', 'Neg'][n % 2]}(x{n})" for n in range(1500))
    graph = optimized(parse(f"(float[n] x0) => (float[n] x1500) {{ {body} }}"))
    assert 1 < len(graph.nodes) < 20


def test_folding_keeps_broadcasts_and_narrow_weights_small():
    model = parse(
        """(float[2, 64] x) => (float[2, 64] y, float[512, 512] ones) {
            wide = Cast<to=1>(narrow)
            y = MatMul(x, wide)
            ones = Expand(one, size)
        }""",
        narrow=floats(64, 64).astype(np.float16),
        one=np.float32(1),
        size=[512, 512],
    )
    stored = [value.data for value in optimized(model).captures]
    assert sum(data.nbytes for data in stored) == 64 * 64 * 2
    check(model, {"x": floats(2, 64)})


def test_a_quotient_stays_exact_unless_it_only_feeds_an_approximation():
    model = parse(
        """(float[n] x) => (float[n] whole, float[n] smooth) {
            ratio = Div(x, divisor)
            whole = Floor(ratio)
            scaled = Div(x, other)
            smooth = Erf(scaled)
        }""",
        divisor=np.float32(41),
        other=np.float32(5),
    )
    text = "".join(steps(model))
    assert "/ 41.0" in text and "* 0.2" in text
    check(model, {"x": np.arange(100, dtype=np.float32) * 41})


def test_a_long_chain_is_cut_before_it_exhausts_the_stack():
    nodes = " ".join(f"v{n + 1} = {'Abs' if n % 2 else 'Sqrt'}(v{n})" for n in range(1, 560))
    model = parse(f"(float[n] v0) => (float[n] v560) {{ v1 = Abs(v0) {nodes} }}")
    check(model, {"v0": floats(3)})


def test_a_size_that_a_product_requires_simplifies_the_reshape_before_it():
    model = parse(
        """(float[a, 3, s, 8] x, float[b] like) => (y) {
            moved = Transpose<perm=[0, 2, 1, 3]>(x)
            batch = Shape(like)
            length = Shape<start=2, end=3>(x)
            shape = Concat<axis=0>(batch, length, rest)
            rows = Reshape<allowzero=1>(moved, shape)
            y = MatMul(rows, w)
        }""",
        rest=[-1],
        w=floats(24, 16),
    )
    [product] = steps(model)
    assert "%x[i0, k0, i1, k1]" in product
    check(model, {"x": floats(2, 3, 5, 8), "like": floats(2)})


def test_a_window_over_planes_pads_each_once_within_its_kernel():
    text = """(float[n, 8, 40, 40] x) => (float[n, 8, 40, 40] y) {
        y = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x) }"""
    [kernel] = steps(parse(text))
    _, padding, window = kernel.splitlines()
    assert "guard" in padding and "guard" not in window


@pytest.mark.parametrize("arch", ["x86-64-v4", "x86-64-v3", "aarch64"])
def test_a_plane_is_padded_in_the_kernel_that_pools_it(arch):
    model = parse("""(float[1, 4, 112, 112] x) => (float[1, 4, 56, 56] y) {
        y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x) }""")
    [kernel] = steps(model, arch=arch)
    assert "fused rows" in kernel


def test_a_recording_is_not_one_row_and_a_column_is_none():
    whole = """(float[n, 128, frames] x) => (y) {
        mean = ReduceMean<axes = [1, 2]>(x)  y = Sub(x, mean) }"""
    columns = """(float[2, 200, 128] x) => (y) {
        t = Transpose<perm = [0, 2, 1]>(x)  peak = ReduceMax<axes = [2]>(t)  y = Sub(t, peak) }"""
    for text in whole, columns:
        assert not any("fused rows" in kernel for kernel in steps(parse(text)))
    [kernel] = steps(parse(whole.replace("frames", "64")))
    assert "fused rows" in kernel


ATTENTION = """(float[n, 2, {0}, 8] x, float[m, 1, 1, {0}] mask) => (y) {{
    keys = Transpose<perm = [0, 1, 3, 2]>(x)  products = MatMul(x, keys)
    scores = Add(products, mask)  weights = Softmax(scores)  y = MatMul(weights, x)
}}"""


@pytest.mark.parametrize("length", ["s", 8192])
def test_attention_is_one_kernel_however_long_and_whatever_the_batch_of_its_mask(length):
    [kernel] = steps(parse(ATTENTION.format(length)), arch="x86-64-v3")
    assert "fused blocks" in kernel


def test_fused_attention_broadcasts_to_its_mask():
    batches = (2, 2), (2, 1), (1, 3)
    feeds = ({"x": floats(n, 2, 70, 8), "mask": floats(m, 1, 1, 70)} for n, m in batches)
    check(parse(ATTENTION.format("s")), *feeds)
