"""Long sums with few results are split, alike for any number of threads."""

import numpy as np
import pytest

import onnxc
from onnxc.codegen.kernels.kernel import THREADS
from onnxc.driver.options import Options
from onnxc.driver.pipeline import build
from onnxc.ir.symbolic import dims
from onnxc.runtime.model import Model

from support.models import assert_same, floats, parse, reference


def compiled(model):
    """Return the build, and a function that runs it alike on several numbers of threads."""
    built = build(model, Options())
    models = [Model(built.artifact, threads) for threads in (1, 2, 7)]

    def run(feed):
        first, *others = (each.run(None, feed) for each in models)
        for outputs in others:
            assert [x.tobytes() for x in outputs] == [x.tobytes() for x in first]
        return first

    return built, run


def fewest_tasks(built):
    """Return the least number of tasks that the first kernel of any node has, on 64 threads."""
    tasks = (step.kernel.stages[0].tasks for step in built.program.steps)
    return min(dims.evaluate(size, {THREADS: 64}) for size in tasks)


def test_fixed_sizes():
    text = """(float[50021, 40] x, float[1, 32768] row, float[9, 16384] a, float[16384, 9] b)
        => (float[] total, float[] columns, int64[] place, float[] dense, float[] gram) {
        sum = ReduceSum(x) total = Sqrt(sum)
        columns = ReduceMax<axes=[0]>(x)
        flat = Reshape(x, all) place = ArgMax(flat)
        product = MatMul(row, w) dense = Add(product, bias)
        gram = MatMul(a, b)
    }"""
    model = parse(text, all=[-1], w=floats(32768, 20), bias=floats(20))
    built, run = compiled(model)
    assert fewest_tasks(built) >= 16
    x = floats(50021, 40) + 1
    x[[7000, 50020], 39] = 9  # a tie between two parts
    feed = {"x": x, "row": floats(1, 32768), "a": floats(9, 16384), "b": floats(16384, 9)}
    assert_same(run(feed), reference(model, feed))


def test_dynamic_sizes():
    text = """(float[n] x, float[m, 64] z, int64[n] at) => (float[] a, float[] b, float[] c) {
        picked = Gather(x, at) a = ReduceSum(picked) b = ReduceSum(z) c = ReduceSum(z, zero)
    }"""
    built, run = compiled(parse(text, zero=[0]))
    assert sum(len(step.kernel.earlier) for step in built.program.steps) == 3
    for length in 0, 1, 2303, 2304, 18_432, 18_433, 200_003:
        x, z = floats(length) + 1, floats(length // 2, 64) + 1
        sums = (x.sum(dtype=float), z.sum(dtype=float), z.sum(0, float))
        for ours, exact in zip(run({"x": x, "z": z, "at": np.arange(length)[::-1]}), sums):
            np.testing.assert_allclose(ours.ravel(), exact, rtol=2e-6)
    with pytest.raises(onnxc.InputError, match="Gather"):
        run({"x": x, "z": z, "at": np.arange(length) + 1})


def test_a_scatter_shares_the_copy_of_a_large_tensor():
    text = "(float[900, 900] x, int64[3, 1] at) => (float[] y) { y = ScatterND(x, at, rows) }"
    model = parse(text, rows=floats(3, 900))
    built, run = compiled(model)
    feed = {"x": floats(900, 900), "at": np.array([[899], [0], [5]])}
    assert fewest_tasks(built) >= 64
    assert_same(run(feed), reference(model, feed))
