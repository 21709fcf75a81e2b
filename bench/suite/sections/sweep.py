"""Small models of one operator or pattern each, beside ONNX Runtime on one thread."""

from functools import partial

import numpy as np
from onnx.reference import ReferenceEvaluator

import onnxc

from suite.results import Figures
from suite.workbench import Items, Workbench
from suite.worker import latency
from support.models import assert_same, onnxruntime, reference
from sweep import CASES, TRANSFORMS

USES = "sweep*.py", "suite/worker.py"
ROUNDS, TURN_SECONDS = 15, 0.012  # short turns give both the same share of a machine's noise


def items(bench: Workbench) -> Items:
    return {name: partial(_measure, name) for name in CASES}


def _measure(name: str) -> Figures:
    model, feed = CASES[name]()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    engines = {
        "onnxc": onnxc.compile(model, threads=1),
        "onnxruntime": onnxruntime.InferenceSession(model.SerializeToString(), options),
    }
    if name.startswith(TRANSFORMS):
        expected = ReferenceEvaluator(model).run(None, feed)
    else:
        expected = reference(model, feed)
    assert_same(engines["onnxc"].run(None, feed), expected)
    calls = [partial(engine.run, None, feed) for engine in engines.values()]
    turns = [[latency(call, TURN_SECONDS) for call in calls] for _ in range(ROUNDS)]
    return dict(zip(engines, np.median(turns, axis=0).tolist()))
