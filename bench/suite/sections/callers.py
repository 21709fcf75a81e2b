"""Two callers of one model with two threads, against two processes with a thread each."""

import os
from functools import partial

import numpy as np

from suite.engines import Engine, ask_all
from suite.results import Figures
from suite.workbench import Items, Workbench

USES = "suite/engines.py", "suite/worker.py"
MODELS = "resnet50", "minilm", "mobilenetv2", "small-cnn", "small-mlp"
ROUNDS, TURN_SECONDS = 11, 0.25


def items(bench: Workbench) -> Items:
    return {name: partial(_measure, bench, name) for name in MODELS if name in bench.names}


def _measure(bench: Workbench, name: str) -> Figures:
    """Return the calls a second of each, on the same two CPUs, and the ratio of turn to turn."""
    cpus = sorted(os.sched_getaffinity(0))[:2]
    start = partial(Engine, "onnxc", bench.artifact(name), inputs=bench.models / name, cpus=cpus)
    with start(2) as shared, start(1) as first, start(1) as second:
        turns = [
            (
                shared.ask("throughput", TURN_SECONDS, 2),
                sum(ask_all([first, second], "throughput", TURN_SECONDS, 1)),
            )
            for _ in range(ROUNDS)
        ]
    figures = np.median([(ours, theirs, ours / theirs) for ours, theirs in turns], axis=0)
    return dict(zip(("callers", "processes", "ratio"), figures.tolist()))
