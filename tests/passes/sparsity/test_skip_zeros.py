"""Products with one-hot codes and counts of words, which skip their zeros."""

import numpy as np
import pytest

from onnxc.frontend.importer import import_model
from onnxc.ir.symbolic import dims

from support.compiling import check, optimized
from support.gpus import check_on_device, needs_cuda
from support.models import assert_same, floats, parse, reference

WIDTH = 1500
GRAMS = np.random.default_rng(0).permutation(60 * 60)[: WIDTH - 60]
COUNTS = f"""counts = TfIdfVectorizer<
    mode = "TF", min_gram_length = 1, max_gram_length = 2, max_skip_count = 1,
    ngram_counts = [0, 60], ngram_indexes = {list(range(WIDTH))},
    pool_int64s = {[*range(60), *np.stack(divmod(GRAMS, 60), 1).ravel().tolist()]}>(tokens)"""
CODES = f"""
    first = ai.onnx.ml.OneHotEncoder<cats_int64s = {list(range(WIDTH - 16))}>(a)
    second = OneHot(b, five, off_on)
    dropped = Gather<axis = 2>(second, but_first)
    both = Concat<axis = -1>(dropped, dropped, dropped, first)
    flat = Reshape(both, as_rows)
    counts = Concat<axis = 1>(numbers, flat)"""
SOURCES = {
    "words": ("int64[N, L] tokens", COUNTS),
    "codes": ("int64[N, 1] a, int64[N, 1] b, float[N, 4] numbers", CODES),
}
CONSTANTS = {
    "w": floats(WIDTH, 3),
    "scale": abs(floats(WIDTH)),
    "shift": floats(WIDTH, seed=1),
    "one": np.float32(1),
    "zero": np.float32(0),
    "five": np.int64(5),
    "off_on": np.float32([0, 2]),
    "but_first": np.arange(1, 5),
    "as_rows": np.array([-1, WIDTH - 4]),
    "thirds": np.arange(0, WIDTH, 3),
    "last": np.array([1]),
}
NORMALIZED = 'scaled = Mul(counts, scale)  x = ai.onnx.ml.Normalizer<norm = "{}">(scaled)'
SHARES = "sum = ReduceSum(counts, last)  shares = Div(counts, sum)  "
SPARSE_STEPS = [
    *map(NORMALIZED.format, ["L2", "MAX"]),
    "more = Add(counts, one)  size = Abs(more)  x = Log(size)",
    "has = Greater(counts, zero)  x = Cast<to = 1>(has)",
    "centred = Sub(counts, shift)  x = Mul(centred, scale)",
    SHARES + "x = Mul(shares, scale)",
    SHARES + "has = Greater(shares, zero)  x = Cast<to = 1>(has)",
]
DENSE_STEPS = [
    "sum = ReduceSum(counts, last)  x = Add(counts, sum)",
    "x = Softmax(counts)",
    "x = Div(shift, counts)",
]


def pipeline(source, steps, ending="y = MatMul(x, w)", outputs="y", **constants):
    inputs, start = SOURCES[source]
    return parse(
        f"({inputs}) => ({outputs}) {{ {start} {steps} {ending} }}", **CONSTANTS | constants
    )


def feed(source, rows=5, length=40):
    """The first row has nothing that is known."""
    random = np.random.default_rng(rows)
    if source == "words":
        tokens = random.integers(0, 64, (rows, length))
        tokens[:1], tokens[1:2] = 99, 7
        return {"tokens": tokens}
    a, b = random.integers(0, WIDTH - 16, (rows, 1)), random.integers(-5, 5, (rows, 1))
    numbers = floats(rows, 4)
    a[:1], b[:1], numbers[:1] = -1, 5, 0
    return {"a": a, "b": b, "numbers": numbers}


def wide_tensors(model, given):
    """Check the optimized graph against ONNX Runtime, and count its dense matrices."""
    imported = import_model(model)
    graph = optimized(model, disable=["fuse-rows"], imported=imported)
    assert_same(imported.evaluate(given, graph), reference(model, given))
    widths = (value.shape[-1] for node in graph for value in node.outputs if value.shape)
    return sum(dims.is_static([width]) and width >= WIDTH // 3 for width in widths)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("steps", SPARSE_STEPS + DENSE_STEPS)
def test_what_keeps_a_matrix_sparse(source, steps):
    assert bool(wide_tensors(pipeline(source, steps), feed(source))) == (steps in DENSE_STEPS)


@pytest.mark.parametrize("source", SOURCES)
def test_selected_columns(source):
    steps = "x = ai.onnx.ml.ArrayFeatureExtractor(counts, thirds)"
    assert not wide_tensors(pipeline(source, steps, w=floats(WIDTH // 3, 3)), feed(source))
    for thirds in np.arange(WIDTH // 3) // 2 + 4, np.random.default_rng(0).permutation(WIDTH)[::3]:
        wide_tensors(pipeline(source, steps, w=floats(WIDTH // 3, 3), thirds=thirds), feed(source))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("name", "outlier"), [("w", np.inf), ("w", np.nan), ("scale", np.inf)])
def test_a_zero_times_an_outlier_is_nan(source, name, outlier):
    spoilt = CONSTANTS[name].copy()
    spoilt.flat[700] = outlier
    model = pipeline(source, "x = Mul(counts, scale)", **{name: spoilt})
    assert np.isnan(reference(model, feed(source))[0]).any()
    assert wide_tensors(model, feed(source))


def test_a_large_weight_that_meets_a_zero_leaves_the_others():
    w = CONSTANTS["w"].copy()
    w[16 + 3] = 1e12
    given = feed("codes") | {"a": np.full((5, 1), 3)}
    assert wide_tensors(pipeline("codes", "x = Sub(one, counts)", w=w), given)


@pytest.mark.parametrize(
    ("source", "compare"),
    [("words", check), pytest.param("codes", check_on_device, marks=needs_cuda)],
)
def test_compiled_with_a_dense_reader(source, compare):
    model = pipeline(source, NORMALIZED.format("L2"), outputs="y, x")
    compare(model, feed(source), feed(source, 1, 1), feed(source, 3, 100))
