"""Open a model in onnxc or in another engine. Each is imported only when it is asked for."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

Run = Callable[[Mapping[str, Any]], Sequence[Any]]

PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def installed_peers() -> list[str]:
    return [name for name in PEERS if find_spec(name)]


def open_onnxc(path: str, threads: int) -> Run:
    model = import_module("onnxc").load(path, threads)
    return lambda feed: model.run(None, feed)


def open_onnxruntime(path: str, threads: int, *, optimize: bool = True) -> Run:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def open_openvino(path: str, threads: int) -> Run:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        # Left to itself, it computes in bfloat16 or int8 where the CPU can.
        "EXECUTION_MODE_HINT": "ACCURACY",
        "INFERENCE_PRECISION_HINT": "f32",
    }
    compiled = import_module("openvino").Core().compile_model(path, "CPU", settings)
    request = compiled.create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True).to_tuple()


OPENERS: dict[str, Callable[[str, int], Run]] = {
    "onnxc": open_onnxc,
    "onnxruntime": open_onnxruntime,
    "openvino": open_openvino,
}
