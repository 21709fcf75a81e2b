"""Large kernels have a task for every thread, whichever axis the work lies along."""

import ctypes
import mmap
from pathlib import Path

import pytest

import onnxc
from onnxc.codegen.kernels.kernel import THREADS
from onnxc.driver.options import Options
from onnxc.driver.pipeline import build
from onnxc.ir.symbolic import dims
from onnxc.runtime import abi
from onnxc.runtime.executable import Executable
from onnxc.runtime.model import Model
from onnxc.runtime.native import linking

from support.models import assert_same, floats, parse, reference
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
            return dims.evaluate(size, lambda symbol: threads if symbol is THREADS else 0)

        kernels = (step.kernel for step in built.program.steps)
        heaviest = max(kernels, key=lambda kernel: evaluated(kernel.cycles))
        assert evaluated(heaviest.tasks) >= min(threads, 32)
        assert_same(Model(built.artifact, threads).run(None, feed), expected)


def test_a_kernel_gets_threads_in_proportion_to_its_work():
    words = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64
    service = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.POINTER(abi.Call), *words)
    pool, asked, calls = service(linking.service("parallel_for")), [], []
    spy = service(lambda call, *job: asked.append(call.contents.threads) or pool(call, *job))

    def hook(workspace):
        calls.append(workspace.call)
        workspace.call.parallel_for = linking.address_of(spy)

    source = parse("(float[n] x) => (float[n] y) { y = Tanh(x) }")
    model = Model(Executable(build(source, Options()).artifact, 64, [hook]))
    for length in 100, 1 << 15, 1 << 16, 1 << 22:
        assert_same([model(floats(length))], reference(source, {"x": floats(length)}))
    few, twice, most = asked
    assert 2 <= few <= 16 and twice in (2 * few, 2 * few + 1) and most == calls[0].threads == 64


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
def test_threads_without_a_task_get_no_scratch_memory():
    def mapped_pages():
        return int(Path("/proc/self/statm").read_text().split()[0])

    source = parse("(float[n, d] x) => (float[n, d] y) { y = Softmax(x) }")
    model, row = onnxc.compile(source, threads=256), floats(1, 1 << 21)
    before = mapped_pages()
    for _ in range(3):  # the first large request is not kept
        model(row)
    assert (mapped_pages() - before) * mmap.PAGESIZE < 32 * row.nbytes
