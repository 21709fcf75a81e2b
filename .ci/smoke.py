"""Compile and run a few models, with what differs between systems. `.ci/hosts` runs this."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

import onnxc
from onnxc.runtime.native import system

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"
OPSETS = '"": 21, "ai.onnx.ml": 3, "com.microsoft": 1'
random = np.random.default_rng(0)


def compiled(text, **weights):
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{OPSETS}]> g {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return onnxc.compile(model, threads=2)


def products_from_several_threads(folder):
    w = random.standard_normal((200, 70), np.float32) / 10
    text = "(float[n, 200] x) => (float[n, 70] y) { z = MatMul(x, w)  y = Tanh(z) }"
    compiled(text, w=w).save(path := folder / "é 模型.onnxc")
    model = onnxc.load(path, threads=2)
    model.save(path)  # over its own file
    inputs = [random.standard_normal((rows, 200), np.float32) for rows in range(0, 300, 25)]
    with ThreadPoolExecutor(3) as callers:
        for x, y in zip(inputs, callers.map(model, inputs)):
            np.testing.assert_allclose(y, np.tanh(x.astype(float) @ w), atol=1e-5)


def integer_products(folder):
    w, x = random.integers(-128, 128, (99, 37), np.int8), random.integers(0, 256, (9, 99), np.uint8)
    model = compiled("(uint8[n, 99] x) => (int32[n, 37] y) { y = MatMulInteger(x, w) }", w=w)
    np.testing.assert_array_equal(model(x), x.astype(int) @ w)


def the_c_library_and_python_steps(folder):
    model = compiled("""(double[n] x, string[1] s) => (float16[n] y, float[n] r, string[1] twice) {
        wave = Sin(x)  y = Cast<to=10>(wave)
        r = RandomUniformLike<dtype=1>(x)
        twice = StringConcat(s, s)
    }""")
    x = np.linspace(-9, 9, 1001)
    y, noise, twice = model(x, ["é"])
    np.testing.assert_allclose(y, np.sin(x), atol=1e-3)
    assert twice.tolist() == ["éé"] and not np.array_equal(noise, model(x, ["é"])[1])


def native_strings(folder):
    model = compiled("""(string[n] text) => (string[n, ?] tokens, counted) {
        lower = StringNormalizer<case_change_action = "LOWER">(text)
        tokens = com.microsoft.Tokenizer<
            mark = 0, mincharnum = 1, pad_value = "", tokenexp = "[^ ]+">(lower)
        counts = TfIdfVectorizer<
            mode = "TF", min_gram_length = 1, max_gram_length = 2, max_skip_count = 0,
            ngram_counts = [0, 1], ngram_indexes = [0, 1], pool_strings = ["é", "a", "é"]>(tokens)
        counted = ai.onnx.ml.ZipMap<classlabels_strings = ["one", "two"]>(counts)
    }""")
    for dtype in object, str:
        tokens, counted = model(np.array(["É A é", "模型"], dtype))
        assert tokens.tolist() == [["é", "a", "é"], ["模型", "", ""]]
        assert counted == [{"one": 2, "two": 1}, {"one": 0, "two": 0}]


def the_command_line(folder):
    arguments = [EXAMPLES / "digits.onnx", "--inputs", EXAMPLES / "digits.npz"]
    command = [sys.executable, "-m", "onnxc", "run", *arguments, "-o", folder / "out.npz"]
    subprocess.run(command, check=True)
    with np.load(folder / "out.npz") as outputs:
        [probabilities] = outputs.values()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    assert np.median(probabilities.max(axis=1)) > 0.9


if __name__ == "__main__":
    print(system.host_platform(), *sorted(system.host_features()))
    checks = products_from_several_threads, integer_products, the_c_library_and_python_steps
    with tempfile.TemporaryDirectory() as scratch:
        for check in *checks, native_strings, the_command_line:
            check(Path(scratch))
            print("right:", check.__name__.replace("_", " "), flush=True)
