"""Each model in onnxc, ONNX Runtime and OpenVINO: its latency, start-up and memory."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from onnxc.tools.bench import relative_error
from onnxc.tools.engines import open_onnxruntime

from suite.engines import Engine, EngineError
from suite.results import Figures
from suite.workbench import Items, Workbench
from suite.worker import read_feed

USES = "suite/engines.py", "suite/worker.py"
THREADS = 1, 2
ROUNDS, TURN_SECONDS = 5, 0.12
# Rounding to a narrow type makes correct engines drift apart. On minilm-int8, ONNX Runtime differs
# by 0.1 from itself without its optimizer.
TOLERANCES = {"minilm-fp16": 2e-3, "resnet50-int8": 0.04, "minilm-int8": 0.2}
FLOAT32_TOLERANCE = 2e-4


def items(bench: Workbench) -> Items:
    return {name: partial(_measure, bench, name) for name in bench.names}


def _measure(bench: Workbench, name: str) -> Figures:
    """Return, for each number of threads, the figures of each engine that is right."""
    folder = bench.models / name
    reference = open_onnxruntime(str(folder / "model.onnx"), THREADS[-1], optimize=False)
    expected = [reference(read_feed(folder, number)) for number in range(2)]
    del reference
    return {str(threads): _race(bench, name, threads, expected) for threads in THREADS}


def _race(bench: Workbench, name: str, threads: int, expected: list[Any]) -> Figures:
    folder, engines = bench.models / name, {}
    with ExitStack() as stack:
        for kind in "onnxc", "onnxruntime", "openvino":
            model = bench.artifact(name) if kind == "onnxc" else folder / "model.onnx"
            try:
                engine = stack.enter_context(Engine(kind, model, threads, folder))
                error = relative_error([engine.ask("outputs", n) for n in range(2)], expected)
                if error > TOLERANCES.get(name, FLOAT32_TOLERANCE):
                    raise EngineError(f"the outputs of {kind} are off by {error:.2g}")
                engines[kind] = engine
            except EngineError:
                # OpenVINO lacks some operators. Without VNNI, both peers' bytes can saturate.
                if kind == "onnxc":
                    raise
        turns = [
            [engine.ask("latencies", TURN_SECONDS) for engine in engines.values()]
            for _ in range(ROUNDS)
        ]
        return {
            kind: {
                "seconds": seconds,  # for each set of inputs
                "start_up_seconds": engine.start_up_seconds,
                "peak_bytes": engine.ask("peak_bytes"),
            }
            for (kind, engine), seconds in zip(engines.items(), np.median(turns, axis=0).tolist())
        }
