"""Large kernels have a task for every thread, whichever axis the work lies along."""

import pytest

from onnxc.codegen.kernel import THREADS
from onnxc.ir import dims
from onnxc.pipeline import Options, build
from onnxc.runtime.model import Model

from support import assert_same, reference
from sweep import CASES

NAMES = [
    "conv 3x3",
    "conv strided",
    "depthwise 3x3",
    "product of activations",
    "attention over 128",
    "softmax",
    "transpose matrix",
    "ReduceSum inner",
]


@pytest.mark.parametrize("name", NAMES)
def test_many_threads(name):
    model, feed = CASES[name]()
    built, expected = build(model, Options()), reference(model, feed)
    for threads in 8, 64:

        def evaluated(size, threads=threads):
            return dims.evaluate(size, {THREADS: threads})

        kernels = (step.kernel for step in built.program.steps)
        heaviest = max(kernels, key=lambda kernel: evaluated(kernel.cycles))
        assert evaluated(heaviest.tasks) >= min(threads, 32)
        assert_same(Model(built.artifact, threads).run(None, feed), expected)
