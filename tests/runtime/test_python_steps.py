"""Compiled models that need Python for some of their steps or values."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxc
from onnxc.export.folder import export
from onnxc.runtime.python_steps import custom

from support.gpus import TARGET, needs_cuda
from support.models import assert_same, floats, parse, reference

CLASSIFIER = """(float[N, 2] x) => (label, chances) {
    label, scores = ai.onnx.ml.LinearClassifier<
        classlabels_strings = ["no", "yes"], coefficients = [1.0, -2.0, -1.0, 2.0],
        intercepts = [0.0, 0.5], post_transform = "LOGISTIC">(x)
    chances = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(scores)
}"""
GREETER = """(string[N] name, string greeting) => (y, is_known) {
    y = StringConcat(greeting, name)
    is_known = Equal(y, known)
}"""


@pytest.fixture(scope="module")
def greeter():
    strings = {"greeting": np.array("hi ", object), "known": np.array("hi Ann", object)}
    return onnxc.compile(parse(GREETER, opset=20, **strings))


@pytest.fixture(autouse=True)
def no_custom_ops(monkeypatch):
    monkeypatch.setattr(custom, "_registered", {})


def test_a_classifier_never_calls_back():
    model = parse(CLASSIFIER)
    compiled = onnxc.compile(model)
    assert compiled._artifact.python["steps"] == []
    assert [str(x) for x in compiled.outputs] == ["string[?]", "seq of map<string> of float32"]
    for feed in {"x": floats(5, 2)}, {"x": floats(1, 2)}:
        assert_same(compiled.run(None, feed), reference(model, feed))
    labels, chances = compiled(floats(0, 2))
    assert (labels.shape, labels.dtype, chances) == ((0,), object, [])


@pytest.mark.parametrize(
    ("text", "feed"), [(CLASSIFIER, None), (GREETER, {"name": ["Bo", "Ann"], "greeting": "hi "})]
)
def test_verify_follows_handles(text, feed):
    verification = onnxc.verify(parse(text, opset=20, known=np.array("hi Ann", object)), feed)
    assert verification, str(verification)


def test_export_names_what_needs_python(tmp_path):
    with pytest.raises(onnxc.UnsupportedError, match=r"the ZipMap node.*'label' \(string"):
        export(onnxc.compile(parse(CLASSIFIER))._artifact, tmp_path, "m")


def test_a_numeric_model_has_no_host_part():
    assert onnxc.compile(parse("(float[N] x) => (y) { y = Neg(x) }"))._artifact.python is None


@pytest.mark.parametrize("names", [["Ann", "Bo"], np.array(["Ann", "Bo"]), [b"Ann", b"Bo"]])
def test_ways_to_pass_strings(greeter, names):
    y, is_known = greeter(names)
    assert (y.dtype, y.tolist(), is_known.tolist()) == (object, ["hi Ann", "hi Bo"], [True, False])
    assert greeter(names, greeting="bye ")[0].tolist() == ["bye Ann", "bye Bo"]


@pytest.mark.parametrize(
    ("names", "message"), [([1, 2], "holds a int"), ("Ann", "rank 0"), ([None], "NoneType")]
)
def test_wrong_strings(greeter, names, message):
    with pytest.raises(onnxc.InputError, match=f"input 'name'.*{message}"):
        greeter(names)


def test_native_steps_and_pythons_share_the_strings():
    model = parse(
        """(string[N] text) => (tokens, hashes, chances) {
            lower = StringNormalizer<case_change_action = "LOWER", locale = "C">(text)
            twice = StringConcat(lower, text)
            tokens = com.microsoft.Tokenizer<
                mark = 0, mincharnum = 1, pad_value = "#", tokenexp = "[^ ]+">(twice)
            hashes = com.microsoft.MurmurHash3(tokens)
            counts = TfIdfVectorizer<
                mode = "TF", min_gram_length = 1, max_gram_length = 2, max_skip_count = 0,
                ngram_counts = [0, 1], ngram_indexes = [0, 1],
                pool_strings = ["a", "a", "É"]>(tokens)
            chances = ai.onnx.ml.ZipMap<classlabels_strings = ["z", "y"]>(counts)
        }""",
        opset=20,
    )
    compiled = onnxc.compile(model)
    for texts in ["A É a", "", " b "], ["x " * 20_000]:
        expected = reference(model, {"text": np.array(texts, object)})
        for given in np.array(texts, object), np.array(texts), texts:
            assert_same(outputs := compiled(given), expected)
            assert list(outputs[2][0]) == list(expected[2][0])
    assert [len(y) for y in compiled([])] == [0, 0, 0]


@pytest.mark.parametrize("target", ["cpu", pytest.param(TARGET, marks=needs_cuda)])
def test_maps_are_unpacked_before_the_call(target):
    model = parse(
        """(map(string, float) x, map(int64, float) shared, string[N] words) => (y, z, w, tokens) {
            row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["b", "c", "d"]>(x)
            y = Neg(row)
            z = ai.onnx.ml.DictVectorizer<int64_vocabulary = [2, 1]>(shared)
            w = ai.onnx.ml.CastMap(shared)
            tokens = com.microsoft.Tokenizer<
                mark = 0, mincharnum = 1, pad_value = "", tokenexp = ".">(words)
        }"""
    )
    compiled = onnxc.compile(model, target)
    assert list(compiled._engine.python.first_steps) == [0]
    feed = {"shared": {1: 0.5}, "words": np.array(["ab", "c"], object)}
    for x in {"c": 0.1, "a": 2.0}, {"b": 1.5, "d": -1e30}:
        assert_same(compiled.run(None, feed | {"x": x}), reference(model, feed | {"x": x}))
    assert compiled(x={"d": 3, b"b": np.float32(1)}, **feed)[0].tolist() == [[-1, 0, -3]]
    assert compiled(x={}, **feed)[0].tolist() == [[0, 0, 0]]
    for x in {1: 1.0}, {"b": "1"}, [1.0]:
        with pytest.raises(onnxc.InputError, match="input 'x': expected map<string> of float32"):
            compiled(x=x, **feed)
    with pytest.raises(onnxc.InputError, match=r"input 'words': expected string"):
        compiled({}, {}, np.array([["a"]]))


def test_calls_do_not_share_handles(greeter):
    def greet(number):
        return greeter([str(number)] * 50)[0].tolist() == [f"hi {number}"] * 50

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(greet, range(200)))


def test_an_artifact_with_python_steps_needs_no_compiler(greeter, tmp_path):
    greeter.save(tmp_path / "m.onnxc")
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['onnx', 'numba', 'networkx', 'ml_dtypes']));"
        "import onnxc; print(onnxc.load(sys.argv[1])(['Ann'])[0])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "m.onnxc"])
    assert printed.strip() == b"['hi Ann']"


def test_sequences_cross_as_lists_of_new_arrays():
    compiled = onnxc.compile(
        parse("(seq(float[N]) s, float[N] x) => (y) { y = SequenceInsert(s, x) }")
    )
    given = [floats(2), floats(3)]
    y = compiled(given, [1, 2])
    assert_same(y, [*given, np.float32([1, 2])])
    assert not np.shares_memory(y[0], given[0])
    with pytest.raises(onnxc.InputError, match="expected seq of float32, got a ndarray"):
        compiled(floats(2), floats(2))


def custom_model(node):
    model = parse(f"(float[N] x) => (z) {{ n = Neg(x)  {node}  z = Neg(y) }}")
    model.opset_import.add(domain="mine", version=1)
    return model


def test_a_custom_operator_is_saved_by_name(tmp_path):
    @onnxc.custom_op("mine", "Affine")
    def affine(x, *, scale, shift):
        return x * scale + shift

    node = "y = mine.Affine<scale = 2.0, shift = float[1] {3}>(n)"
    compiled = onnxc.compile(custom_model(node))
    compiled.save(tmp_path / "m.onnxc")
    for model in compiled, onnxc.load(tmp_path / "m.onnxc"), pickle.loads(pickle.dumps(compiled)):
        assert model([1, 2]).tolist() == [-1, 1]
    custom._registered.clear()
    with pytest.raises(onnxc.ArtifactError, match=r"custom_op\('mine', 'Affine'\)"):
        onnxc.load(tmp_path / "m.onnxc")
    with pytest.raises(onnxc.UnsupportedError, match=r"mine\.Affine"):
        onnxc.compile(custom_model(node))


def test_a_rule_gives_computed_and_unknown_sizes():
    def rule(x, absent, other):
        return [(x.dtype, [None]), (np.int32, [2 * other.shape[0]])]

    @onnxc.custom_op("mine", "Positive", outputs=rule)
    def positive(x, absent, other):
        assert absent is None
        return x[x > 0], np.arange(2 * len(other))

    compiled = onnxc.compile(custom_model('y, w = mine.Positive(n, "", x)'), extra_outputs=["w"])
    assert_same(compiled([1, -2, -3]), [np.float32([-2, -3]), np.arange(6, dtype=np.int32)])
    assert compiled([1])[0].shape == (0,)


def test_a_custom_operator_that_misbehaves():
    @onnxc.custom_op("mine", "Moody")
    def moody(x):
        if len(x) == 1:
            raise KeyError("no")
        return x[:2]

    compiled = onnxc.compile(custom_model("y = mine.Moody(n)"))
    with pytest.raises(KeyError, match="Moody node"):
        compiled([1])
    with pytest.raises(onnxc.InputError, match=r"Moody.*axis 0 is 2 instead of 3"):
        compiled([1, 2, 3])
    assert compiled([1, 2]).tolist() == [1, 2]
