"""Time onnxc and ONNX Runtime on the same work, and end with a table of their ratios."""

import pytest

import onnxc

from support import onnxruntime

ENGINES = "onnxc", "onnxruntime"
_medians = {}


@pytest.fixture(params=ENGINES)
def race(request, benchmark):
    """Return a function that times this engine on a model, and returns the outputs."""

    def run(name, model, feed, threads=1):
        if request.param == "onnxc":
            session = onnxc.compile(model, threads=threads)
        else:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            session = onnxruntime.InferenceSession(model, options)
        benchmark.group = name
        outputs = benchmark(session.run, None, feed)
        if benchmark.stats:
            _medians.setdefault(name, {})[request.param] = benchmark.stats.stats.median
        return outputs

    return run


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("median microseconds: onnxc, ONNX Runtime, speed-up")
    for name, medians in _medians.items():
        if len(medians) == len(ENGINES):
            ours, theirs = (medians[engine] * 1e6 for engine in ENGINES)
            terminalreporter.line(f"{name:44}{ours:12.1f}{theirs:12.1f}{theirs / ours:8.2f}x")
