"""Only the part of a product that is read gets computed."""

import pytest

import onnxc
from onnxc.frontend.importer import import_model
from onnxc.ir.primitives import Contract
from onnxc.ir.symbolic.dims import typical
from onnxc.passes.lower import lower
from onnxc.passes.simplification.hoist_slices import hoist_slices

from support.compiling import check
from support.models import assert_same, floats, parse, reference

WIDTH = 8
FLATTENED = """
    shape = Shape(mixed)
    flat = Reshape(mixed, rows)
    wide = Gemm(flat, w)
    y = Reshape(wide, shape)
"""


def layer(reading, tokens="n", product="y = MatMul(mixed, w)"):
    """Attention, a product, and a normalization, of which `reading` takes a part."""
    return parse(
        f"""(float[b, {tokens}, {WIDTH}] x) => (float[] out) {{
            q = MatMul(x, wq)
            k = MatMul(x, wk)
            keys = Transpose<perm = [0, 2, 1]>(k)
            scores = MatMul(q, keys)
            weights = Softmax(scores)
            mixed = MatMul(weights, x)
            {product}
            sum = Add(x, y)
            z = LayerNormalization(sum, gain)
            {reading}
        }}""",
        **{name: floats(WIDTH, WIDTH, seed=n) / 3 for n, name in enumerate(["wq", "wk", "w"])},
        gain=floats(WIDTH),
        rows=[-1, WIDTH],
    )


def token(position):
    return f"at = Constant<value_int = {position}>()\n out = Gather<axis = 1>(z, at)"


def tokens(start, stop, step=1):
    numbers = {"start": start, "stop": stop, "axis": 1, "step": step}
    constants = (f"{name} = Constant<value_ints = [{x}]>()\n" for name, x in numbers.items())
    return f"{''.join(constants)} out = Slice(z, start, stop, axis, step)"


def shares(model):
    """Return the part of each product that is still computed."""
    whole = lower(import_model(model).graph, None)
    sizes = (
        [typical(node.output.size) for node in graph if isinstance(node.op, Contract)]
        for graph in (hoist_slices(whole, None), whole)
    )
    return [part / total for part, total in zip(*sizes, strict=True)]


@pytest.mark.parametrize(
    ("reading", "length", "product", "share"),
    [
        (token(0), "n", None, 1 / 64),
        (token(-1), "n", None, 1 / 64),
        (token(2), "n", None, 1 / 64),
        (token(5), 12, FLATTENED, 1 / 12),
        (tokens(0, 3), "n", FLATTENED, 3 / 64),
        (tokens(-2, 1 << 40), "n", None, 2 / 64),
        (tokens(1, 12, 3), 12, None, 1 / 3),
    ],
    ids=["first", "last", "third", "flattened", "head", "tail", "strided"],
)
def test_only_the_keys_are_computed_for_tokens_that_nothing_reads(reading, length, product, share):
    model = layer(reading, length, *[product] * bool(product))
    assert shares(model) == [share, 1, share, share, share]
    lengths = (3, 12, 21) if length == "n" else (12,)
    check(model, *({"x": floats(batch, n, WIDTH)} for batch in (1, 3) for n in lengths))


def test_a_result_that_is_read_in_two_places_stays_whole():
    model = layer(f"{token(0).replace('out', 'one')}\n all = ReduceMax(z)\n out = Mul(one, all)")
    assert shares(model) == [1] * 5
    check(model, {"x": floats(2, 5, WIDTH)})


@pytest.mark.parametrize(("position", "length"), [(0, 0), (-1, 0), (4, 4), (-5, 4)])
def test_a_token_that_is_missing_is_still_an_error(position, length):
    with pytest.raises(onnxc.InputError, match="out of range"):
        onnxc.compile(layer(token(position))).run(None, {"x": floats(2, length, WIDTH)})


def test_a_slice_may_be_longer_than_its_axis():
    model = layer(tokens(-2, 1 << 40))
    compiled = check(model, {"x": floats(2, 1, WIDTH)})
    assert compiled.run(None, {"x": floats(2, 0, WIDTH)})[0].shape == (2, 0, WIDTH)


def test_a_strided_shortcut_spares_the_convolution_before_it():
    model = parse(
        """(float[b, 16, 12, 12] x) => (float[] out) {
            y = Conv<pads = [1, 1, 1, 1]>(x, w)
            z = Relu(y)
            out = Conv<strides = [2, 2]>(z, v)
        }""",
        w=floats(16, 16, 3, 3),
        v=floats(8, 16, 1, 1),
    )
    assert shares(model) == [1 / 4, 1]
    check(model, {"x": floats(2, 16, 12, 12)})


@pytest.mark.parametrize("weight", ["w = Identity(real)", "w = DequantizeLinear(codes, scale)"])
def test_weights_stay_whole_so_that_they_can_be_packed_and_shared(weight):
    model = parse(
        f"""(float[n, 8] x, float[m] like) => (float[] out) {{
            {weight}
            y = MatMul(x, w)
            count = Shape(like)
            out = Slice(y, start, count, axis)
        }}""",
        real=floats(8, 512),
        codes=(floats(8, 512) * 20).astype("int8"),
        scale=floats(1)[0],
        start=[0],
        axis=[1],
    )
    assert shares(model) == [1]


def test_on_a_gpu():
    model, feed = layer(token(0)), {"x": floats(2, 21, WIDTH)}
    outputs = onnxc.compile(model, target="cuda-emulator").run(None, feed)
    assert_same(outputs, reference(model, feed))
